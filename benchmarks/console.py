"""Each page of the console with a million runs in its store, beside the same with 10,000.

A real agent makes 1,000 finished runs, which SQL then copies under new numbers and ids. The open
runs and the approvals are made afterwards, for real. Pages are asked for in this process.
The page of a run with 10,000 children is timed apart, in a store of its own.
"""

import json
import logging
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, closing

import httpx
import trio

import trio_ambient as ta
from tests.harness import Manual, until_totals
from tests.postgres import running_cluster
from trio_ambient.console import Console

from .measure import Figure, Ratio

REAL, SMALL, LARGE = 1000, 10_000, 1_000_000
CHILDREN = 10_000
SAMPLES = 21

_COPIES = "WITH RECURSIVE copies (k) AS (SELECT 1 UNION ALL SELECT k + 1 FROM copies WHERE k < {})"
_COPY_RUNS = f"""
INSERT INTO ambient_runs (
    number, id, queue, state, key_name, tenant_name, attempts, bytes, rerun_failed, worker,
    accepted_at, started_at, finished_at, details, result
) SELECT
    number + k * {REAL}, (k + 1000) || id, queue, state, key_name, tenant_name, attempts, bytes,
    rerun_failed, worker, accepted_at, started_at, finished_at + k / 1e6, details, result
FROM copies CROSS JOIN ambient_runs
"""
_COPY_TRIGGERS = f"""
INSERT INTO ambient_run_triggers (run, position, queue, source, id, remembered, body)
SELECT run + k * {REAL}, position, queue, source, (k + 1000) || id, remembered, body
FROM copies CROSS JOIN ambient_run_triggers
"""
_COPY_FAILURES = f"""
INSERT INTO ambient_failures (run, failure)
SELECT run + k * {REAL}, failure FROM copies CROSS JOIN ambient_failures
"""


async def _handle(trigger):
    if trigger.payload["ask"]:
        await ta.current_run().ask("May I?")
    if trigger.payload["n"] % 11 == 0:
        raise ValueError("a dead letter")
    return trigger.payload


async def _work(location, count, ask, **totals):
    sources = [Manual(f"source-{n}") for n in range(3)]
    ambient = ta.AmbientAgent.from_handler(
        _handle,
        sources,
        store=location,
        name="q",
        key=lambda trigger: trigger.payload["n"] % 10,
        tenants=ta.Tenants(lambda trigger: trigger.payload["n"] % 7),
    )
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        await ambient.schedules.add("yearly", "@yearly")
        async with trio.open_nursery() as senders:
            for n in range(count):
                senders.start_soon(sources[n % 3].send, {"n": n, "ask": ask})
        await until_totals(ambient.inspector, 120, **totals)
        await ambient.drain()


def _connect(location):
    if location.startswith("postgresql:"):
        import psycopg

        return psycopg.connect(location), "SELECT setval('ambient_run_numbers', {})"
    connection = sqlite3.connect(location)
    for pragma in ("synchronous = OFF", "cache_size = -500000"):
        connection.execute(f"PRAGMA {pragma}")
    return connection, "UPDATE ambient_run_numbers SET last = {}"


def fill(location, size):
    trio.run(lambda: _work(location, REAL, False, pending=0, running=0))
    connection, set_last_number = _connect(location)
    with closing(connection):
        for copy in (_COPY_RUNS, _COPY_TRIGGERS, _COPY_FAILURES):
            connection.execute(_COPIES.format(size // REAL - 1) + copy)
        totals = json.loads(connection.execute("SELECT totals FROM ambient_queues").fetchone()[0])
        totals["counts"] = {state: n * size // REAL for state, n in totals["counts"].items()}
        connection.execute(f"UPDATE ambient_queues SET totals = '{json.dumps(totals)}'")
        connection.execute(set_last_number.format(size))
        connection.commit()
        assert connection.execute("SELECT count(*) FROM ambient_runs").fetchone()[0] == size
    trio.run(lambda: _work(location, 100, True, suspended=10, running=0))


async def _paths(store, size):
    run, [approval] = await store.get_run(REAL // 2), await store.approvals(limit=1)
    return {
        "overview": "/",
        "runs": "/runs",
        "runs, halfway back": f"/runs?before={size // 2}",
        "runs that wait": "/runs?status=pending",
        "dead letters": "/runs?status=dead",
        "runs of a source": "/runs?source=source-1",
        "runs of a key": "/runs?key=3",
        "runs of a tenant": "/runs?tenant=3",
        "runs of an unknown key": "/runs?key=none",
        "runs, every filter": "/runs?queue=q&status=completed&source=source-1&key=3&tenant=3",
        "runs of a trigger id": f"/runs?trigger_id={run.trigger.id}",
        "one run": f"/runs/{run.id}",
        "retry all": "/dead-letters/retry?all=1",
        "approvals": "/approvals",
        "one approval": f"/approvals/{approval.id}",
        "schedules": "/schedules",
        "submit": "/submit",
        "metrics": "/metrics",
    }


async def _median_seconds(locations):
    """For each page, at each size. The sizes take turns, so that both meet the same noise."""
    async with AsyncExitStack() as stack:
        clients, paths = {}, {}
        for size, location in locations.items():
            store = await stack.enter_async_context(ta.open_store(location))
            transport = httpx.ASGITransport(Console(store=store))
            clients[size] = httpx.AsyncClient(transport=transport, base_url="http://localhost")
            paths[size] = await _paths(store, size)
        samples = {page: {size: [] for size in locations} for page in paths[size]}
        for page, by_size in samples.items():
            for size in [*locations] * SAMPLES:
                began = time.perf_counter()
                (await clients[size].get(paths[size][page])).raise_for_status()
                by_size[size].append(time.perf_counter() - began)
    return {page: [*map(statistics.median, each.values())] for page, each in samples.items()}


def compare(database, new_location, small=SMALL, large=LARGE):
    locations = {size: new_location() for size in (small, large)}
    for size, location in locations.items():
        fill(location, size)
    seconds = trio.run(_median_seconds, locations)
    for page, (few, many) in seconds.items():
        print(f"  {database}, {page}: {1000 * few:.1f}, {1000 * many:.1f} ms", file=sys.stderr)
    page = max(seconds, key=lambda page: seconds[page][1] / seconds[page][0])
    few, many = ({"rate": 1 / each} for each in seconds[page])
    work = f"Console on {database}, {large:,} runs, page that slows most ({page})"
    yield Ratio(work, many, f"{small:,} runs", few, 0.5)
    page = max(seconds, key=lambda page: seconds[page][1])
    yield Figure(
        f"Console on {database}, slowest page ({page})", f"{1000 * seconds[page][1]:.0f} ms"
    )


async def _seconds_with_children(location, count):
    async def work(trigger):
        if trigger.payload is None:
            await ta.current_run().map("all", range(count))
        return {"n": trigger.payload}

    ambient = ta.AmbientAgent.from_handler(work, store=location, max_concurrent_triggers=64)
    transport, samples = httpx.ASGITransport(Console(ambient)), []
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        await (parent := await ambient.submit(None)).result()
        client = httpx.AsyncClient(transport=transport, base_url="http://localhost")
        for _ in range(SAMPLES):
            began = time.perf_counter()
            page = await client.get(f"/runs/{parent.id}")
            samples.append(time.perf_counter() - began)
            assert f"{count:,} completed" in page.text
        await ambient.drain()
    return statistics.median(samples)


def with_children(database, location, count=CHILDREN):
    seconds = trio.run(_seconds_with_children, location, count)
    work = f"Console on {database}, the page of a run with {count:,} children"
    return Figure(work, f"{1000 * seconds:.0f} ms")


def run(small=SMALL, large=LARGE, children=CHILDREN):
    logging.disable(logging.ERROR)  # the dead letters are meant
    try:
        with tempfile.TemporaryDirectory() as folder:
            names = iter([f"{folder}/small.db", f"{folder}/large.db"])
            yield from compare("SQLite", names.__next__, small, large)
            yield with_children("SQLite", f"{folder}/children.db", children)
        with running_cluster("-c fsync=off -c max_wal_size=4GB") as cluster:
            yield from compare("PostgreSQL", cluster.new_database, small, large)
            yield with_children("PostgreSQL", cluster.new_database(), children)
    finally:
        logging.disable(logging.NOTSET)
