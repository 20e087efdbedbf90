"""A SQLite queue's rate beside 100,000 suspended runs, against its rate with none."""

import tempfile
import time
from pathlib import Path

import trio

from trio_ambient import AmbientAgent, current_run, open_store

from .measure import Figure, Ratio, apart, in_turns, scaled

SUSPENDED = scaled(100_000)
RUNS = scaled(5000)
SLOTS = 32


async def ask_or_work(trigger):
    if trigger.payload == "ask":
        await current_run().ask("May I?")


def count_tasks(task):
    return 1 + sum(count_tasks(each) for n in task.child_nurseries for each in n.child_tasks)


async def work_through(location, payload, count, slots):
    """Submit `count` runs, and wait until each has completed or is suspended."""

    async def submit():
        for _ in left:
            await ambient.submit(payload)

    async with open_store(location) as store, trio.open_nursery() as nursery:
        queue, left = store.queue("bench", max_backlog=2 * SUSPENDED), iter(range(count))
        ambient = AmbientAgent.from_handler(
            ask_or_work, store=store, queue=queue, max_concurrent_triggers=slots
        )
        await nursery.start(ambient.run)
        before, began = await queue.statistics(), time.perf_counter()
        async with trio.open_nursery() as producers:
            for _ in range(slots):
                producers.start_soon(submit)
        while True:
            now = await queue.statistics()
            if now.completed + now.suspended >= before.completed + before.suspended + count:
                break
            await trio.sleep(0.005)
        rate = count / (time.perf_counter() - began)
        tasks = count_tasks(trio.lowlevel.current_root_task())
        await ambient.drain()
    return {"rate": rate, "tasks": tasks, "suspended": now.suspended}


def timed(*arguments):
    return trio.run(work_through, *arguments)


def run(suspended=SUSPENDED, runs=RUNS):
    with tempfile.TemporaryDirectory() as folder:
        full, empty = (str(Path(folder) / name) for name in ("full.db", "empty.db"))
        apart(timed, full, "ask", suspended, 512)  # many slots, so that they share commits
        got = in_turns(
            {
                "beside": lambda: apart(timed, full, "work", runs, SLOTS),
                "alone": lambda: apart(timed, empty, "work", runs, SLOTS),
            }
        )
    beside, alone = got["beside"], got["alone"]
    what = f"beside {beside['suspended']:,} suspended runs"
    yield Ratio(f"Durable runs {what}, SQLite", beside, "with none", alone, 0.8)
    yield Figure(f"Tasks {what}, and with none", f"{beside['tasks']} and {alone['tasks']}")
