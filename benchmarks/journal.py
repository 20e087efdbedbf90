"""What a journal costs as it grows tenfold, up to its limit, and what sleeping runs hold."""

import logging
import time
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import trio
import trio.testing

from trio_ambient import AmbientAgent, current_run, open_store
from trio_ambient.testing import MockWallClock

from .measure import ROUNDS, Figure, Ratio, apart, in_turns, memory, scaled
from .places import new_queues

FEW, SLEEPERS = scaled(1000), scaled(100_000)
MINUTE, DAY = 60, 86_400


async def _echo(number):
    return number


async def _steps(run, count):
    for number in range(count):
        await run.step("step", _echo, number)


async def _steps_at_once(run, count):
    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(run.step, f"step {number}", _echo, number)


async def _sleeps(run, count):
    for _ in range(count):
        await run.sleep("pause", MINUTE)


async def _signals(run, count):
    for _ in range(count):
        await run.wait_for("tick")


async def _calls(run, count):
    for _ in range(count):
        await run.call("child", None)


async def _calls_at_once(run, count):
    async with trio.open_nursery() as nursery:
        for number in range(count):
            nursery.start_soon(run.call, f"child {number}", None)


async def _map(run, count):
    await run.map("children", [None] * count)


PROGRAMS = {
    "steps in a loop": _steps,
    "steps in a nursery": _steps_at_once,
    "sleeps of a minute in a loop": _sleeps,
    "signals in a loop": _signals,
    "children in a loop": _calls,
    "children in a nursery": _calls_at_once,
    "children of one map": _map,
}


@asynccontextmanager
async def _running(handler, location, clock=None, **options):
    opening = nullcontext() if location is None else open_store(location, clock=clock)
    async with opening as store, trio.open_nursery() as nursery:
        # The lease outlasts every jump of a mock clock.
        queue = store and store.queue("journal", lease=1e9)
        ambient = AmbientAgent.from_handler(
            handler, queue=queue, max_concurrent_triggers=32, **options
        )
        await nursery.start(ambient.run)
        yield ambient
        nursery.cancel_scope.cancel()


def cpu_of(program, location, count):
    """This process's, so with the store's thread and without PostgreSQL's server."""
    has_mock_time = PROGRAMS[program] is _sleeps

    async def handler(trigger):
        if trigger.payload is not None:
            await PROGRAMS[program](current_run(), trigger.payload)

    async def pass_time(handle):
        while (await handle.record()).finished_at is None:
            await trio.testing.wait_all_tasks_blocked()
            clock.jump(MINUTE)

    async def main():
        async with _running(handler, location, MockWallClock() if has_mock_time else None) as ours:
            began = time.process_time()
            handle = await ours.submit(count)
            for _ in range(count) if PROGRAMS[program] is _signals else ():
                await ours.signal("tick")
            if has_mock_time:
                await pass_time(handle)
            await handle.result()
            return {"cpu": time.process_time() - began}

    return trio.run(main, clock=(clock := trio.testing.MockClock(1)) if has_mock_time else None)


def _tasks(task):
    return 1 + sum(_tasks(each) for nursery in task.child_nurseries for each in nursery.child_tasks)


def sleeping(location):
    logging.disable(logging.WARNING)  # a queue in memory lists the runs that it drops

    async def handler(trigger):
        await current_run().sleep("until tomorrow", DAY)

    async def main():
        options = {"max_pending": SLEEPERS, "max_pending_bytes": 2**30}
        async with _running(handler, location, **options) as ambient:
            await trio.sleep(1)
            before = {"tasks before": _tasks(trio.lowlevel.current_root_task()), "before": memory()}
            for start in range(0, SLEEPERS, 1000):
                await ambient.submit_many(range(start, min(start + 1000, SLEEPERS)))
            while (await ambient.inspector.statistics()).suspended < SLEEPERS:  # noqa: ASYNC110
                await trio.sleep(0.5)
            return before | {"tasks": _tasks(trio.lowlevel.current_root_task()), "now": memory()}

    return trio.run(main)


def run():
    with new_queues() as queues:
        for place, new in queues.items():
            for program in PROGRAMS:
                cpu = partial(apart, cpu_of, program)
                sizes = {n: lambda n=n, c=cpu, new=new: c(new(), n) for n in (FEW, 10 * FEW)}
                few, many = in_turns(sizes, ROUNDS, by="cpu").values()
                work = f"{place}, CPU of 10,000 {program}"
                yield Ratio(
                    work, many, "1,000", few, 15, field="cpu", unit="s", lower_is_better=True
                )
            got = apart(sleeping, new())
            yield Figure(
                f"{place}, before and with 100,000 sleeping runs",
                f"{got['tasks before']} and {got['tasks']} tasks; "
                f"{got['before']:.0f} and {got['now']:.0f} MB",
            )
