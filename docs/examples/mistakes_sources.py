"""Mistakes in a source: a checkpoint before clean-up is arranged, and catching everything."""

import socket

import trio
import trio.lowlevel

from trio_ambient import EventSource, TriggerEvent
from trio_ambient.testing import SweepFailure, check_event_source


class Leaky(EventSource):
    name = "leaky"

    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        listener = socket.create_server(("127.0.0.1", 0))
        await trio.lowlevel.checkpoint()  # cancelled here, nothing closes it
        with listener:
            task_status.started()
            await deliver(TriggerEvent(self.name, "hello"))


class Deaf(EventSource):
    name = "deaf"

    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        task_status.started()
        try:
            await deliver(TriggerEvent(self.name, "hello"))
        except BaseException:  # `Cancelled` is one; `except Exception` would let it through
            return


class Sound(EventSource):
    name = "sound"

    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        with socket.create_server(("127.0.0.1", 0)):
            await trio.lowlevel.checkpoint()
            task_status.started()
            await deliver(TriggerEvent(self.name, "hello"))


for source in (Leaky, Deaf, Sound):
    try:
        print(f"{source.name}: passed at {check_event_source(source).points} points")
    except SweepFailure as failure:
        print(f"{source.name}: {failure.faults[0]}")
