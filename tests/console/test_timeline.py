"""A run's timeline, its children and its waits, over HTTP."""

import re
from types import SimpleNamespace

import pytest
import trio

import trio_ambient as ta
from trio_ambient.console import Console
from trio_ambient.testing import ScriptedModel

from .scene import link_in, listed, mounted, open_agent, open_scene, text_of, until
from .shop import open_shop, until_step


def rows_of(page):
    """The timeline's, each with what its line says and where its bar starts and ends."""
    rows = []
    for line in re.findall(r'<summary class="span">(.*?)</summary>', page.text, re.S):
        left, right = map(float, re.findall(r'x[12]="([\d.]+)%"', line))
        line = re.sub(r'<span class="took">.*?</span>', "", line)
        rows.append(SimpleNamespace(text=text_of(SimpleNamespace(text=line)), bar=(left, right)))
    return rows


def section(page, name):
    html = page.text.partition(f'<section id="{name}">')[2].partition("</section>")[0]
    return SimpleNamespace(text=html)


def signal_form(page, **fields):
    return {"do": "signal", "wait": re.search(r'name="wait" value="(\w+)"', page.text)[1], **fields}


async def test_steps_and_waits_are_on_one_axis_and_a_replay_is_marked(location_or_none):
    async with open_shop(location_or_none) as shop:
        order = await shop.order("waiting", items=["tea", "jam"])
        page = await shop.client.get(path := f"/runs/{order.id}")
        charge, pack, wait = rows_of(page)
        assert charge.text.startswith("step charge") and '"euros": 120' in charge.text
        assert pack.text.startswith("map pack") and '["packed tea", "packed jam"]' in pack.text
        assert wait.text.startswith("signal shipped or lost waiting Until")
        assert 0 == charge.bar[0] < charge.bar[1] <= pack.bar[0] < pack.bar[1] <= wait.bar[0]
        assert wait.bar[1] == 100
        assert re.search(r"signal shipped or lost until .* times out in 7 d", text_of(page))

        await shop.client.post(path, data=signal_form(page, which=1, payload='{"at": "sea"}'))
        assert await order.result() == {"at": "sea"}
        page = await shop.client.get(path)
        assert ["replayed" in row.text for row in rows_of(page)] == [True, True, False]
        assert '{"name": "lost", "payload": {"at": "sea"}}' in rows_of(page)[2].text
        assert "Send signal" not in page.text


async def test_a_run_that_never_stopped_has_nothing_replayed(location_or_none):
    async def quick(trigger):
        for n in range(5):
            await ta.current_run().step(f"step {n}", trio.sleep, 0)

    async with open_agent(quick, store=location_or_none) as (ambient, client):
        for _ in range(5):
            page = await client.get(f"/runs/{await until(await ambient.submit(0), 'completed')}")
            assert [row.text for row in rows_of(page)] == [f"step step {n}" for n in range(5)]


async def test_a_long_wait_leaves_room_for_the_steps(autojump_clock):
    async def patient(trigger):
        run = ta.current_run()
        await run.step("before", trio.sleep, 2)
        await run.wait_for("nothing", timeout=7 * 86_400)
        await run.step("after", trio.sleep, 2)

    async with open_agent(patient) as (ambient, client):
        await (handle := await ambient.submit(0)).result()
        autojump_clock.autojump_threshold = float("inf")  # a page is drawn in a thread
        page = await client.get(f"/runs/{handle.id}")
    before, wait, after = rows_of(page)
    assert before.bar[1] > 40 and after.bar[0] < 60 and "timed out" in wait.text
    assert "7 d later" in page.text and "it is drawn shorter" in page.text


async def test_model_requests_approvals_and_tools(location_or_none):
    async with open_scene(location_or_none) as scene:
        approval = await scene.refund()
        path = f"/runs/{approval.run_id}"
        request, gate = rows_of(await scene.client.get(path))
        assert request.text.startswith("model clerk The parcel was lost.")
        assert "900 tokens in and 100 out" in request.text
        assert gate.text.startswith("approval refund waiting")
        await approval.approve(args={"order": "A-17", "amount": 60}, by="day shift")
        await scene.support.handle(approval.run_id).result()
        page = await scene.client.get(path)
        _, gate, tool, answer = rows_of(page)
        assert gate.text == "approval refund edited and approved by day shift"
        assert tool.text.startswith("tool refund") and "refunded 60" in tool.text
        assert gate.bar[1] == tool.bar[0] and answer.text.startswith("model clerk Outcome")
        assert set(re.findall(r'"amount": (\d+)', text_of(section(page, "timeline")))) == {"60"}

        await (refused := await scene.refund()).reject("it was delivered")
        await scene.support.handle(refused.run_id).result()
        rows = rows_of(await scene.client.get(f"/runs/{refused.run_id}"))
        assert [row.text.split()[0] for row in rows] == ["model", "approval", "model"]
        assert rows[1].text == "approval refund rejected it was delivered"


async def test_a_tool_that_fails_and_the_step_inside_it():
    async def look_up() -> str:
        """Find the parcel."""
        await ta.current_run().step("ask the carrier", trio.sleep, 0.01)
        raise ta.ToolError("no such parcel")

    model = ScriptedModel(ta.FunctionCall("look_up", {}), "Sorry.")
    async with open_agent(ta.LlmAgent("desk", model, tools=[look_up])) as (ambient, client):
        page = await client.get(f"/runs/{await until(await ambient.submit('Hi'), 'completed')}")
    _, tool, step, _ = rows_of(page)
    assert tool.text == "tool look_up failed no such parcel"
    assert step.text == "step ask the carrier in look_up"


@pytest.mark.parametrize("euros", [120, 5000])
async def test_a_dead_letter_shows_its_errors_its_undo_and_what_was_not_undone(
    location_or_none, euros
):
    async with open_shop(location_or_none) as shop:
        order = await shop.order("dead", euros=euros, items=["ghost"])
        page = await shop.client.get(f"/runs/{order.id}")
        rows = [row.text for row in rows_of(page)]
        assert any(re.match("attempt 1 failed .*no ghost in stock", row) for row in rows)
        assert "1 dead" in text_of(section(page, "children"))
        if euros == 120:
            assert rows[0].startswith("step charge undone") and rows[-1] == "undo charge"
            assert "could not be undone" not in page.text
        else:
            assert rows[-1] == "undo charge failed ConnectionError: the bank said no"
            assert "may need a person: Step 'charge': its undo raised" in text_of(page)
            assert "not all undone" in (await shop.client.get("/runs")).text


async def test_children_are_a_tree_and_lead_to_their_parent(location_or_none):
    async with open_shop(location_or_none) as shop:
        order = await shop.orders.submit({"items": ["tea", ["bread", "cheese"]]})
        with trio.fail_after(20):
            while True:
                tree = section(await shop.client.get(f"/runs/{order.id}"), "children")
                # The counts follow a commit later, when the parent has heard of its child's end.
                expected = ("Sleeping", "packed tea", "packed bread", "1 open 1 completed")
                if all(text in text_of(tree) for text in expected):
                    break
        _, hamper, _, cheese = re.findall(r'<li id="([^"]+)"', tree.text)
        assert re.search(f'id="{hamper}".*<ul>.*id="{cheese}".*</ul>.*</ul>', tree.text, re.S)
        page = await shop.client.get(f"/runs/{cheese}")
        assert re.search(r"Sleeping in ripen until .* in 24 h", text_of(page))
        assert f'A child of run <a class="mono id" href="/runs/{hamper}"' in page.text
        done = await shop.client.get(link_in(tree, "1 completed"))
        assert "packed tea" in done.text and len(listed(done)) == 1

        async with mounted(Console(shop.orders)) as client:
            page = await client.get(f"/runs/{order.id}")
            assert "In warehouse, which this console does not show" in page.text
            assert hamper not in "".join(re.findall(r'href="[^"]*"', page.text))
            assert listed(await client.get(f"/runs?parent_id={order.id}")) == []
        async with mounted(Console(shop.warehouse)) as client:
            page = await client.get(f"/runs/{hamper}")
            assert "whose queue this console does not show" in page.text


async def test_children_in_two_queues_are_each_listed_once(location_or_none):
    async def split(trigger):
        await ta.current_run().map("left", range(31), to=shop.warehouse)
        await ta.current_run().map("right", range(30), to=other)

    async with (
        open_shop(location_or_none) as shop,
        open_agent(shop.pack, store=location_or_none, name="other") as (other, _),
        open_agent(split, store=location_or_none) as (parent, _),
        mounted(Console([shop.warehouse, other, parent])) as client,
    ):
        await (handle := await parent.submit(0)).result()
        found, path = [], f"/runs?parent_id={handle.id}"
        while path:
            found += listed(page := await client.get(path))
            path = link_in(page, "Older")
        assert sorted(found) == sorted(id for s in await handle.steps() for id in s.child_ids)


async def test_of_many_children_and_steps_a_page_has_those_that_need_a_look(location_or_none):
    async def many(trigger):
        run = ta.current_run()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run.wait_for, "never")
            await until_step(ambient.handle(run.id), "signal", "waiting")
            for n in range(110):
                await run.step(f"step {n}", trio.sleep, 0)
            await run.map("pack", ["cheese", *["größer " * 2000] * 60], to=shop.warehouse)

    async with (
        open_shop(location_or_none) as shop,
        open_agent(many, store=location_or_none) as (ambient, _),
        mounted(Console([ambient, shop.warehouse])) as client,
    ):
        handle = await ambient.submit(0)
        with trio.fail_after(40):
            while "60 completed" not in (page := await client.get(f"/runs/{handle.id}")).text:  # noqa: ASYNC110
                await trio.sleep(0.2)
        rows, tree = rows_of(page), section(page, "children")
        assert len(rows) == 100 and rows[0].text.startswith("signal never waiting")
        assert len(re.findall('<li id="', tree.text)) == 21 and "cheese" in tree.text
        assert len(page.text) < 150_000 and link_in(tree, "All children")
        assert len(rows_of(await client.get(link_in(page, "Show everything")))) == 112


async def test_brief_steps_read_the_start_of_long_values(location):
    async def echo(trigger):
        run = ta.current_run()
        if trigger.payload is not None:
            return trigger.payload
        await run.map("many", [long] * 25)
        await run.step("n" * 1000, give, {"value": long})
        await run.step("é" * 1000, give, 7)
        return await run.wait_for("sign")

    async def give(value):
        return value

    long = 'größer "\\\n' * 2000
    async with open_agent(echo, store=location) as (ambient, _):
        handle = await ambient.submit(None)
        await ambient.signal("sign", long)
        await handle.result()
        whole, brief = await handle.steps(), await handle.steps(brief=True)
    assert whole[0].value == [long] * 25 and whole[0].child_statuses == ("completed",) * 25
    assert [step.child_ids for step in brief] == [step.child_ids for step in whole]
    assert len(brief[0].value) == 20 and brief[0].value[0].startswith(long[:100])
    assert brief[2].value == 7 and "größer" in brief[3].value
    assert max(len(str(step.value)) for step in brief) < 30_000


async def test_a_signal_answers_only_the_wait_that_the_person_saw(location):
    async def listen(trigger):
        return [(await ta.current_run().wait_for("vote\u200b")).payload for _ in range(3)]

    async with (
        open_agent(listen, store=location) as (ambient, _),
        ta.open_store(location) as store,
        mounted(Console(store=store)) as client,
    ):
        await until_step(handle := await ambient.submit(0), "signal", "waiting")
        form = signal_form(await client.get(path := f"/runs/{handle.id}"), payload="1")
        page = await client.post(path, data=form | {"payload": "{one"})
        assert page.status_code == 400
        assert "The payload must be JSON" in page.text and ">{one</textarea>" in page.text
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(lambda: client.post(path, data=form))
        await until_step(handle, "signal", "completed")
        assert "was sent." in text_of(await client.post(path, data=form))
        for stale in ({"payload": "9"}, {"wait": "other"}, {"which": 1}):
            assert "no longer waits" in (await client.post(path, data=form | stale)).text
        for count, payload in enumerate(("1", ""), 2):
            await until_step(handle, "signal", "waiting")
            await client.post(path, data=signal_form(await client.get(path), payload=payload))
            await until_step(handle, "signal", "completed", count)
        assert await handle.result() == [1, 1, None]


async def test_a_read_only_console_offers_no_signal():
    async with open_shop(read_only=True) as shop:
        page = await shop.client.get(f"/runs/{(await shop.order('waiting')).id}")
        assert "Waiting for the signal" in page.text and "Send signal" not in page.text


async def test_a_child_that_has_only_its_parents_tenant_gets_its_signal(location_or_none):
    async with open_shop(location_or_none) as shop:
        order = await shop.orders.submit({"items": ["gift"]})
        await until(order, "suspended")
        [child] = (await shop.orders.inspector.find_runs(parent_id=order.id)).runs
        await until_step(handle := shop.warehouse.handle(child.id), "signal", "waiting")
        page = await shop.client.get(path := f"/runs/{child.id}")
        assert "Every run of warehouse that waits" in page.text
        await shop.client.post(path, data=signal_form(page, payload='"in blue"'))
        assert await handle.result() == "in blue"


async def test_a_run_with_no_tenant_gets_its_signal_in_a_queue_that_has_tenants(location_or_none):
    async with open_shop(location_or_none) as shop:
        handle = await shop.order("waiting", tenant=None)
        page = await shop.client.get(path := f"/runs/{handle.id}")
        await shop.client.post(path, data=signal_form(page, payload="7"))
        assert await handle.result() == 7


async def test_a_dead_child_is_retried_only_through_its_root(location_or_none):
    async with open_shop(location_or_none) as shop:
        order = await shop.order("dead", items=["ghost"])
        child, _ = listed(await shop.client.get("/runs?status=dead"))
        page = text_of(await shop.client.get(f"/runs/{child}"))
        assert "Retry" not in page and "It runs again when that is retried" in page
        page = await shop.client.get("/dead-letters/retry?all=1")
        assert re.findall(r'name="run" value="(\S+)', page.text) == [order.id]
        assert "Left out: 1 child run." in page.text
        assert "Discard 2 dead" in (await shop.client.get("/dead-letters/discard?all=1")).text


@pytest.mark.parametrize("ending", ["cancelled", "dead"])
async def test_a_run_that_is_being_undone_says_so_and_offers_nothing(location_or_none, ending):
    async def undo(_):
        undoing.set()
        await released.wait()

    async def book(trigger):
        await ta.current_run().step("book", trio.sleep, 0, undo=undo)
        await ta.current_run().wait_for("paid", timeout=0 if ending == "dead" else None)
        raise ValueError("never paid")

    undoing, released = trio.Event(), trio.Event()
    async with open_agent(book, store=location_or_none) as (ambient, client):
        handle = await ambient.submit(0)
        if ending == "cancelled":
            await until(handle, "suspended")
            await handle.cancel()
        await undoing.wait()
        page = text_of(await client.post(f"/runs/{handle.id}", data={"do": "cancel"}))
        assert ("Nothing was changed" in page) == (ending == "dead")
        assert f"stopping It will be {ending} once" in page
        assert "Cancel run" not in page and "Send signal" not in page
        assert "Undoing its steps" in (await client.get("/runs")).text
        released.set()
        await until(handle, ending)
