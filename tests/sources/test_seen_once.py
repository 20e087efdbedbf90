"""The rule for every source: with a store, what happened is queued once, whatever comes between."""

import json
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from pathlib import Path

import pytest
import trio

from tests.http_client import post
from tests.postgres import free_port
from tests.queues import eventually, serving
from trio_ambient import AmbientAgent, open_store

from .servers import PASSWORD
from .worker import FIRST_DAY, FileClock, ignore

ROOT = Path(__file__).parents[2]


class World:
    """What one kind of source watches. Things that happen in it are numbered from 1."""

    def __init__(self, folder, server, nursery):
        self.folder, self.server, self.nursery = folder, server, nursery
        self.clock, self.count = FileClock(folder), 0
        self.clock.set(days=0, since=time.time())
        self.arguments = self.set_up()

    def set_up(self):
        return {}

    async def happen(self, count=4):
        self.count += count
        await self.send(range(self.count - count + 1, self.count + 1))

    async def pass_retention(self):
        self.clock.set(days=8)

    def number_of(self, payload):
        return int(payload)


class Files(World):
    def set_up(self):
        (self.folder / "inbox").mkdir()
        return {"path": str(self.folder / "inbox")}

    async def send(self, numbers):
        for number in numbers:
            await trio.Path(self.folder, "inbox", str(number)).touch()

    def number_of(self, payload):
        return int(Path(payload["path"]).name)


class PollWithCursor(World):
    def set_up(self):
        (self.folder / "feed").write_text("0")
        return {"feed": str(self.folder / "feed")}

    async def send(self, numbers):
        await (draft := trio.Path(self.folder, "draft")).write_text(str(numbers[-1]))
        await draft.replace(self.folder / "feed")


class PollWithIds(PollWithCursor):
    pass


class Cron(World):
    async def send(self, numbers):
        self.clock.set(days=numbers[-1])

    async def pass_retention(self):
        await self.happen(8)

    def number_of(self, payload):
        return (datetime.fromisoformat(payload["scheduled_for"]) - FIRST_DAY).days


class Schedule(Cron):
    pass


class Webhook(World):
    def set_up(self):
        return {"port": free_port()}

    async def send(self, numbers):
        async def send_until_accepted(number):
            with suppress(OSError, trio.BrokenResourceError):
                reply = await post(self.arguments["port"], b"%d" % number, headers={"Id": number})
                if reply and reply.status == 200:
                    return
            await trio.sleep(0.05)
            self.nursery.start_soon(send_until_accepted, number)

        for number in numbers:
            self.nursery.start_soon(send_until_accepted, number)


class Redis(World):
    def set_up(self):
        return {"url": self.server.url, "stream": self.server.new_name()}

    async def send(self, numbers):
        async with self.server.client() as client:
            for number in numbers:
                await client.xadd(self.arguments["stream"], {"n": number})

    def number_of(self, payload):
        return int(payload["n"])


class Mail(World):
    def set_up(self):
        return {"user": self.server.new_name(), "password": PASSWORD, "port": self.server.port}

    async def send(self, numbers):
        messages = [b"Subject: %d\r\n\r\nhello\r\n" % number for number in numbers]
        await trio.to_thread.run_sync(self.server.append, self.arguments["user"], *messages)

    def number_of(self, payload):
        return int(payload["subject"])


@pytest.fixture(params=[Files, PollWithCursor, PollWithIds, Cron, Schedule, Webhook, Redis, Mail])
def kind_and_server(request):
    name = {Redis: "redis", Mail: "dovecot"}.get(request.param)
    return request.param, name and request.getfixturevalue(name)


@asynccontextmanager
async def worker(world, location, stop=None, at=0):
    settings = {"folder": str(world.folder), "location": str(location), "stop": stop, "at": at}
    settings |= {"kind": type(world).__name__, "arguments": world.arguments}
    command = [sys.executable, "-m", "tests.sources.worker", json.dumps(settings)]
    process = await trio.lowlevel.open_process(command, cwd=ROOT, stdout=subprocess.PIPE)
    async with process.stdout:
        try:
            with trio.fail_after(60):
                await process.stdout.receive_some()  # it has started, or has already stopped
                yield process
        finally:
            process.kill()
            with trio.move_on_after(10, shield=True):  # leave no zombie
                await process.wait()


async def test_what_happens_is_queued_once(
    kind_and_server, location, tmp_path, nursery, monkeypatch
):
    monkeypatch.setattr("trio_ambient.stores.queue.clock._LEAP_DOUBTED_SECONDS", 0)
    kind, server = kind_and_server
    world, queued = kind(tmp_path, server, nursery), {}

    async def note_runs():  # before they expire
        runs = await store.runs(limit=1000)
        queued.update({run.id: world.number_of(run.trigger.payload) for run in runs})
        return runs

    async def all_have_run():
        runs = await note_runs()
        return len(set(queued.values())) == world.count and all(run.finished_at for run in runs)

    async def old_runs_are_gone():
        return not any(run.id in queued for run in await store.runs(status="completed"))

    async with open_store(location, clock=world.clock) as store:
        for stop, at in [("kill after", 2), ("kill before", 4), ("drain", 3)]:
            async with worker(world, location, stop, at) as process:
                await world.happen()
                assert await process.wait() == (0 if stop == "drain" else -signal.SIGKILL)
            await note_runs()
            await world.happen()  # while nobody is watching
        async with worker(world, location, "drain on a signal") as process:
            if server:
                await trio.to_thread.run_sync(server.kill)  # with a backlog still to be read
                await trio.to_thread.run_sync(server.start)
            await world.happen()
            await eventually(all_have_run, 50)
            process.terminate()
            assert await process.wait() == 0
        await world.pass_retention()
        async with serving(AmbientAgent.from_handler(ignore, store=store, name="q")):
            await eventually(old_runs_are_gone)
        async with worker(world, location):
            for _ in range(2):  # any repeat comes before the second lot
                await world.happen()
                await eventually(all_have_run, 50)
    assert sorted(queued.values()) == list(range(1, world.count + 1))
