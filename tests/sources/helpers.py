"""Cursors and consumers for the tests of sources."""

import json
import math
from collections import defaultdict
from contextlib import asynccontextmanager

import trio

from trio_ambient.sources.cursor import NothingSeen


class SharedCursor:
    """A cursor with a hold, which a test can take away."""

    def __init__(self):
        self.value, self.writes = None, 0
        self._lock, self._scope = trio.StrictFIFOLock(), None

    async def read(self):
        await trio.lowlevel.checkpoint()
        return json.loads(json.dumps(self.value))

    async def write(self, value):
        await trio.lowlevel.checkpoint()
        self.value = json.loads(json.dumps(value))
        self.writes += 1

    async def delete(self):
        await self.write(None)

    @asynccontextmanager
    async def hold(self):
        async with self._lock:
            with trio.CancelScope() as self._scope:
                yield

    def lose_hold(self):
        self._scope.cancel()


class Storage:
    def __init__(self):
        self.cursors, self.files = defaultdict(SharedCursor), ()

    def seen(self, name):
        return NothingSeen()

    def cursor(self, name):
        return self.cursors[name]


class Collector:
    """Accepts `room` triggers, and then waits like a full queue."""

    def __init__(self, room):
        self.triggers, self.room, self.waiting = [], room, False

    @property
    def payloads(self):
        return [trigger.payload for trigger in self.triggers]

    @property
    def ids(self):
        return [trigger.id for trigger in self.triggers]

    async def deliver(self, trigger, *, commit=None):
        await trio.lowlevel.checkpoint()
        while len(self.triggers) >= self.room:
            self.waiting = True
            await trio.sleep(0.01)
        self.triggers.append(trigger)
        if commit:
            await commit()


@asynccontextmanager
async def collecting(source, room=math.inf):
    collector = Collector(room)
    async with trio.open_nursery() as nursery:
        await nursery.start(source.run, collector.deliver)
        yield collector
        nursery.cancel_scope.cancel()


async def start_error(source):
    """What `run` raises before it has started."""
    async with trio.open_nursery() as nursery:
        try:
            await nursery.start(source.run, Collector(math.inf).deliver)
        except Exception as error:
            return error
        raise AssertionError("the source started")
