"""The PostgreSQL store, on a throwaway server with default settings: one worker, then four."""

import time
from concurrent.futures import ThreadPoolExecutor

import trio

from tests.postgres import running_cluster
from trio_ambient import AmbientAgent, open_store

from . import durable
from .measure import Figure, Ratio, apart, in_turns
from .workload import Flood, no_op

SECONDS = 5


def fill(url, count, keys):
    async def main():
        async with open_store(url) as store:
            source = Flood(count, lambda number: [number, durable.PAYLOAD], 64)
            key = (lambda trigger: trigger.payload[0] % keys) if keys else None
            await AmbientAgent(
                None, source, queue=store.queue("q"), key=key, intake_only=True
            ).run()

    trio.run(main)
    return {}


def work(url, start_at, takes, slots):
    async def slow(trigger, agent):
        await trio.sleep(takes)

    async def main():
        async with open_store(url) as store, trio.open_nursery() as nursery:
            handler, queue = slow if takes else no_op, store.queue("q")
            ambient = AmbientAgent(
                None, handler=handler, queue=queue, max_concurrent_triggers=slots
            )
            await trio.sleep(start_at - time.time())  # all workers measure the same seconds
            await nursery.start(ambient.run)
            await trio.sleep(SECONDS)
            completed = ambient.statistics().completed
            await ambient.drain(5)
            assert (await queue.statistics()).pending, "the backlog ran out"
        return {"rate": completed / SECONDS}

    return trio.run(main)


def _fleet(url, workers, backlog, keys, takes, slots):
    apart(fill, url, backlog, keys)
    start_at = time.time() + 8
    with ThreadPoolExecutor(workers) as pool:
        results = pool.map(lambda _: apart(work, url, start_at, takes, slots), range(workers))
        return {"rate": sum(result["rate"] for result in results)}


def run():
    with running_cluster() as cluster:
        new = cluster.new_database
        for work_name, keys in [("4 workers, 50 ms handler", 0), ("the same, with keys", 100)]:
            got = in_turns(
                {n: lambda n=n, k=keys: _fleet(new(), n, 2000, k, 0.05, 4) for n in (1, 4)}
            )
            yield Ratio(work_name, got[4], "1 worker", got[1], 3.5)
        keyed = _fleet(new(), 2, 20_000, 1000, 0, 32)
        yield Figure("2 workers, no-op handler, 1,000 keys", f"{keyed['rate']:,.0f} a second")
