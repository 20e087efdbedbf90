"""The libraries for durable steps that ours is compared with, each on PostgreSQL."""

import asyncio
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

STEPS, SLOTS, VALUE = 5, 32, "x" * 1024


async def work():
    return VALUE


def dbos(url, count):
    """Its quickest way: workflows that are called directly, with no queue to poll."""
    from dbos import DBOS

    options = {"system_database_url": url, "log_level": "ERROR", "sys_db_pool_size": SLOTS + 8}
    DBOS(config={"name": "bench", **options})

    @DBOS.step()
    def step():
        return VALUE

    @DBOS.workflow()
    def flow(number):
        for _ in range(STEPS):
            step()

    DBOS.launch()
    began = time.perf_counter()
    with ThreadPoolExecutor(SLOTS) as pool:
        completed = len(list(pool.map(flow, range(count))))
    seconds = time.perf_counter() - began
    DBOS.destroy()
    return {"rate": completed / seconds}


def absurd(url, count):
    """A client has one connection, so there are eight workers of four slots, and eight senders."""
    from absurd_sdk import AsyncAbsurd

    control = Path(sys.executable).with_name("absurdctl")
    for command in (["init"], ["create-queue", "default"]):
        subprocess.run([control, *command, "-d", url], check=True, capture_output=True)

    async def main():
        workers, senders = ([AsyncAbsurd(url) for _ in range(8)] for _ in range(2))
        numbers, ran = iter(range(count)), []

        async def flow(number, ctx):
            for n in range(STEPS):
                await ctx.step(f"step {n}", work)
            ran.append(number)
            if len(ran) == count:
                for worker in workers:
                    worker.stop_worker()

        async def produce(sender):
            for number in numbers:
                await sender.spawn("flow", number)

        for client in (*workers, *senders):
            client.register_task(name="flow")(flow)
            await client.list_queues()  # connects, before the clock starts
        began = time.perf_counter()
        working = [w.start_worker(concurrency=SLOTS // 8, poll_interval=0.02) for w in workers]
        await asyncio.gather(*working, *map(produce, senders))
        return {"rate": len(ran) / (time.perf_counter() - began)}

    return asyncio.run(main())
