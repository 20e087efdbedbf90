"""`run_once` on handlers that wait."""

from dataclasses import dataclass
from datetime import date, timedelta

import pytest
import trio

from trio_ambient import (
    AmbientAgent,
    AmbientError,
    FailRun,
    FunctionCall,
    FunctionTool,
    LlmAgent,
    Tenants,
    current_run,
)
from trio_ambient.testing import ScriptedModel, run_once

DAY = timedelta(days=1)


@dataclass
class Order:
    due: date


async def once(handler, payload=None, **options):
    with trio.fail_after(20):
        return await run_once(AmbientAgent.from_handler(handler), payload, **options)


async def ship(trigger):
    run = current_run()
    await run.sleep("cool off", DAY)
    if await run.ask("ship it?") != "yes":
        return "kept"
    signal = await run.wait_for("shipped", timeout=7 * DAY)
    return signal and signal.payload


async def test_it_takes_signals_and_answers_and_skips_sleeps_and_timeouts():
    assert await once(ship, answers=["yes"], signals={"shipped": "by air"}) == "by air"
    assert await once(ship, answers=["yes"]) is None
    assert await once(ship, answers=[False]) == "kept"


async def test_a_wait_that_nothing_will_end_says_what_is_missing():
    async def listen(trigger):
        return [(await current_run().wait_for("note")).payload for _ in range(2)]

    with pytest.raises(AmbientError, match=r"pass `answers`.*run\.suspended"):
        await once(ship)
    with pytest.raises(AmbientError, match=r"pass `signals`.*run\.suspended"):
        await once(listen, signals={"note": 1})
    ambient = AmbientAgent.from_handler(listen, tenants=Tenants(lambda _: "acme"))
    assert await run_once(ambient, None, signals=[("note", 1), ("note", 2)]) == [1, 2]


async def test_time_is_skipped_in_order_and_never_past_work():
    ended = []

    async def handle(trigger):
        run = current_run()
        if trigger.payload == "child":
            await run.step("work", trio.sleep, 0.05)
            return await run.sleep("rest", 2 * DAY)

        async def note(name, wait, argument):
            await wait(name, argument)
            ended.append(name)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(note, "third", run.sleep, 3 * DAY)
            nursery.start_soon(note, "second", run.call, "child")
            nursery.start_soon(note, "first", run.sleep, DAY)
        return current_run().attempt

    assert await once(handle) == 1
    assert ended == ["first", "second", "third"]


async def test_a_failure_is_raised_once_its_steps_are_undone():
    undone = []

    async def charge():
        return "payment"

    async def refund(payment):
        undone.append(payment)

    async def handle(trigger):
        await current_run().step("charge", charge, undo=refund)
        raise FailRun("it never shipped")

    with pytest.raises(FailRun, match="it never shipped"):
        await once(handle)
    assert undone == ["payment"]


@pytest.mark.parametrize("answer", [True, False])
async def test_an_answer_approves_or_rejects_a_tool(answer):
    calls = []

    async def wipe() -> str:
        calls.append("wipe")
        return "wiped"

    model = ScriptedModel(FunctionCall(name="wipe"), "done")
    agent = LlmAgent("ops", model, tools=[FunctionTool(wipe, needs_approval=True)])
    assert await run_once(AmbientAgent.from_agent(agent), None, answers=[answer]) == "done"
    assert calls == ["wipe"] * answer


async def test_it_takes_and_gives_what_submit_does(tmp_path):
    async def echo(trigger):
        return repr(trigger.payload)

    async def typed(trigger) -> Order:
        return trigger.payload

    order, stored = (
        Order(date(2030, 1, 2)),
        AmbientAgent.from_handler(echo, store=tmp_path / "a.db"),
    )
    assert await run_once(stored, order) == "{'due': '2030-01-02'}"
    with pytest.raises(AmbientError, match=r"store\.not_json"):
        await run_once(stored, object())
    ambient = AmbientAgent.from_handler(typed, payload=Order)
    assert await run_once(ambient, {"due": "2030-01-02"}) == order
    with pytest.raises(ValueError, match=r"\$\.due: missing"):
        await run_once(ambient, {})
    assert not list(tmp_path.iterdir())
