"""What the pages say, over HTTP: paging, mistakes, a store alone, a prefix, and the command."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import partial

import trio
import trio.testing
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.routing import Mount

import trio_ambient as ta
from tests.cli.command import COMMAND, Service, command, service
from tests.harness import Manual, until_totals
from trio_ambient.console import Console

from .scene import (
    TOKEN,
    client_of,
    link_in,
    listed,
    mounted,
    open_agent,
    open_scene,
    text_of,
    until,
)


async def test_paging_over_memory_and_a_store_lists_each_run_once(tmp_path):
    async with ta.open_store(tmp_path / "a.db") as store:
        async with open_scene() as in_memory, open_scene(store) as durable:
            submitters = [in_memory.jobs, durable.jobs, store.queue("other")]
            ids = [(await submitters[n % 3].submit({}, delay=999)).id for n in range(130)]
            found, path = [], "/runs?status=pending"
            async with mounted(Console([in_memory.jobs, durable.jobs], store=store)) as client:
                for _ in range(3):
                    page = await client.get(path)
                    found += listed(page)
                    path = link_in(page, "Older")
                assert (sorted(found), path) == (sorted(ids), None)
                assert listed(await client.get("/runs?queue=other")) == ids[2::3][::-1]
                assert "jobs (2)" in (await client.get("/")).text


async def test_finding_by_trigger_id_number_and_tenant():
    async with open_scene() as scene:
        wanted = (await scene.jobs.submit({"tenant": "acme"}, id="1")).id
        other = await scene.job("completed")
        for query in ({"find": "1"}, {"tenant": "acme", "source": "submit"}):
            assert listed(await scene.client.get("/runs", params=query)) == [wanted]
        assert (await scene.client.get("/runs", params={"find": "#2"})).url.path == f"/runs/{other}"
        namesake = (await scene.refund()).run_id
        assert listed(await scene.client.get("/runs", params={"find": "#1"})) == [wanted, namesake]
        page = await scene.client.get("/runs", params={"find": "#1", "queue": "support"})
        assert page.url.path == f"/runs/{namesake}"


async def test_a_run_is_found_by_the_short_id_that_lists_show(location_or_none, monkeypatch):
    monkeypatch.setattr("trio_ambient.stores.queue.inspection._MAX_IDS_READ", 3)
    async with open_agent(nothing, store=location_or_none) as (ambient, client):
        oldest, *_, sent = await ambient.submit_many(range(11), ids=[None] * 10 + ["abcdef12"])
        shown = re.findall(r'class="mono id"[^>]*>(\w+)<', (await client.get("/runs")).text)[-1]
        assert (await client.get("/runs", params={"find": shown})).url.path == f"/runs/{oldest.id}"
        assert listed(await client.get("/runs", params={"find": "abcdef12"})) == [sent.id]
        for filters in ({"trigger_id": "abcdef12"}, {"source": "elsewhere"}):
            assert listed(await client.get("/runs", params={"short_id": shown, **filters})) == []
        assert (await client.get("/runs?short_id=%25")).status_code == 400


async def test_a_list_reads_only_the_start_of_payloads_and_results(location):
    async def echo_or_fail(triggers):
        if isinstance(triggers[0].payload, dict):
            raise ValueError("no")
        return triggers[0].payload

    long = "größer " * 20_000
    async with open_agent(echo_or_fail, store=location, batch=ta.Batch(20)) as (ambient, client):
        await ambient.submit_many([long] * 20, ids=[f"{'é' * n * 5}." for n in range(20)])
        await ambient.submit_many([{"text": long}] * 20)
        await until_totals(ambient.inspector, completed=1, dead=1)
        runs = (await ambient.inspector.find_runs(brief=True)).runs
        assert [len(run.triggers) for run in runs] == [20, 20]
        assert sum(len(str(each.payload)) for run in runs for each in run.triggers) < 10_000
        assert len(runs[1].result) < 5000
        page = text_of(await client.get("/runs"))
        assert "submit \N{MULTIPLICATION SIGN}20" in page and "größer größer" in page
        for query in ("all=1", f"run={runs[0].id}"):
            page = text_of(await client.get(f"/dead-letters/retry?{query}"))
            assert re.search('{"text": ?"größer größer', page)


async def test_the_inbox_has_pages_and_a_choice_of_queue(location_or_none):
    async with open_scene(location_or_none) as scene:
        refund = await scene.refund()
        await scene.jobs.submit_many({"ask": n} for n in range(104))
        await until_totals(scene.jobs.inspector, suspended=104)
        for path, count in (("/approvals", 105), ("/approvals?queue=jobs", 104)):
            found = []
            while path:
                page = await scene.client.get(path)
                found += re.findall(r'<li id="([^"]+)"', page.text)
                path = link_in(page, "Newer")
            assert len(found) == len(set(found)) == count
            assert (refund.id in found) == (count == 105)
            assert link_in(page, "Older").endswith("skip=50")


async def test_the_overview_counts_no_discard_as_work_and_no_running_run_as_waiting(
    location_or_none,
):
    async with open_scene(location_or_none) as scene:
        await scene.job("completed")
        await scene.jobs.inspector.discard(await scene.job("dead", fail="no"))
        await scene.job("running", hold=1, key="k")
        page = text_of(await scene.client.get("/"))
        assert "1 completed" in page and "Cancelled 1" in page
        assert page.count("Oldest wait \N{EN DASH}") == 2
        await scene.job("pending", key="k")
        counts = await scene.jobs.inspector.statistics()
        assert 0 <= counts.oldest_wait < counts.oldest_age


async def test_a_run_that_was_told_to_stop_says_so_until_it_has(location_or_none):
    async def slow_to_stop(trigger):
        started.set()
        with trio.move_on_after(30, shield=True):
            await released.wait()
        await trio.sleep_forever()

    started, released = trio.Event(), trio.Event()
    async with open_agent(slow_to_stop, store=location_or_none) as (ambient, client):
        handle = await ambient.submit(1)
        await started.wait()
        await handle.cancel()
        page = text_of(await client.get(f"/runs/{handle.id}"))
        assert "told to stop (cancelled on request)" in page and "Cancel run" not in page
        assert "stopping" in text_of(await client.get("/runs"))
        released.set()
        await until(handle, "cancelled")
        assert "told to stop" not in (await client.get(f"/runs/{handle.id}")).text


HOLDER = """
import sys, trio, trio_ambient as ta

async def hold(trigger):
    print("holding", flush=True)
    await trio.sleep_forever()

async def main():
    async with ta.open_store(sys.argv[1]) as store:
        await ta.AmbientAgent.from_handler(hold, queue=store.queue("held")).run()

trio.run(main)
"""


async def test_a_run_whose_worker_is_dead_does_not_say_running(location, nursery):
    ahead = timedelta()
    async with (
        ta.open_store(location, clock=lambda: datetime.now(UTC) + ahead) as store,
        mounted(Console(store=store)) as client,
    ):
        handle = await store.queue("held").submit(1)
        start = partial(trio.run_process, stdout=subprocess.PIPE, check=False)
        worker = await nursery.start(start, [sys.executable, "-c", HOLDER, str(location)])
        assert b"holding" in await worker.stdout.receive_some()
        assert "badge running" in (await client.get("/runs")).text
        worker.kill()
        await worker.wait()
        ahead = timedelta(minutes=1)
        for path in ("/runs", f"/runs/{handle.id}"):
            page = await client.get(path)
            assert "badge running" not in page.text
            assert "Its worker has died or stalled" in page.text


async def nothing(trigger):
    pass


async def test_a_batch_names_each_source_and_shows_the_trigger_that_was_searched_for():
    mail, batch = Manual("mail"), ta.Batch(31)
    async with open_agent(nothing, mail, key=lambda _: 1, batch=batch) as (ambient, client):
        first = await ambient.submit("the needle", id="wanted")
        for n in range(30):
            await mail.send(n)
        await first.result()
        found = await client.get("/runs", params={"find": "wanted"})
        assert "mail \N{MULTIPLICATION SIGN}30, submit \N{MULTIPLICATION SIGN}1" in text_of(found)
        assert "the needle" not in (await client.get(f"/runs/{first.id}")).text
        [link] = re.findall(r'href="(/runs/e-[^"]+)"', found.text)
        assert "the needle" in (await client.get(link)).text


async def test_retry_all_searches_past_the_runs_that_do_not_match(tmp_path):
    async def fail_some(trigger):
        if trigger.payload["fail"]:
            raise ValueError("no")

    options = {"store": tmp_path / "a.db", "tenants": ta.Tenants(lambda t: t.payload["tenant"])}
    async with open_agent(fail_some, **options) as (ambient, client):
        wanted = await ambient.submit({"tenant": "a", "fail": True})
        async with trio.open_nursery() as nursery:
            for n in range(1100):
                nursery.start_soon(ambient.submit, {"tenant": "ab"[n % 2], "fail": n % 2})
        await until_totals(ambient.inspector, 60, dead=551, completed=550)
        assert listed(await client.get("/runs?status=dead&tenant=a")) == [wanted.id]
        assert (
            "Retry 1 dead letter?" in (await client.get("/dead-letters/retry?all=1&tenant=a")).text
        )


async def test_a_form_that_is_sent_twice_at_once_acts_once_and_reports_no_failure(location_or_none):
    async def twice(path, **form):
        async def send():
            pages.append(await scene.client.post(path, data=form))

        pages = []
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            nursery.start_soon(send)
        for page in pages:
            assert page.status_code == 200
            assert not re.search("Nothing was|left alone|not recorded", page.text)
        return pages

    async with open_scene(location_or_none) as scene:
        dead = await scene.job("dead", fail="again and again")
        await twice(f"/runs/{dead}", do="retry", failures=1)
        await until(scene.jobs.handle(dead), "dead")
        await twice("/dead-letters/retry", run=f"{dead} 2")
        await until(scene.jobs.handle(dead), "dead")
        assert scene.attempts == [dead] * 3
        stale = await scene.client.post(f"/runs/{dead}", data={"do": "discard", "failures": 1})
        assert "it has been retried since you saw it" in stale.text
        await twice(f"/runs/{dead}", do="discard", failures=3)
        first, second = await twice("/submit", queue="jobs", payload="{}", form_id="one page")
        assert first.url.path == second.url.path
        await twice(f"/approvals/{(await scene.refund()).id}", decision="approve", arg1="60")


async def test_a_used_id_is_said_to_be_used():
    async with open_scene() as scene:
        form = {"queue": "jobs", "id": "7", "payload": '{"give": 1}'}
        assert "The payload was queued" in (await scene.client.post("/submit", data=form)).text
        assert "already have this run" in (await scene.client.post("/submit", data=form)).text
        page = await scene.client.post("/submit", data=form | {"payload": '{"give": 2}'})
        assert page.status_code == 409
        assert "that id was used before, for another payload" in page.text
        assert '{"give": 2}' in text_of(page)


async def test_a_typed_payload_is_checked_and_shown_as_json(location_or_none):
    @dataclass
    class Order:
        due: date

    async with open_agent(nothing, store=location_or_none, payload=Order) as (_, client):
        form = {"queue": "nothing", "id": "7", "payload": '{"due": "2030-02-30"}'}
        page = await client.post("/submit", data=form)
        assert page.status_code == 400 and re.search("notice error[^<]*due", page.text)
        form["payload"] = '{"due": "2030-02-28"}'
        await client.post("/submit", data=form)
        page = text_of(await client.post("/submit", data=form))
        assert "already have this run" in page and '"due": "2030-02-28"' in page


async def test_the_task_page_lists_the_runs_among_many_other_tasks():
    async def hold(trigger):
        await trio.sleep_forever()

    async with open_agent(hold, max_concurrent_triggers=100) as (ambient, client):
        held = [await until(await ambient.submit(n), "running") for n in range(70)]
        await trio.testing.wait_all_tasks_blocked()
        ambient.request_drain()
        page = await client.get("/tasks")
        assert "70 runs under way" in page.text
        assert "The runs below have yet to end" in page.text
        assert min(held) in page.text.partition('id="runs"')[2].partition("</section>")[0]


STUBBORN = """
import trio, trio_ambient as ta

async def stubborn(trigger):
    try:
        yield "started"
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            print("cleaning up", flush=True)
            while not await trio.Path("release").exists():
                await trio.sleep(0.05)

app = ta.AmbientAgent.from_handler(stubborn)
"""


async def test_the_console_stays_up_while_a_cancelled_run_holds_the_process(tmp_path):
    (tmp_path / "app.py").write_text(STUBBORN)
    async with service("app.py", "--console-port", 0, cwd=tmp_path) as run:
        async with client_of((await run.line_with("the console is at")).split()[-1]) as client:
            await client.post("/submit", data={"queue": "stubborn", "payload": "1"})
            for before_the_signal in ("started", "draining"):
                await run.line_with(before_the_signal)
                run.process.send_signal(signal.SIGINT)
            await run.line_with("cleaning up")
            assert "1 run under way" in (await client.get("/tasks")).text
        (tmp_path / "release").touch()
        assert await run.process.wait() == 130


async def test_each_mistake_is_named():
    async with open_scene() as scene:
        done, approval = await scene.job("completed"), await scene.refund()
        decide = f"/approvals/{approval.id}"
        for path, form, status, text in [
            ("/runs/nothing", None, 404, "There is no run nothing"),
            ("/approvals/nothing", None, 404, "no such approval"),
            ("/nothing", None, 404, "no page at this address"),
            ("/runs?status=asleep", None, 400, "Status is one of"),
            ("/runs?before=x", None, 400, "out of date"),
            ("/runs?before=-5.-", None, 400, "number of a run"),
            (f"/runs/{done}", {"do": "retry"}, 200, "Nothing was changed: it is not a dead letter"),
            (f"/runs/{done}", {"do": "cancel"}, 200, "already ended"),
            ("/dead-letters/retry", {"run": done}, 200, "1 left alone"),
            ("/schedules?of=jobs&name=x", {"do": "pause"}, 404, "no schedule"),
            ("/submit", {"queue": "x", "payload": "1"}, 404, "no queue"),
            ("/submit", {"queue": "jobs", "payload": "NaN"}, 400, "must be JSON"),
            ("/submit", {"queue": "jobs", "payload": "{}", "delay": "-1"}, 400, "0 or more"),
            ("/submit", {"queue": "jobs", "payload": '{"ignore": 1}'}, 409, "filtered out"),
            ("/submit", {"payload": "x" * 6_300_000}, 413, "too large"),
            (decide, {"decision": "approve", "arg1": "half"}, 400, "amount: it must be JSON"),
            (decide, {}, 400, "approve or reject"),
        ]:
            page = await scene.client.request("GET" if form is None else "POST", path, data=form)
            assert (page.status_code, text in page.text) == (status, True), (path, text)
        assert await scene.support.approvals() == [approval]


async def test_metrics_have_no_label_from_a_sender(location_or_none):
    async with open_scene(location_or_none) as scene:
        await scene.job("dead", fail="no", key="from a sender", tenant="from a sender")
        await scene.refund()
        await scene.client.put(scene.webhook.url)
        text = (await scene.client.get("/metrics")).text
    samples = {
        (sample.name.removeprefix("trio_ambient_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["runs", "dead", "jobs"] == samples["runs", "support", "suspended"] == 1
    assert samples["triggers_total", "failed", "jobs"] == samples[("queues_readable",)] == 1
    assert samples["webhook_refusals_total", "hook", "jobs", "method_not_allowed"] == 1
    assert samples["budget_spent_tokens", "support"] == 1000
    assert samples["budget_limit_usd", "support"] == 2
    assert "from a sender" not in text


async def test_a_store_alone_under_a_prefix(location):
    async with open_scene(location) as scene, ta.open_store(location) as store:
        dead, approval = await scene.job("dead", fail="no"), await scene.refund()
        await store.queue("quiet").schedules.add("nightly", "0 0 1 1 *")
        async with mounted(Starlette(routes=[Mount("/ops/c", Console(store=store))])) as client:
            seen, paths, texts = set(), ["/ops/c/"], ""
            for path in paths:  # grows as links are found
                page = await client.get(path)
                assert page.status_code == 200, path
                texts += page.text
                links = set(re.findall(r'(?:href|src)="(/[^"]*)"', page.text)) - seen
                seen |= links
                paths += [link.replace("&amp;", "&") for link in links]
            assert all(a.startswith("/ops/c/") for a in re.findall(r'action="([^"]*)"', texts))
            for text in (dead, "The parcel was lost.", "nightly", "<strong>1,000</strong>"):
                assert text in texts
            await client.post(f"/ops/c/approvals/{approval.id}", data={"decision": "approve"})
            assert "refunded 120" in await store.handle(approval.run_id).result()
            page = await client.post("/ops/c/submit", data={"queue": "jobs", "payload": "{}"})
            assert page.url.path.startswith("/ops/c/runs/e-")
            await until_totals(store.queue("jobs"), completed=1)


async def test_an_agents_console_reaches_no_other_queue_of_its_store(tmp_path):
    async with open_scene(tmp_path / "a.db") as scene, mounted(Console(scene.jobs)) as client:
        approval = await scene.refund()
        for path in (f"/approvals/{approval.id}", f"/runs/{approval.run_id}"):
            form = {"decision": "approve", "do": "cancel"}
            assert (await client.post(path, data=form)).status_code == 404


async def test_the_command_serves_a_store_until_a_signal(tmp_path):
    async with ta.open_store(path := tmp_path / "a.db") as store:
        run = await store.queue("q").submit(0)
    code, _, error = await command("console", "--store", path, "--host", "0.0.0.0", "--port", 0)
    assert (code, "TRIO_AMBIENT_CONSOLE_TOKEN" in error) == (1, True)

    arguments = [
        *COMMAND,
        "console",
        "--store",
        path,
        "--port",
        "0",
        "--read-only",
        "--prefix",
        "ops/",
    ]
    options = {"stdout": subprocess.PIPE, "env": os.environ | {"TRIO_AMBIENT_CONSOLE_TOKEN": TOKEN}}
    async with trio.open_nursery() as nursery:
        process = await nursery.start(partial(trio.run_process, arguments, **options))
        url = (await Service(process).line_with("the console is at")).split()[-1]
        async with process.stdout, client_of(url) as client:
            assert (await client.get("/runs")).status_code == 401
            client.headers["authorization"] = f"Bearer {TOKEN}"
            assert listed(await client.get("/runs")) == [run.id]
            assert (await client.post(f"/runs/{run.id}")).status_code == 403
            stripped_by_a_proxy = await client.get(f"{url.removesuffix('/ops')}/runs")
            assert f'href="/ops/runs/{run.id}"' in stripped_by_a_proxy.text
            process.send_signal(signal.SIGTERM)
            assert await process.wait() == 0


async def test_the_core_imports_none_of_the_extra_and_its_absence_is_named():
    script = (
        "import sys; sys.modules.update(starlette=None, jinja2=None, prometheus_client=None)\n"
        "import trio_ambient.cli; print('imported'); import trio_ambient.console"
    )
    done = await trio.run_process(
        [sys.executable, "-c", script], capture_stdout=True, capture_stderr=True, check=False
    )
    assert done.stdout == b"imported\n"
    assert b"The console needs the 'console' extra" in done.stderr


async def test_a_bulk_action_with_nothing_ticked_does_not_deny_the_dead_letters():
    async with open_scene() as scene:
        await scene.job("dead", fail="no")
        unticked = await scene.client.get("/dead-letters/retry?status=dead")
        assert "Nothing is selected" in text_of(unticked)
        unmatched = await scene.client.get("/dead-letters/retry?all=1&queue=support")
        assert "No dead letter to retry" in text_of(unmatched)


async def test_a_rejected_call_is_not_shown_as_a_success():
    async with open_scene() as scene:
        approval = await scene.refund()
        path = f"/approvals/{approval.id}"
        assert "What led here" in text_of(await scene.client.get(path))
        await approval.reject("it was delivered")
        await scene.support.handle(approval.run_id).result()
        page = await scene.client.get(path)
        assert 'class="step error"' in page.text and 'class="step response"' not in page.text
        assert "What led here" not in text_of(page)
