"""Ambient agents on one store, or in memory, under a mock clock that skips all waiting."""

from contextlib import AsyncExitStack

import trio
import trio.testing

from tests.runs.conftest import Start
from tests.runs.world import World
from trio_ambient import AmbientAgent, open_store

ENDED = ("completed", "dead", "cancelled", "skipped")


class System(Start):
    async def __aenter__(self):
        self._world, self._scopes, self._stack = World(), {}, AsyncExitStack()
        self.store = None
        if self.location is not None:
            opened = open_store(self.location, clock=self._world.clock)
            self.store = self._world.store = await self._stack.enter_async_context(opened)
        self._nursery = await self._stack.enter_async_context(trio.open_nursery())
        return self

    async def __aexit__(self, kind, error, traceback):
        self._nursery.cancel_scope.cancel()
        await self._stack.aclose()

    async def start(self, work, name=None, **options):
        """`work` is a handler or an agent."""
        name = name or getattr(work, "name", None) or work.__name__
        if self.store is not None:
            options["queue"] = self.store.queue(name, lease=1e9)  # it outlasts every jump
        make = AmbientAgent.from_handler if callable(work) else AmbientAgent.from_agent
        ambient = make(work, store=self.store, name=name, **options)
        self._scopes[ambient] = await self._nursery.start(self._run, ambient)
        await self.settle()
        return ambient

    async def stop(self, *ambients):
        for ambient in ambients:
            self._scopes.pop(ambient).cancel()
        await self.settle()

    def start_soon(self, fn, *args):
        self._nursery.start_soon(fn, *args)

    async def settle(self):
        await self._world.settle()

    async def leap(self, seconds):
        """All at once, as after an outage."""
        await self._world.wait(seconds)

    async def jump_wall_clock(self, seconds):
        """The store's alone, and perhaps backwards."""
        self._world.clock.jump(seconds)
        await self.settle()

    def leap_the_stores_clock(self, seconds):
        self._world.clock.jump(seconds)

    async def wait(self, seconds):
        """From each deadline to the next."""
        until = trio.current_time() + seconds
        await self.settle()
        while (left := until - trio.current_time()) > 0:
            await self._on_to_next_deadline(left)

    async def end_of(self, handle, within=100):
        """The run's final record."""
        until = trio.current_time() + within
        await self.settle()
        while (record := await handle.record()).status not in ENDED:
            assert trio.current_time() < until, f"{record.status}: {record.waiting_for}"
            await self._on_to_next_deadline(until - trio.current_time())
        return record

    async def result_of(self, handle, within=100):
        record = await self.end_of(handle, within)
        assert record.status == "completed", [each.traceback for each in record.failures]
        return await handle.result()

    async def error_of(self, handle, within=100):
        record = await self.end_of(handle, within)
        assert record.status == "dead", record
        return record.failures[-1].error

    async def _on_to_next_deadline(self, at_most):
        soonest = trio.lowlevel.current_statistics().seconds_to_next_deadline
        # At least a millisecond, since a store's clock rounds to microseconds.
        await self.leap(max(min(soonest, at_most), 0.001))

    async def _run(self, ambient, task_status):
        with trio.CancelScope() as scope:
            async with trio.open_nursery() as nursery:
                await nursery.start(ambient.run)
                task_status.started(scope)


class Log(list):
    """Steps and undos that note their calls."""

    async def do(self, what):
        self.append(what)
        return what

    async def undo(self, what):
        self.append(f"undo {what}")

    async def slow(self, what, seconds):
        await trio.sleep(seconds)
        return await self.do(what)

    async def fail(self, what, times=1000):
        self.append(what)
        if self.count(what) <= times:
            raise ConnectionError(f"{what} is down")
        return what


async def race(*contestants):
    """The result of the first function to return."""
    results = []

    async def take_part(fn):
        results.append(await fn())
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for fn in contestants:
            nursery.start_soon(take_part, fn)
    [winner] = results
    return winner


async def outline(handle):
    return [(step.kind, step.name, step.status) for step in await handle.steps()]
