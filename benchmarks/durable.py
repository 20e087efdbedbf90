"""Durable triggers per second from accepted to completed: no-op handler, 1 KiB, 32 producers."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import trio

from trio_ambient import AmbientAgent, open_store

from .measure import Ratio, apart, in_turns
from .workload import Flood, no_op

PRODUCERS = 32
PAYLOAD = {"text": "x" * 1012}

# Whichever is fastest is the peer. None limits concurrency, which would only slow it.
DBOS_SETTINGS = [("threads", 0.01), ("threads", 0.2), ("asyncio", 0.05)]


def ours(location, count, slots=PRODUCERS):
    async def main():
        async with open_store(location) as store:
            source, queue = Flood(count, lambda _: PAYLOAD, PRODUCERS), store.queue("bench")
            ambient = AmbientAgent(
                None, source, handler=no_op, queue=queue, max_concurrent_triggers=slots
            )
            began = time.perf_counter()
            await ambient.run()  # returns once the database holds no open trigger
            return {"rate": ambient.statistics().completed / (time.perf_counter() - began)}

    return trio.run(main)


def dbos(location, count, style, polling):
    from dbos import DBOS

    if "://" not in location:
        with closing(sqlite3.connect(location)) as connection:
            connection.execute("PRAGMA journal_mode = WAL")  # not its default, and faster
        location = f"sqlite:///{location}"
    DBOS(
        config={
            "name": "bench",
            "system_database_url": location,
            "log_level": "ERROR",
            "sys_db_pool_size": 40,
        }
    )
    ran = []

    @DBOS.workflow()
    def in_thread(payload):
        ran.append(True)

    @DBOS.workflow()
    async def in_task(payload):
        ran.append(True)

    def wait_until_completed():
        while len(ran) < count or DBOS.list_queued_workflows(limit=1):
            time.sleep(0.01)

    async def produce_in_tasks():
        async def produce():
            for _ in range(count // PRODUCERS):
                await queue.enqueue_async(in_task, PAYLOAD)

        await asyncio.gather(*(produce() for _ in range(PRODUCERS)))
        await asyncio.to_thread(wait_until_completed)

    DBOS.launch()
    queue = DBOS.register_queue("bench", polling_interval_sec=polling)
    queue.enqueue(in_thread, PAYLOAD).get_result()  # its worker takes a while to notice the queue
    ran.clear()
    began = time.perf_counter()
    if style == "asyncio":
        asyncio.run(produce_in_tasks())
    else:
        with ThreadPoolExecutor(PRODUCERS) as pool:
            list(pool.map(lambda _: queue.enqueue(in_thread, PAYLOAD), range(count)))
        wait_until_completed()
    rate = count / (time.perf_counter() - began)
    DBOS.destroy()
    return {"rate": rate}


def against_dbos(work, new_location, target):
    contenders = {
        "ours": lambda: apart(ours, new_location(), 20_000),
        "ours, 4 slots": lambda: apart(ours, new_location(), 5000, 4),
    }
    for settings in DBOS_SETTINGS:
        contenders[settings] = lambda s=settings: apart(dbos, new_location(), 30 * PRODUCERS, *s)
    got = in_turns(contenders)
    best = max((got[settings] for settings in DBOS_SETTINGS), key=lambda result: result["rate"])
    yield Ratio(f"{work}, 32 slots", got["ours"], "DBOS", best, target)
    yield Ratio(f"{work}, the default 4 slots", got["ours, 4 slots"], "DBOS", best)
