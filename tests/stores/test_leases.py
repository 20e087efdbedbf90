"""A healthy run does not pay for blocking, for an outage, or for a kill that it did not cause."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest
import trio

from tests.harness import until, until_totals
from tests.queues import result_of, serving
from trio_ambient import (
    AmbientAgent,
    Budget,
    LlmAgent,
    Retry,
    RunHandle,
    Throttle,
    Usage,
    current_run,
    open_store,
)
from trio_ambient.queue.records import Search
from trio_ambient.testing import MockWallClock, ScriptedModel

from .proxy import Proxy


@asynccontextmanager
async def worker(location, handler, lease=1, clock=None, **options):
    async with open_store(location, clock=clock) as store:
        queue = store.queue("q", lease=lease)
        async with serving(AmbientAgent.from_handler(handler, queue=queue, **options)):
            yield queue


async def test_a_handler_that_blocks_past_its_lease_keeps_it(location):
    taken = []

    async def take(trigger):
        taken.append(trigger)

    async def other_replica():
        async with worker(location, take):
            await trio.sleep(2.5)

    async def blocks(trigger):
        with ThreadPoolExecutor() as pool:
            pool.submit(trio.run, other_replica).result()
        await trio.sleep(0.2)
        return current_run().attempt

    async with worker(location, blocks) as queue:
        assert await result_of(await queue.submit(1)) == 1
    assert taken == []


async def test_handlers_that_block_in_turns_run_once_each(location):
    starts = []

    async def pages(trigger):
        starts.append(trigger.payload)
        for _ in range(6):
            threading.Event().wait(0.1)
            await trio.lowlevel.checkpoint()

    async with worker(location, pages) as queue:
        for handle in await queue.submit_many(range(4)):
            await result_of(handle)
    assert sorted(starts) == [0, 1, 2, 3]


async def test_an_outage_longer_than_the_lease_costs_no_attempt(cluster):
    attempts, cancelled = [], []

    async def work(trigger):
        attempts.append(current_run().attempt)
        if len(attempts) == 1:
            try:
                await trio.sleep_forever()
            finally:
                cancelled.append(True)

    url, options = cluster.new_database(), {"lease": 2, "retry": Retry(1)}
    async with worker(url, work, **options) as queue, worker(url, work, **options):
        handle = await queue.submit(1)
        await until(lambda: attempts)
        await trio.to_thread.run_sync(cluster.stop)
        try:
            await until(lambda: cancelled)
            await trio.sleep(0.5)  # until the lease has run out too
        finally:
            with trio.move_on_after(60, shield=True):  # other tests need the cluster
                await trio.to_thread.run_sync(cluster.start)
        await result_of(handle)
        assert (attempts, (await handle.record()).failures) == ([1, 1], ())


async def test_a_worker_that_starts_just_after_an_outage_spares_the_others_runs(cluster, nursery):
    started, finish = [], trio.Event()

    async def work(trigger):
        started.append(trigger.payload)
        await finish.wait()

    async def note(trigger):
        started.append(trigger.payload)

    proxy, url = Proxy(cluster), cluster.new_database()
    async with worker(await proxy.start(nursery, url), work, lease=2, retry=Retry(1)) as queue:
        handle = await queue.submit("old")
        await until(lambda: started)
        proxy.is_refusing = True  # so that this worker is the last to get back
        await trio.to_thread.run_sync(cluster.stop)
        try:
            finish.set()
            await trio.sleep(2.2)  # until the lease has run out
        finally:
            with trio.move_on_after(60, shield=True):  # other tests need the cluster
                await trio.to_thread.run_sync(cluster.start)
        async with worker(url, note, lease=10, retry=Retry(1)) as fresh:
            await result_of(await fresh.submit("new"))
            proxy.is_refusing = False
            await result_of(handle)
    assert started == ["old", "new"]


KILLED_WORKER = """
import logging, os, sys, trio, trio_ambient as ta
logging.disable()
started = []

async def work(trigger):
    started.append(trigger)
    if len(started) == 12:
        os.kill(os.getpid(), 9)
    await trio.sleep_forever()

async def main():
    async with ta.open_store(sys.argv[1]) as store:
        queue = store.queue("q", lease=0.5)
        await ta.AmbientAgent.from_handler(work, queue=queue, max_concurrent_triggers=12).run()

trio.run(main)
"""


@pytest.mark.parametrize(("kills", "together"), [(2, 12), (3, 3)])
async def test_runs_whose_workers_were_killed_still_go_together(tmp_path, kills, together):
    started, location = [], tmp_path / "a.db"

    async def work(trigger):
        started.append(trigger)
        await until(lambda: len(started) >= together)

    async with open_store(location) as store:
        await store.queue("q").submit_many(range(12))
    for _ in range(kills):
        done = await trio.run_process([sys.executable, "-c", KILLED_WORKER, location], check=False)
        assert done.returncode == -signal.SIGKILL
    async with worker(location, work, max_concurrent_triggers=12) as queue:
        await until_totals(queue, completed=12)
        assert {len(run.failures) for run in (await queue.search(Search())).runs} == {kills}


async def test_a_clock_that_was_a_year_ahead_leaves_no_wait_behind(location):
    ahead = [timedelta(days=365)]

    async def fail_once(trigger):
        if trigger.payload == "retried" and current_run().attempt == 1:
            raise ValueError

    options = {
        "clock": lambda: datetime.now(UTC) + ahead[0],
        "throttle": Throttle(2, 0.5),
        "retry": Retry(2, initial_delay=0.5),
    }
    async with worker(location, fail_once, **options) as queue:
        retried, done = await queue.submit_many(["retried", "done"])
        await result_of(done)
    ahead[0] = timedelta()
    async with worker(location, fail_once, **options) as queue:
        for handle in [RunHandle(queue, retried.id), *await queue.submit_many(["a", "b", "c"])]:
            await result_of(handle)


@pytest.mark.parametrize("name", [None, "shared"])
async def test_a_budget_spent_a_year_ahead_counts_from_the_right_time(location, name, mock_clock):
    mock_clock.rate = 1
    clock, year = MockWallClock(), 365 * 86_400
    for jumps in ([year], [-year, 3601]):
        clock.jump(jumps[0])
        agent = LlmAgent("a", ScriptedModel("hello", usage=Usage(100, 20)))
        async with open_store(location, clock=clock) as store:
            handle = await store.queue("a").submit("hi")
            for each in (clock, mock_clock):
                each.jump(sum(jumps[1:]))
            budget = Budget(3600, tokens=100, name=name)
            async with serving(AmbientAgent.from_agent(agent, store=store, budget=budget)):
                assert await result_of(handle) == "hello"


@pytest.mark.parametrize("at_start", [False, True])
async def test_a_leap_of_the_clock_prunes_nothing_unless_it_lasts(location, at_start, mock_clock):
    async def echo(trigger):
        return trigger.payload

    async def after(minutes):
        for _ in range(minutes):
            mock_clock.jump(61)
            for _ in range(10):  # a round of pruning takes several transactions
                statistics = await queue.statistics()
        return statistics.completed

    clock, year = MockWallClock(), 365 * 86_400
    async with worker(location, echo, 1e9, clock) as queue:
        await (await queue.submit("first", id="a")).result()
        if not at_start:
            clock.jump(year)
            assert await after(3) == 1
    clock.jump(year if at_start else -year)
    if at_start:
        async with worker(location, echo, 1e9, clock) as queue:
            assert await after(3) == 1
        clock.jump(-year)
    async with worker(location, echo, 1e9, clock) as queue:
        assert await (await queue.submit("again", id="a")).result() == "first"
        await after(1)
        clock.jump(year)
        assert await after(65) == 0
