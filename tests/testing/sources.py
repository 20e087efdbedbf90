"""One sound source, and others that each differ from it by one fault."""

import socket
import threading
from contextlib import suppress

import trio

from trio_ambient import EventSource, TriggerEvent


class Sound(EventSource):
    name = "sound"

    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        with socket.create_server(("127.0.0.1", 0)):
            await trio.lowlevel.checkpoint()
            await self.serve(deliver, task_status)

    async def serve(self, deliver, task_status):
        task_status.started()
        await deliver(TriggerEvent(self.name, "hello"))
        await trio.sleep_forever()


class LeaksSocket(Sound):
    """Has a checkpoint between opening its socket and the block that closes it."""

    def __init__(self, kept=None):
        self.kept = kept

    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        listener = socket.create_server(("127.0.0.1", 0))
        if self.kept is not None:
            self.kept.append(listener)
        await trio.lowlevel.checkpoint()
        with listener:
            await self.serve(deliver, task_status)


class LeavesThread(Sound):
    def __init__(self, stops):
        self.stops = stops

    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        stop = threading.Event()
        self.stops.append(stop)
        threading.Thread(target=stop.wait, name="poller", daemon=True).start()
        await trio.lowlevel.checkpoint()
        try:
            await self.serve(deliver, task_status)
        finally:
            stop.set()


class SwallowsCancelled(Sound):
    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        try:
            await self.serve(deliver, task_status)
        except trio.Cancelled:
            return


class RetriesForEver(Sound):
    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        task_status.started()
        await deliver(TriggerEvent(self.name, "hello"))
        while True:
            with suppress(BaseException):
                await trio.sleep(1)
