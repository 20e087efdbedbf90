"""10,000 schedules in one process, all due at the top of each minute, beside APScheduler."""

import asyncio
import time

import trio

from trio_ambient import AmbientAgent, CronTrigger

from .measure import Figure, apart, percentiles

COUNT = 10_000
IDLE_SECONDS = 45  # a multiple of the 15 s at which we read the wall clock


async def _observe(sleep, lateness):
    """One whole minute, from 10 s past: idle at first, then its tick."""
    await sleep((10 - time.time()) % 60)
    lateness.clear()
    began = time.process_time()
    await sleep(IDLE_SECONDS)
    idle = 100 * (time.process_time() - began) / IDLE_SECONDS
    await sleep(60 - IDLE_SECONDS)
    assert len(lateness) == COUNT, f"only {len(lateness)} ticks ran"
    return {"idle": idle, **percentiles(lateness)}


def ours():
    lateness = []

    async def handler(trigger, agent):
        lateness.append(time.time() % 60)

    async def main():
        sources = [CronTrigger("* * * * *", name=f"job {n}") for n in range(COUNT)]
        ambient = AmbientAgent(None, sources, handler=handler)
        async with trio.open_nursery() as nursery:
            await nursery.start(ambient.run)
            result = await _observe(trio.sleep, lateness)
            nursery.cancel_scope.cancel()
        return result

    return trio.run(main)


def apscheduler():
    import uvloop
    from apscheduler.schedulers.asyncio import AsyncIOScheduler

    lateness = []

    async def job():
        lateness.append(time.time() % 60)

    async def main():
        scheduler = AsyncIOScheduler(timezone="UTC")
        for _ in range(COUNT):
            scheduler.add_job(job, "cron", minute="*", misfire_grace_time=None)
        scheduler.start()
        return await _observe(asyncio.sleep, lateness)

    return uvloop.run(main())


def run():
    for name, fn in [("ours", ours), ("APScheduler", apscheduler)]:
        got = apart(fn)
        yield Figure(
            f"10,000 cron triggers, {name}",
            f"idle CPU {got['idle']:.2f}%, ticks late by p50 {got['p50']:.0f} ms and "
            f"p99 {got['p99']:.0f} ms, peak {got['peak']:.0f} MB",
        )
