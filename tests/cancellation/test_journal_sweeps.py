"""Steps, waits, children and undo, cancelled at every scheduler step."""

import itertools
from contextlib import AsyncExitStack, suppress
from functools import partial

import pytest
import trio

from trio_ambient import AmbientAgent, AmbientError, FailRun, current_run, open_store
from trio_ambient.testing import sweep_cancellation

from .helpers import assert_all_accounted_for


class Shop:
    """Its handler makes every kind of entry. `held` has what was done and not undone."""

    def __init__(self, ending):
        self.held, self.ending = set(), ending

    async def take(self, name):
        await trio.lowlevel.checkpoint()
        self.held.add(name)
        return name

    async def release(self, name):
        await trio.lowlevel.checkpoint()
        self.held.discard(name)

    async def __call__(self, trigger):
        run = current_run()
        await run.step("take", self.take, trigger.payload, undo=self.release)
        if trigger.payload == "order":
            async with trio.open_nursery() as nursery:
                nursery.start_soon(run.sleep, "nap", 0)
                nursery.start_soon(run.wait_for, "paid")
                nursery.start_soon(run.call, "one", "a")
                nursery.start_soon(run.map, "many", ["b", "c"])
            if self.ending == "dead":
                raise FailRun("it never shipped")


async def place_order(ambient):
    handle = await ambient.submit("order", id="order")
    await ambient.signal("paid", id="paid")
    with suppress(AmbientError):
        await handle.result()
    await handle.steps()
    return handle


def scenario_on(location, body, ending):
    names = itertools.count()

    async def scenario(cancellable):
        async with AsyncExitStack() as stack, trio.open_nursery() as nursery:
            store = location and await stack.enter_async_context(open_store(location))
            name, shop = f"q{next(names)}", Shop(ending)
            make = partial(AmbientAgent.from_handler, shop, store=store, name=name)
            await body(cancellable, nursery, make, shop)

    return scenario


def sweep(location, body, ending):
    points = 8 if location else 120
    scenario = scenario_on(location, body, ending)
    report = sweep_cancellation(scenario, seeds=[0], max_points=points, grace=1)
    assert report.points >= points // 2


def test_a_run_that_is_cancelled_at_any_step_is_undone_with_all_its_children(location_or_none):
    async def body(cancellable, nursery, make, shop):
        await nursery.start((ambient := make(max_concurrent_triggers=2)).run)
        with cancellable:
            await place_order(ambient)
        await (await ambient.submit("order", id="order")).cancel()
        record = await (await place_order(ambient)).record()
        totals = await ambient.inspector.statistics()
        await ambient.drain()
        assert totals.pending + totals.running + totals.suspended == 0
        assert shop.held == (set() if record.status == "cancelled" else {"order", *"abc"})

    sweep(location_or_none, body, "completed")


@pytest.mark.parametrize("ending", ["completed", "dead"])
def test_an_agent_that_is_cancelled_at_any_step_stops_and_a_store_carries_on(
    location_or_none, ending
):
    async def body(cancellable, nursery, make, shop):
        ambient = make()
        with cancellable:
            async with trio.open_nursery() as inner:
                await inner.start(ambient.run)
                await place_order(ambient)
                await ambient.drain()
        if location_or_none is None:
            assert_all_accounted_for(ambient.statistics())
            if cancellable.cancelled:
                return
        else:
            await nursery.start((ambient := make()).run)
            assert (await (await place_order(ambient)).record()).status == ending
            await ambient.drain()
        assert shop.held == (set() if ending == "dead" else {"order", *"abc"})

    sweep(location_or_none, body, ending)
