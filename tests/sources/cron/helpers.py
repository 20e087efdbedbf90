from datetime import datetime
from itertools import islice

import trio

from trio_ambient import CronTrigger


def at(text):
    return datetime.fromisoformat(text)


def ticks(expression, after, count, zone="UTC"):
    found = CronTrigger(expression, timezone=zone).ticks_after(at(after))
    return [tick.isoformat() for tick in islice(found, count)]


async def read_for(triggers, seconds):
    found = []
    with trio.move_on_after(seconds):
        async for trigger in triggers:
            found.append(trigger)
    return found


async def run_for(source, seconds):
    async with source.subscribe() as triggers:
        return await read_for(triggers, seconds)


def times(triggers):
    return [trigger.payload["scheduled_for"][11:19] for trigger in triggers]


class MemoryWatermark:
    """Never moves backwards, like one in a database."""

    def __init__(self, cursor=None):
        self.cursor = cursor and at(cursor)
        self.error = None

    async def read(self):
        await trio.lowlevel.checkpoint()
        return self.cursor

    async def write(self, cursor):
        await trio.lowlevel.checkpoint()
        if self.error:
            raise self.error
        self.cursor = max(self.cursor or cursor, cursor)
