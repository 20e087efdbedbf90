"""`signal`, and what `show` and `runs` say of steps and children."""

import json

import pytest
import trio

import trio_ambient as ta

from ..console.scene import until
from .in_process import cli


async def charge():
    return {"payment": "p-1\x1b[2J", "padding": "x" * 200}


async def refund(payment):
    raise ConnectionError("the bank is closed")


async def order(trigger):
    run = ta.current_run()
    if "item" in trigger.payload:
        return trigger.payload["item"]
    await run.step("charge", charge, undo=refund)
    await run.map("pack", [{"item": n} for n in range(trigger.payload["items"])])
    await run.wait_for("early", timeout=0)
    return (await run.wait_for("shipped", "lost", timeout=3600)).payload


async def start_order(nursery, location, items=2, **options):
    ambient = ta.AmbientAgent.from_handler(order, store=location, **options)
    await nursery.start(ambient.run)
    handle = await ambient.submit({"items": items})
    with trio.fail_after(60):
        while len(await handle.steps()) < 4:  # noqa: ASYNC110
            await trio.sleep(0.02)
    return handle


def line_with(text, output):
    [line] = [" ".join(line.split()) for line in output.splitlines() if line.startswith(text)]
    return line


async def test_show_lists_steps_and_children_and_a_signal_ends_the_wait(location, nursery):
    handle = await start_order(nursery, location)
    _, shown = await cli(location, "show", handle.id)
    assert line_with("charge", shown).startswith("charge step completed")
    assert "p-1" in shown and "\x1b" not in shown and "x" * 200 not in shown
    assert line_with("pack", shown).endswith("[0, 1]")
    assert line_with("early", shown).endswith("timed out")
    assert "for 'shipped' or 'lost' until 2" in line_with("shipped", shown)
    assert "not_undone" not in shown and "the newest" not in shown

    whole = json.loads((await cli(location, "show", handle.id, "--json"))[1])
    assert whole["steps"][0]["value"] == await charge()
    children = whole["steps"][1]["child_ids"]
    assert [child["id"] for child in whole["children"]] == children[::-1]
    assert all(child in shown.partition("children:")[2] for child in children)
    assert f"parent_id: {handle.id}" in (await cli(location, "show", children[0]))[1]

    sent = await cli(location, "signal", "order", "lost", '{"at": "sea"}')
    assert sent == (0, "signal 'lost' sent to queue 'order'\n")
    assert await handle.result() == {"at": "sea"}


async def test_show_says_what_was_not_undone(location, nursery):
    handle = await start_order(nursery, location)
    await cli(location, "cancel", handle.id)
    await until(handle, "cancelled")
    _, shown = await cli(location, "show", handle.id)
    assert line_with("not_undone", shown) == (
        "not_undone: step 'charge': its undo raised ConnectionError: the bank is closed"
    )


async def test_runs_lists_the_children_that_show_leaves_out(tmp_path, nursery, monkeypatch):
    monkeypatch.setattr("trio_ambient.stores.queue.inspection._MAX_CANDIDATES", 5)
    handle = await start_order(nursery, location := tmp_path / "ambient.db", items=60)
    _, shown = await cli(location, "show", handle.id)
    assert shown.partition("children:")[2].count("completed") == 50
    _, listed = await cli(location, *shown.rpartition("For more: ")[2].split())
    assert listed.count("completed") == 60 and handle.id not in listed
    assert await cli(location, "runs", "--parent", "1", "--status", "dead", "--json") == (0, "")
    assert "there is no run 'e-0'" in (await cli(location, "runs", "--parent", "e-0"))[1]


async def test_a_signal_needs_its_tenant_and_a_repeated_id_is_one(location, nursery):
    handle = await start_order(nursery, location, tenants=ta.Tenants(lambda _: "acme"))
    code, said = await cli(location, "signal", "order", "shipped")
    assert (code, "needs a `tenant`" in said) == (1, True)
    for name, tenant in [("shipped", "other"), ("unheard", "acme"), ("shipped", "acme")]:
        sent = await cli(location, "signal", "order", name, "1", "--tenant", tenant, "--id", "a")
        assert sent[0] == 0
    sent = await cli(location, "signal", "order", "shipped", "2", "--tenant", "acme", "--json")
    assert json.loads(sent[1]) == {"queue": "order", "signal": "shipped"}
    assert await handle.result() == 2


async def test_a_signal_reaches_a_run_that_has_no_tenant(location, nursery):
    handle = await start_order(nursery, location, tenants=ta.Tenants(lambda _: None))
    code, said = await cli(location, "signal", "order", "shipped", "--no-tenant", "--tenant", "a")
    assert (code, "not both" in said) == (2, True)
    assert (await cli(location, "signal", "order", "shipped", "3", "--no-tenant"))[0] == 0
    assert await handle.result() == 3


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["order", "shipped", "today"], 2, "not JSON"),
        (["order", ""], 1, "the name of a signal"),
        (["odrer", "shipped"], 0, "queue 'odrer' has no runs so far. Those that have: ['order']"),
    ],
)
async def test_mistakes_are_named(tmp_path, nursery, arguments, code, message):
    await start_order(nursery, location := tmp_path / "ambient.db")
    done = await cli(location, "signal", *arguments)
    assert (done[0], message in done[1]) == (code, True)


async def test_retrying_all_passes_over_dead_children(location, nursery):
    async def fail_below(trigger):
        if trigger.payload == "child":
            raise ValueError("no")
        await ta.current_run().call("below", "child")

    ambient = ta.AmbientAgent.from_handler(fail_below, store=location)
    await nursery.start(ambient.run)
    for _ in range(2):
        await until(await ambient.submit("root"), "dead")
    await ambient.drain()
    code, said = await cli(location, "retry", "--all")
    assert (code, said.count("queued again"), said.count("left: it is a child")) == (0, 2, 2)
