"""The table of states in docs/cancellation.md. Each test reads its column, and checks each cell."""

import json
import signal
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import trio
import trio.testing

from tests.cli.command import service
from tests.queues import store_at
from tests.runs.world import CountingClock, World, code_of
from trio_ambient import WhenBusy
from trio_ambient.queue import states

from .scenes import LEASE, LONG, STATES, scenes_in, until_record

ROOT = Path(__file__).parents[2]


@pytest.fixture
def column(request):
    """`column(location)` gives each state's cell, from the column that names this test."""
    page = (ROOT / "docs/cancellation.md").read_text()
    name = f"`{request.node.originalname}`"
    [table] = [
        block.splitlines()
        for block in page.split("\n\n")
        if block.startswith("| state |") and name in block
    ]
    *rows, tests = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table[2:]]
    [index] = [i for i, cell in enumerate(tests) if name in cell]

    def cells(location):
        side = 0 if location is None else -1  # "in memory / in a store"
        found = {row[0].split("**")[1]: row[index].split(" / ")[side] for row in rows}
        return {state: word for state, word in found.items() if word != "n/a"}

    return cells


class Stage(World):
    """Every scene, on one store and a clock that only the test moves. `World` gives the waits."""

    def __init__(self, store, clock, nursery, options):
        self.store, self.clock, self._nursery = store, clock, nursery
        self.scenes = scenes_in(store, **options)
        self.ambients = [scene.ambient for scene in self.scenes]

    async def start(self, *, but=None):
        for scene in self.scenes:
            if scene.state != but and scene.ambient.status == "stopped":
                await self._nursery.start(scene.ambient.run)
        await self.settle()

    def scene(self, state):
        return next(scene for scene in self.scenes if scene.state == state)

    def pause(self):
        for ambient in self.ambients:
            ambient.pause()

    def release(self):
        for scene in self.scenes:
            scene.release.set()

    async def fates(self):
        await self.settle()
        return {scene.state: await scene.fate() for scene in self.scenes}

    def still_working(self):
        return [scene.state for scene in self.scenes if scene.attempts_under_way]

    async def assert_all_can_finish(self):
        """What was kept, requeued or failed is still a run that works."""
        self.release()
        await self.start()
        for scene in self.scenes:
            scene.ambient.resume()
            await scene.approve()
        await self.settle()  # or the jump would time out an attempt that is under way
        await self.wait(LONG + 1)
        for scene in self.scenes:
            await until_record(scene.handle, lambda record: record.status == "completed")


@asynccontextmanager
async def open_stage(location, *, ahead=0, **options):
    clock = CountingClock(datetime.now(UTC) + timedelta(seconds=ahead))
    async with store_at(location, clock=clock) as store, trio.open_nursery() as nursery:
        stage = Stage(store, clock, nursery, options)
        try:
            yield stage
        finally:
            stage.release()
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def arranged(location, **options):
    async with open_stage(location, **options) as stage:
        await stage.start(but="incoming")
        for scene in stage.scenes:
            await scene.arrange()
        await stage.settle()
        yield stage


async def drain(stage, timeout, meanwhile):
    started = [ambient for ambient in stage.ambients if ambient.status != "stopped"]
    for ambient in started:
        ambient.request_drain(timeout)
    await stage.settle()
    meanwhile()
    for ambient in started:
        await ambient.drain()


def test_no_state_of_the_scheduler_is_left_out():
    assert set(STATES) - {"gathering", "ended"} == set(states.OPEN)


async def test_scope(location_or_none, mock_clock, column):
    async with open_stage(location_or_none) as stage:
        async with trio.open_nursery() as nursery:
            for scene in stage.scenes:
                if scene.state != "incoming":
                    await nursery.start(scene.ambient.run)
                await scene.arrange()
            nursery.cancel_scope.cancel()
        assert stage.still_working() == []
        assert await stage.fates() == column(location_or_none)
        if stage.store:
            await stage.assert_all_can_finish()


async def test_deadline(location_or_none, mock_clock, column):
    async with arranged(location_or_none) as stage:
        await drain(stage, 30, lambda: mock_clock.jump(31))
        assert stage.still_working() == []
        assert await stage.fates() == column(location_or_none)


async def test_drain(location_or_none, mock_clock, column):
    async with arranged(location_or_none) as stage:
        await drain(stage, 30, stage.release)
        assert await stage.fates() == column(location_or_none)
        if stage.store:
            await stage.assert_all_can_finish()


async def test_a_drain_in_memory_waits_for_what_comes_due_in_time(mock_clock):
    async with arranged(None) as stage:
        stage.release()
        await drain(stage, 2 * LONG, lambda: mock_clock.jump(LONG))
        fates = await stage.fates()
    assert (fates["delayed"], fates["sleeping"]) == ("finishes", "finishes")


async def test_timeout(location_or_none, mock_clock, column):
    async with arranged(location_or_none, timeout=60) as stage:
        stage.pause()  # or those that wait would start when their obstacles time out
        await stage.wait(61)
        assert stage.still_working() == []
        assert await stage.fates() == column(location_or_none)
        await stage.assert_all_can_finish()


async def test_cancel(location_or_none, mock_clock, column):
    async with arranged(location_or_none) as stage:
        too_late = [scene.state for scene in stage.scenes if not await scene.handle.cancel()]
        assert await stage.fates() == column(location_or_none)
        assert too_late == ["ended"]
        assert stage.still_working() == ["blocked", "ready", "resumed"]  # the obstacles
        assert await stage.scene("suspended").ambient.approvals() == []


async def test_replacement(location_or_none, mock_clock, column):
    async with arranged(location_or_none, when_busy=WhenBusy.REPLACE) as stage:
        stage.pause()
        await stage.start()
        for ambient in stage.ambients:
            await ambient.submit("newer")
        assert await stage.fates() == column(location_or_none)
        assert "running" not in stage.still_working()


@asynccontextmanager
async def successor(location, run_ids):
    """Paused workers for which every lease has run out, so that they take the runs back."""
    async with open_stage(location, ahead=2 * LEASE) as stage:
        stage.pause()
        await stage.start(but="incoming")
        for scene in stage.scenes:
            scene.handle = scene.ambient.handle(run_ids[scene.state])
        yield stage


async def test_lost_lease(location, mock_clock, column):
    async with arranged(location) as stage:
        stage.pause()
        async with successor(location, {s.state: s.handle.id for s in stage.scenes}) as other:
            await other.settle()
            await stage.wait(1.5)  # its next renewal tells it
            assert stage.still_working() == []
            assert await other.fates() == column(location)
            await other.assert_all_can_finish()


@asynccontextmanager
async def command(location, **environment):
    app = Path(__file__).with_name("scenes_app.py")
    async with service(app, cwd=ROOT, LOCATION=location or "", **environment) as running:
        running.run_ids = await printed(running, "arranged")
        yield running


async def printed(running, word):
    return json.loads((await running.line_with(f"{word} {{")).partition(" ")[2])


@pytest.fixture(params=["memory", "sqlite"])
def file_or_none(request, tmp_path):
    """A signal only starts a drain or a cancel, which are shown on both databases above."""
    return str(tmp_path / "ambient.db") if request.param == "sqlite" else None


async def test_first_signal(file_or_none, column):
    async with command(file_or_none, FINISH_IN_DRAIN="1") as running:
        running.process.send_signal(signal.SIGTERM)
        assert await printed(running, "fates") == column(file_or_none)
        assert await running.process.wait() == 0


async def test_second_signal(file_or_none, column):
    async with command(file_or_none) as running:
        running.process.send_signal(signal.SIGTERM)
        await running.line_with("draining")
        running.process.send_signal(signal.SIGINT)
        assert await printed(running, "fates") == column(file_or_none)
        assert await running.process.wait() == 130


def test_kill(location_or_none, column):
    async def kill():
        async with command(location_or_none) as running:
            running.process.kill()
            assert await running.process.wait() == -signal.SIGKILL
        return running.run_ids

    async def restart(run_ids):
        async with successor(location_or_none, run_ids) as stage:
            if stage.store is None:
                codes = {scene.state: await code_of(scene.fate()) for scene in stage.scenes}
                lost = {state: "lost" for state, code in codes.items() if code == "run.not_found"}
                assert lost == column(None)
            else:
                assert await stage.fates() == column(location_or_none)
                await stage.assert_all_can_finish()

    trio.run(restart, trio.run(kill), clock=trio.testing.MockClock())
