"""The table of runs with steps in docs/cancellation.md. Each test checks its column's cells."""

from collections import Counter
from contextlib import asynccontextmanager

import trio

from tests.queues import serving, store_at
from tests.runs.world import World
from trio_ambient import AmbientAgent, WhenBusy, current_run

from .scenes import LONG, looks
from .test_states import column

__all__ = ["column"]

LOOKS = {
    "in a step": ("running", None),
    "waiting": ("running", None),
    "unloaded": ("suspended", "sleep"),
    "undoing": ("running", None),
}


class Stage(World):
    """One run in each state. Each has finished a step that has an undo, and so has any child."""

    def __init__(self):
        super().__init__()
        self.done, self.undone, self.release = Counter(), Counter(), trio.Event()

    def make_ambients(self, **options):
        def ambient(fn, **options):
            queue = self.store and self.store.queue(fn.__name__, lease=1e9)
            return AmbientAgent.from_handler(fn, queue=queue, **options)

        self.children = ambient(self.child)
        self.ambient = ambient(self.parent, key=lambda trigger: trigger.payload[0], **options)
        return self.ambient, self.children

    async def do(self, state, name):
        if name == "held":
            await self.release.wait()
        self.done[state, name] += 1
        return state, name

    async def undo(self, step):
        if step[0] == "undoing":
            await self.release.wait()
        self.undone[tuple(step)] += 1

    async def parent(self, trigger):
        run, (state, *is_newer) = current_run(), trigger.payload
        if is_newer:
            return
        await run.step("first", self.do, state, "first", undo=self.undo)
        if state == "in a step":
            await run.step("held", self.do, state, "held", undo=self.undo)
        elif state == "waiting":
            await run.call("child", state, to=self.children)
        else:
            await run.sleep("pause", LONG)

    async def child(self, trigger):
        await current_run().step("first", self.do, trigger.payload, "child's", undo=self.undo)
        await self.release.wait()

    async def arrange(self):
        self.handles = {state: await self.submit([state]) for state in LOOKS}
        await self.handles["undoing"].cancel()
        await self.settle()
        assert {s: looks(await handle.record()) for s, handle in self.handles.items()} == LOOKS

    async def let_go(self):
        await self.settle()
        self.release.set()
        await self.settle()

    async def endings(self):
        """The table's word for each run that has ended."""
        words = {}
        for state, handle in self.handles.items():
            if (record := await handle.record()).finished_at is None:
                continue
            done, undone = (
                [(step, count) for step, count in sorted(counts.items()) if step[0] == state]
                for counts in (self.done, self.undone)
            )
            assert {count for _, count in done} == {1}
            word = "completes" if record.status == "completed" else "is abandoned"
            words[state] = "is undone" if undone == done else f"{word}{undone or ''}"
        return words

    async def fates(self):
        """Those that are still open get a worker, if they have none, and time."""
        now = await self.endings()
        is_down = self.store and self.ambient.status == "stopped"
        async with trio.open_nursery() as nursery:
            for ambient in self.make_ambients() if is_down else ():
                await nursery.start(ambient.run)
            await self.let_go()
            await self.wait(LONG + 1)
            nursery.cancel_scope.cancel()
        later = {"completes": "goes on", "is undone": "is undone later"}
        return {s: now.get(s) or later[word] for s, word in (await self.endings()).items()}


@asynccontextmanager
async def arranged(location, **options):
    stage = Stage()
    async with store_at(location, clock=stage.clock) as stage.store, trio.open_nursery() as nursery:
        ambients = stage.make_ambients(**options)

        async def serve(task_status):
            with trio.CancelScope() as stage.scope:
                async with serving(*ambients):
                    task_status.started()
                    await trio.sleep_forever()

        await nursery.start(serve)
        await stage.arrange()
        yield stage
        nursery.cancel_scope.cancel()


async def test_scope_with_steps(location_or_none, mock_clock, column):
    async with arranged(location_or_none) as stage:
        stage.scope.cancel()
        await stage.settle()
        assert await stage.fates() == column(location_or_none)


async def test_drain_with_steps(location_or_none, mock_clock, column):
    async with arranged(location_or_none) as stage:
        stage.ambient.request_drain(30)
        await stage.let_go()
        await stage.ambient.drain()
        assert await stage.fates() == column(location_or_none)


async def test_timeout_with_steps(location_or_none, mock_clock, column):
    async with arranged(location_or_none, timeout=10) as stage:
        await stage.wait(11)
        assert await stage.endings() == {}
        assert await stage.fates() == column(location_or_none)


async def test_cancel_with_steps(location_or_none, mock_clock, column):
    async with arranged(location_or_none) as stage:
        for handle in stage.handles.values():
            await handle.cancel()
        await stage.settle()
        assert await stage.fates() == column(location_or_none)


async def test_replacement_with_steps(location_or_none, mock_clock, column):
    async with arranged(location_or_none, when_busy=WhenBusy.REPLACE) as stage:
        for state in LOOKS:
            await stage.submit([state, "newer"])
        assert await stage.fates() == column(location_or_none)
