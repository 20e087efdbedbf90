"""Drives an ambient agent by hand."""

import math
from collections import defaultdict
from contextlib import asynccontextmanager

import trio

from trio_ambient import AmbientAgent, EventSource, TriggerEvent, current_run


class Manual(EventSource):
    def __init__(self, name="manual"):
        self.name = name

    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        self.deliver = deliver
        task_status.started()
        await trio.sleep_forever()

    async def send(self, *payloads, commit=None, **fields):
        for payload in payloads:
            await self.deliver(TriggerEvent(self.name, payload, **fields), commit=commit)


class Script:
    """A handler that notes each attempt. Those in `hold` wait for `release`; `fail` ones raise."""

    def __init__(self, *, hold=(), fail=(), takes=0):
        self.started, self.ended, self.times, self.attempts = [], [], [], []
        self.hold, self.fail, self.takes = set(hold), set(fail), takes
        self._released = defaultdict(trio.Event)

    def release(self, payload):
        self._released[payload].set()

    async def __call__(self, trigger, agent):
        self.started.append(trigger.payload)
        self.times.append(trio.current_time())
        self.attempts.append(current_run().attempt)
        try:
            await trio.sleep(self.takes)
            if trigger.payload in self.hold:
                await self._released[trigger.payload].wait()
            if trigger.payload in self.fail:
                raise ValueError(f"cannot do {trigger.payload}")
        finally:
            self.ended.append(trigger.payload)


def first_letter(trigger):
    return trigger.payload[0]


def adds_up(stats):
    parts = ("pending", "running", "completed", "failed", "cancelled", "skipped")
    return stats.accepted == sum(getattr(stats, part) for part in parts)


async def until(condition, seconds=20):
    """For what another thread or process brings about."""
    with trio.fail_after(seconds):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


async def until_totals(queue, seconds=20, **expected):
    with trio.move_on_after(seconds):
        while True:
            totals = await queue.statistics()
            if all(getattr(totals, name) == count for name, count in expected.items()):
                return
            await trio.sleep(0.01)
    raise AssertionError(f"expected {expected}, but the queue has {totals}")


@asynccontextmanager
async def running(handler=None, *, outputs=False, **options):
    """An ambient agent with a `Manual` source at `.manual`, cancelled on exit."""
    source = Manual()
    ambient = AmbientAgent(None, source, handler=handler, **options)
    ambient.manual, ambient.send = source, source.send
    if outputs:
        ambient.outputs = ambient.take_output(math.inf if outputs is True else outputs)
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        yield ambient
        nursery.cancel_scope.cancel()
    assert adds_up(ambient.statistics())
