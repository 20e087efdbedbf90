"""SIGKILLs under load, on SQLite and across PostgreSQL replicas.

One workload has keys and a Runner, and the other has trees of runs with steps to undo.
"""

import itertools
import logging
import multiprocessing
import random
import signal
import tempfile
import time

import attrs
import trio
from attrs.filters import include

from trio_ambient import AmbientAgent, FunctionAgent, Retry, open_store

from . import soak_trees
from .measure import ROUNDS, Figure, apart, scaled
from .places import new_stores
from .soak_log import Log, check

KILLS = scaled(500 * ROUNDS / 3)  # for each database and workload
REPLICAS = {"SQLite": 1, "PostgreSQL": 3}
LEASE, SLOTS, BACKLOG = 0.5, 8, 400
PRODUCERS, KEYS_EACH = 4, 16  # in each replica
MEAN_GAP = 0.12  # seconds of work between kills
PATIENCE = 120

# Forked, since a new interpreter would spend longer on imports than a worker lives.
_processes = multiprocessing.get_context("fork")


async def _until_empty(queue):
    while (totals := await queue.statistics()).pending + totals.running + totals.suspended:  # noqa: ASYNC110
        await trio.sleep(0.1)


async def _work(location, log, worker, replica, in_flight):
    """Submit and run until killed. With no `replica`, only finish what is left."""

    async def step(ctx):
        log.write("start", worker, *ctx.trigger.payload)
        in_flight.value += 1
        try:
            await trio.sleep(random.uniform(0.005, 0.03))
            yield "halfway"
            await trio.sleep(random.uniform(0.005, 0.03))
        finally:
            in_flight.value -= 1
        log.write("end", worker, *ctx.trigger.payload)
        yield "done"

    async def produce(producer):
        # A key has one producer at a time, and later workers' numbers are higher.
        for number in itertools.count(worker * 10**6):
            key = f"{replica}.{producer}.{random.randrange(KEYS_EACH)}"
            await ambient.submit([key, number])
            log.write("accepted", worker, key, number)

    async with open_store(location) as store, trio.open_nursery() as nursery:
        queue = store.queue("soak", lease=LEASE, max_backlog=BACKLOG)
        ambient = AmbientAgent.from_agent(
            FunctionAgent("soak", step),
            store=store,
            queue=queue,
            key=lambda trigger: trigger.payload[0],
            retry=Retry(5),
            max_concurrent_triggers=SLOTS,
        )
        await nursery.start(ambient.run)
        if replica is not None:
            for producer in range(PRODUCERS):
                nursery.start_soon(produce, producer)
        with trio.move_on_after(PATIENCE):  # also ends a worker whose supervisor has died
            if replica is not None:
                await trio.sleep_forever()
            await _until_empty(queue)
        totals = await queue.statistics()
        nursery.cancel_scope.cancel()
    return totals


async def _work_on_trees(location, log, worker, replica, in_flight):
    async with open_store(location) as store, trio.open_nursery() as nursery:
        roots, children = soak_trees.ambients(
            store, log, worker, in_flight, lease=LEASE, slots=SLOTS
        )
        await nursery.start(children.run)
        await nursery.start(roots.run)
        with trio.move_on_after(PATIENCE):
            if replica is not None:
                await soak_trees.produce(roots, log, worker)
            await _until_empty(store.queue("roots"))
        nursery.cancel_scope.cancel()


class Worker:
    def __init__(self, work, location, log, number, replica):
        self._log, self._number = log, number
        self._in_flight = _processes.RawValue("i")
        arguments = (work, location, log, number, replica, self._in_flight)
        self._process = _processes.Process(target=trio.run, args=arguments, daemon=True)
        self._process.start()
        self._kill_at = None

    def is_due(self, mean_life):
        """Its time counts from its first run, and it is killed only with a run in flight."""
        assert self._process.is_alive(), "a worker failed, or was given no run"
        if not self._in_flight.value:
            return False
        if self._kill_at is None:
            self._kill_at = time.monotonic() + random.uniform(0, 2 * mean_life)
        return self._kill_at <= time.monotonic()

    def kill(self):
        self._process.kill()
        self._process.join()
        assert self._process.exitcode == -signal.SIGKILL, "a worker ended by itself"
        self._process.close()
        self._log.write("killed", self._number)


def soak(location, replicas, has_trees):
    logging.disable(logging.ERROR)  # one for each run that is taken back, or fails as planned
    work = _work_on_trees if has_trees else _work
    if "://" in location:
        import trio_ambient.stores.drivers.postgres  # noqa: F401 - once, and not in every worker
    with tempfile.NamedTemporaryFile() as file:
        log, numbers, workers = Log(file.name), iter(range(KILLS)), {}
        while True:
            for replica in range(replicas):
                if replica in workers and workers[replica].is_due(replicas * MEAN_GAP):
                    workers.pop(replica).kill()
                if replica not in workers and (number := next(numbers, None)) is not None:
                    workers[replica] = Worker(work, location, log, number, replica)
            if not workers:
                break
            time.sleep(0.005)
        totals = trio.run(work, location, log, KILLS, None, _processes.RawValue("i"))
        if has_trees:
            return trio.run(soak_trees.check, location, file.name)
        return check(file.name) | attrs.asdict(totals, filter=include(int))


def run():
    faults = []
    with new_stores() as stores:
        for database, new in stores.items():
            got = apart(soak, new(), REPLICAS[database], False)
            unfinished = got["pending"] + got["running"] + got["cancelled"] + got["skipped"]
            yield Figure(
                f"{got['kills']} SIGKILLs, {database}, {REPLICAS[database]} at work",
                f"{got['kills in flight']} with runs in flight; {got['accepted']:,} accepted, "
                f"{got['lost']} lost, {got['out of order']} keys out of order, {got['dead']} dead, "
                f"{unfinished} unfinished, {got['repeats']:,} repeats",
            )
            is_faulty = got["lost"] or got["out of order"] or got["dead"] or unfinished
            if is_faulty or not got["accepted"] or got["completed"] != got["ran"]:
                faults.append((database, got))
            got = apart(soak, new(), REPLICAS[database], True)
            yield Figure(
                f"{got['kills']} SIGKILLs, {database}, trees of runs",
                f"{got['summary']}; faults: {got['faults'] or 'none'}",
            )
            if got["faults"]:
                faults.append((database, got))
    assert not faults, faults
