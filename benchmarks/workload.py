"""The in-process source and the handler that most benchmarks share."""

import trio

from trio_ambient import EventSource, TriggerEvent


async def no_op(trigger, agent):
    pass


class Flood(EventSource):
    """Delivers `count` triggers as fast as they are taken, from `producers` tasks."""

    name = "flood"

    def __init__(self, count, payload=lambda number: number, producers=1):
        self._numbers = iter(range(count))
        self._payload = payload
        self._producers = producers

    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        async def produce():
            for number in self._numbers:
                await deliver(TriggerEvent(self.name, self._payload(number)))

        task_status.started()
        async with trio.open_nursery() as nursery:
            for _ in range(self._producers):
                nursery.start_soon(produce)
