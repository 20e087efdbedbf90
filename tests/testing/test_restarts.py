import itertools
from functools import partial

import pytest
import trio

from trio_ambient import AmbientAgent, AmbientError, FailRun, current_run
from trio_ambient.testing import SweepFailure, sweep_restarts


async def echo(value):
    return value


def test_a_sound_program_passes_and_is_stopped_at_every_entry(tmp_path):
    starts, mails = [], []

    async def mail():
        mails.append(current_run().id)

    async def pack(trigger):
        return await current_run().step("reserve", echo, trigger.payload, undo=echo)

    async def fulfil(trigger):
        run = current_run()
        starts.append(run.id)
        await run.step("charge", echo, 5, undo=echo)
        async with trio.open_nursery() as nursery:
            for item in trigger.payload:
                nursery.start_soon(partial(run.call, f"pack {item}", item, to=warehouse))
        await run.sleep("cool off", 86_400)
        shipped = await run.wait_for("shipped", timeout=7 * 86_400)
        await run.step("mail", mail, repeatable=False)
        return [shipped.payload, await run.ask("Close it?")]

    store = tmp_path / "unused.db"
    warehouse = AmbientAgent.from_handler(pack, store=store)
    orders = AmbientAgent.from_handler(fulfil, store=store)
    report = sweep_restarts(
        orders, ["ink", "pen"], others=[warehouse], signals={"shipped": 1}, answers=["yes"]
    )
    assert report.points >= 30 and len(set(starts)) == report.points + report.missed + 1
    assert len(mails) == len(set(mails)) and not store.exists()


def test_a_run_that_fails_alike_each_time_passes():
    async def handler(trigger):
        if trigger.payload:
            await current_run().step("charge", echo, 5, undo=echo)
            await current_run().call("child", 0)
        raise FailRun("no stock", retry=False)

    assert sweep_restarts(AmbientAgent.from_handler(handler), 1).points >= 8


async def changing_argument(run, tick):
    await run.step("charge", echo, tick())


async def changing_name(run, tick):
    await run.step(f"charge {tick()}", echo, 5)


async def changing_result(run, tick):
    before = tick()
    await run.step("charge", echo, 5)
    return before


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [
        (changing_argument, "recorded with other arguments"),
        (changing_name, "it also had step 'charge 1'"),
        (changing_result, "its result was 1, not 0"),
    ],
)
def test_what_differs_between_attempts_is_found(mistake, expected):
    counters = {}

    async def handler(trigger):
        run = current_run()
        return await mistake(run, counters.setdefault(run.id, itertools.count()).__next__)

    with pytest.raises(SweepFailure, match=expected) as raised:
        sweep_restarts(AmbientAgent.from_handler(handler), None)
    assert "the commit of step 'charge" in str(raised.value)


def test_a_wait_that_nothing_ends_is_reported():
    async def handler(trigger):
        await current_run().wait_for("never")

    with pytest.raises(AmbientError, match="pass `signals`"):
        sweep_restarts(AmbientAgent.from_handler(handler), None)
