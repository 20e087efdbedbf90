"""Where runs are quick, a worker claims more than it has slots for. Nothing else may change."""

import pytest
import trio

from tests.journal.system import System
from trio_ambient import Throttle
from trio_ambient.stores.queue.consumer import StoreConsumer


class Quick:
    def __init__(self):
        self.started, self.is_stuck = [], False

    async def __call__(self, trigger):
        self.started.append(trigger.payload)
        await trio.sleep(1000 if self.is_stuck else 0.005)


@pytest.fixture
def system(location):
    return System(location)


async def under_way(system, **options):
    """A worker that has been getting through a backlog for a while."""
    ambient = await system.start(handler := Quick(), "q", **options)
    handles = await ambient.submit_many(range(400))
    await system.wait(0.12)
    return ambient, handler, handles


async def running_in(ambient):
    return (await ambient.inspector.statistics()).running


async def test_quick_runs_are_claimed_ahead_and_still_start_in_order(system):
    async with system:
        ambient, handler, handles = await under_way(system)
        assert await running_in(ambient) > 20 and ambient.statistics().running == 4
        await system.result_of(handles[-1])
    assert sorted(handler.started) == list(range(400))
    assert all(abs(payload - place) < 4 for place, payload in enumerate(handler.started))


async def test_a_slow_store_is_not_taken_for_slow_runs(system, monkeypatch):
    take = StoreConsumer._take

    async def take_slowly(*arguments):
        await trio.sleep(0.06)
        return await take(*arguments)

    monkeypatch.setattr(StoreConsumer, "_take", take_slowly)
    async with system:
        _, handler, _ = await under_way(system)
        await system.wait(2)
    assert len(handler.started) > 2 * 4 * 2 / 0.06  # twice what four at a time could do


async def test_nothing_is_claimed_ahead_under_a_throttle(system):
    async with system:
        ambient, _, _ = await under_way(system, throttle=Throttle(1000, per=1))
        assert await running_in(ambient) == 4


@pytest.mark.parametrize("why", ["slow runs", "pause", "drain", "shutdown"])
async def test_what_does_not_start_soon_is_given_back_with_no_attempt_spent(system, why):
    async with system:
        ambient, handler, handles = await under_way(system)
        handler.is_stuck = why == "slow runs"
        if why == "shutdown":
            await system.stop(ambient)
        elif why != "slow runs":
            ambient.pause() if why == "pause" else ambient.request_drain()
        await system.wait(0.3)
        assert await running_in(ambient) == 4 * handler.is_stuck
        record = await handles[len(handler.started)].record()
        assert (record.status, record.attempts, record.failures) == ("pending", 0, ())


async def test_an_urgent_run_passes_those_that_were_claimed_ahead(system):
    async with system:
        ambient, handler, _ = await under_way(system)
        before = len(handler.started)
        await system.result_of(await ambient.submit("urgent", priority=60))
    assert handler.started.index("urgent") < before + 4


async def test_a_run_that_is_cancelled_while_it_waits_for_a_slot_never_starts(system):
    async with system:
        _, handler, handles = await under_way(system)
        target = len(handler.started) + 12
        assert (await handles[target].record()).status == "running"
        await handles[target].cancel()
        assert (await system.end_of(handles[target])).status == "cancelled"
    assert target not in handler.started
