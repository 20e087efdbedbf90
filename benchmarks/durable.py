"""Durable triggers per second from accepted to completed: 1 KiB, 32 producers, one call each."""

import itertools
import time

import trio

from trio_ambient import AmbientAgent, FunctionAgent, Runner, open_store

from . import measure
from .measure import Ratio, apart, in_turns, scaled
from .places import new_stores
from .queue_peers import BULK, PAYLOAD, PRODUCERS, huey, pgqueuer
from .workload import Flood, no_op

COUNT, KEYS = scaled(100 * PRODUCERS), 500
BULK_COUNT = BULK * scaled(16)

PEERS = {"PostgreSQL": ("pgqueuer, asyncpg, uvloop", pgqueuer), "SQLite": ("huey", huey)}

# The work, then its slots and its kind, then its target on each database.
ROWS = [
    ("no-op handler, the default 4 slots", (4, "plain"), {"PostgreSQL": 1.5, "SQLite": 2.5}),
    ("no-op handler, 32 slots", (32, "plain"), {"PostgreSQL": 2.5, "SQLite": 4}),
    ("500 keys, 32 slots", (32, "keyed"), {"PostgreSQL": 1.5, "SQLite": 3}),
    ("Runner with stored sessions, 32 slots", (32, "runner"), {"PostgreSQL": 1, "SQLite": 2}),
]


async def _acknowledge(ctx):
    return "ok"


def ours(location, count, slots=32, kind="plain"):
    async def main():
        async with open_store(location) as store:
            agent = FunctionAgent("bench", _acknowledge)
            options = {"queue": store.queue("bench"), "max_concurrent_triggers": slots}
            if kind == "runner":
                options["invoker"] = Runner(agent, app_name="bench", sessions=store.sessions)
            else:
                options["handler"] = no_op
            if kind == "keyed":
                options["key"] = lambda trigger: hash(trigger.id) % KEYS
            ambient = AmbientAgent(agent, Flood(count, lambda _: PAYLOAD, PRODUCERS), **options)
            began = time.perf_counter()
            await ambient.run()  # returns once the database holds no open run
            seconds = time.perf_counter() - began
            assert ambient.statistics().completed == count
            return {"rate": count / seconds}

    return trio.run(main)


def ours_in_bulk(location, count):
    async def main():
        ran, done = itertools.count(1), trio.Event()

        async def no_op(trigger):
            if next(ran) == count:
                done.set()

        async with open_store(location) as store, trio.open_nursery() as nursery:
            ambient = AmbientAgent.from_handler(no_op, store=store, max_concurrent_triggers=256)
            await nursery.start(ambient.run)
            began = time.perf_counter()
            for _ in range(count // BULK):
                await ambient.submit_many([PAYLOAD] * BULK)
            await done.wait()
            await ambient.drain()
            return {"rate": count / (time.perf_counter() - began)}

    return trio.run(main)


def _against_peer(database, new):
    name, peer = PEERS[database]

    def turn(fn, *arguments, **options):
        return lambda: apart(fn, new(), *arguments, **options)

    contenders = {name: turn(peer, COUNT)}
    rows = [(work, name, targets[database]) for work, _, targets in ROWS]
    for work, settings, _ in ROWS:
        contenders[work] = turn(ours, COUNT, *settings)
        if measure.baseline is not None:
            contenders[f"earlier: {work}"] = turn(ours, COUNT, *settings, checkout=measure.baseline)
            rows.append((work, f"earlier: {work}", None))
    if database == "PostgreSQL":
        work, against = "submit_many, 256 slots", "pgqueuer's bulk enqueue"
        contenders[work] = turn(ours_in_bulk, BULK_COUNT)
        contenders[against] = turn(pgqueuer, BULK_COUNT, True)
        rows.append((work, against, 1))
    got = in_turns(contenders)
    for work, against, target in rows:
        shown = "the baseline" if against.startswith("earlier") else against
        yield Ratio(f"{database}, {work}", got[work], shown, got[against], target)


def run():
    with new_stores() as stores:
        for database, new in stores.items():
            yield from _against_peer(database, new)
