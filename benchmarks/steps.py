"""Durable runs of five steps a second, from submitted to completed: 32 at a time, 1 KiB a step."""

import time

import trio

from trio_ambient import AmbientAgent, current_run, open_store

from .measure import Figure, Ratio, apart, in_turns, scaled
from .places import new_stores
from .step_peers import SLOTS, STEPS, absurd, dbos, work

COUNT = scaled(40 * SLOTS)


async def _flow(trigger):
    for n in range(STEPS):
        await current_run().step(f"step {n}", work)


def ours(location, count):
    async def produce(ambient, numbers):
        for handle in [await ambient.submit(number) for number in numbers]:
            await handle.result()

    async def main():
        async with open_store(location) as store, trio.open_nursery() as nursery:
            ambient = AmbientAgent.from_handler(_flow, store=store, max_concurrent_triggers=SLOTS)
            await nursery.start(ambient.run)
            began, numbers = time.perf_counter(), iter(range(count))
            async with trio.open_nursery() as producers:
                for _ in range(SLOTS):
                    producers.start_soon(produce, ambient, numbers)
            seconds = time.perf_counter() - began
            await ambient.drain()
        assert ambient.statistics().completed == count
        return {"rate": count / seconds}

    return trio.run(main)


def run():
    with new_stores() as stores:
        new = stores["PostgreSQL"]
        got = in_turns(
            {
                "ours": lambda: apart(ours, new(), COUNT),
                "Absurd": lambda: apart(absurd, new(), COUNT),
                "DBOS": lambda: apart(dbos, new(), COUNT),
                "ours on SQLite": lambda: apart(ours, stores["SQLite"](), COUNT),
            }
        )
    for peer, target in [("Absurd", 3), ("DBOS", 6)]:
        yield Ratio("PostgreSQL, runs of five steps", got["ours"], peer, got[peer], target)
    yield Figure("SQLite, runs of five steps", f"{got['ours on SQLite']['rate']:,.0f} a second")
