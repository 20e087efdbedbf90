"""Triggers per second from an in-process source to a no-op handler, four at a time."""

import asyncio
import time
from functools import partial

import trio

from trio_ambient import AmbientAgent, ChannelSource, TriggerEvent

from . import measure
from .measure import ROUNDS, Ratio, apart, in_turns, scaled
from .workload import Flood, no_op

COUNT, SLOTS, BUFFER = scaled(30_000), 4, 256


async def _produce(send):
    with send:
        for number in range(COUNT):
            await send.send(TriggerEvent("flood", number))


async def _ours(source):
    ambient = AmbientAgent(None, source, handler=no_op, max_concurrent_triggers=SLOTS)
    await ambient.run()
    return ambient.statistics().completed


async def _ours_from_a_channel():
    send, receive = trio.open_memory_channel(BUFFER)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_produce, send)
        return await _ours(ChannelSource("flood", receive))


async def _one_at_a_time(ambient):
    for number in range(COUNT):
        await ambient.submit(number)


async def _all_at_once(ambient):
    await ambient.submit_many(range(COUNT))


async def _ours_submitted(submit):
    ambient = AmbientAgent(None, handler=no_op, max_concurrent_triggers=SLOTS)
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        await submit(ambient)
        await ambient.drain()
    return ambient.statistics().completed


async def _textbook():
    send, receive = trio.open_memory_channel(BUFFER)
    limiter, completed = trio.CapacityLimiter(SLOTS), 0

    async def run(trigger, slot):
        nonlocal completed
        try:
            await no_op(trigger, None)
            completed += 1
        finally:
            limiter.release_on_behalf_of(slot)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(_produce, send)
        async for trigger in receive:
            await limiter.acquire_on_behalf_of(slot := object())
            nursery.start_soon(run, trigger, slot)
    return completed


async def _task_group():
    queue, slots, completed = asyncio.Queue(BUFFER), asyncio.Semaphore(SLOTS), 0

    async def produce():
        for number in range(COUNT):
            await queue.put(TriggerEvent("flood", number))

    async def run(trigger):
        nonlocal completed
        try:
            await no_op(trigger, None)
            completed += 1
        finally:
            slots.release()

    async with asyncio.TaskGroup() as group:
        group.create_task(produce())
        for _ in range(COUNT):
            trigger = await queue.get()
            await slots.acquire()
            group.create_task(run(trigger))
    return completed


def _on_uvloop():
    import uvloop

    return uvloop.run(_task_group())


CONTENDERS = {
    "ours": lambda: trio.run(_ours, Flood(COUNT)),
    "ours from a channel": lambda: trio.run(_ours_from_a_channel),
    "ours, submitted": lambda: trio.run(_ours_submitted, _one_at_a_time),
    "ours, many at once": lambda: trio.run(_ours_submitted, _all_at_once),
    "textbook Trio": lambda: trio.run(_textbook),
    "asyncio TaskGroup": lambda: asyncio.run(_task_group()),
    "TaskGroup on uvloop": _on_uvloop,
}


def rate_of(name):
    began = time.perf_counter()
    completed = CONTENDERS[name]()
    assert completed == COUNT, f"{name} completed {completed}"
    return {"rate": completed / (time.perf_counter() - began)}


def run():
    contenders = {name: partial(apart, rate_of, name) for name in CONTENDERS}
    rows = [
        ("dispatch, submit_many", "ours, many at once", "textbook Trio", 1.5),
        ("dispatch, submit", "ours, submitted", "textbook Trio", 0.9),
        ("dispatch, ChannelSource", "ours from a channel", "textbook Trio", 0.9),
        ("dispatch", "ours", "textbook Trio", 0.9),
        ("dispatch", "ours", "asyncio TaskGroup", None),
        ("dispatch", "ours", "TaskGroup on uvloop", None),
    ]
    if measure.baseline is not None:
        earlier = partial(apart, rate_of, "ours", checkout=measure.baseline)
        contenders = {"the baseline": earlier, **contenders}
        rows.append(("dispatch", "ours", "the baseline", None))
    got = in_turns(contenders, 2 * ROUNDS + 1)
    for work, ours, peer, target in rows:
        yield Ratio(work, got[ours], peer, got[peer], target)
