"""Runs across processes: submitting, awaiting, cancelling, limits, and who pays for a death."""

import fcntl
import signal
import sqlite3
import sys
from collections import Counter
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import pytest
import trio

from tests.harness import first_letter, until, until_totals
from tests.runs.world import code_of, open_world, reason_of
from trio_ambient import AmbientAgent, AmbientError, Batch, Retry, Tenants, Throttle, open_store
from trio_ambient.stores.drivers.sqlite import has_wal_reset_bug
from trio_ambient.testing import MockWallClock


@asynccontextmanager
async def replica(location, handler, **options):
    """A store of its own makes it another process, as far as the database can tell."""
    async with open_store(location) as store, trio.open_nursery() as nursery:
        ambient = AmbientAgent.from_handler(handler, store=store, name="q", **options)
        await nursery.start(ambient.run)
        yield ambient
        nursery.cancel_scope.cancel()


async def test_a_bare_queue_s_runs_meet_the_workers_flow_control(location):
    async def join(batch):
        return [trigger.payload for trigger in batch]

    options = {"accept": lambda t: t.payload != "no", "key": first_letter, "batch": Batch(2)}
    async with open_store(location) as store:
        queue = store.queue("q")
        first, unwanted, _, second = [await queue.submit(p) for p in ("a1", "no", "b1", "a2")]
        assert (await queue.submit("a3", id="1")).id == (await queue.submit("a3", id="1")).id
        assert await reason_of(first) == "slot"
        async with replica(location, join, **options):
            with trio.fail_after(20):
                assert await second.result() == await first.result() == ["a1", "a2"]
                assert await code_of(unwanted.result()) == "run.skipped"
        assert (await store.get_run(second.id)).id == first.id
        assert (await queue.statistics()).pending == 2


@pytest.mark.parametrize("intake_only", [False, True])
async def test_what_was_submitted_while_stopped_keeps_its_place(location, intake_only, mock_clock):
    clock, options = MockWallClock(), {"key": first_letter, "debounce": 60}
    async with open_store(location, clock=clock) as store, trio.open_nursery() as nursery:
        queue = store.queue("q")
        async with trio.open_nursery() as senders:
            for _ in range(300):  # several passes of the classifier
                senders.start_soon(queue.submit, "b")
        due_later, due_first = await queue.submit("c2", delay=1), await queue.submit("c1")
        old = await queue.submit("a-old")
        mock_clock.jump(2)
        ambient = AmbientAgent.from_handler(
            print, store=store, name="q", intake_only=intake_only, **options
        )
        await nursery.start(ambient.run)
        new = await ambient.submit("a-new")
        statuses = [(await each.record()).status for each in (old, new, due_first, due_later)]
        nursery.cancel_scope.cancel()
    assert statuses == ["skipped", "pending"] * 2


async def test_a_run_cancelled_from_another_process_ends_within_2_seconds(location, mock_clock):
    async with open_world(location) as world, open_store(location, clock=world.clock) as other:
        handle = await world.submit("a")
        assert await other.handle(handle.id).cancel()
        await world.wait(1.9)
        assert world.cleaned_up == ["a"]
        assert await code_of(other.handle(handle.id).result()) == "run.cancelled"
    assert world.started == ["a"]


async def test_a_result_from_another_process_needs_no_time_to_pass(location, mock_clock):
    async with open_world(location) as world, open_store(location, clock=world.clock) as other:
        handle = await other.queue("q").submit("a")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(handle.result)
            while not world.running:
                await world.settle()
            await world.finish("a", 1)
        assert (await handle.result(), trio.current_time()) == (1, 0)


async def test_no_tenant_passes_its_limits_on_two_replicas(location):
    running, peaks, workers = Counter(), Counter(), set()

    async def work(trigger):
        running[tenant := trigger.payload[0]] += 1
        peaks[tenant] = max(peaks[tenant], running[tenant])
        await until(lambda: max(peaks.values()) >= 2)  # however slow the machine is
        await trio.sleep(0.03)
        running[tenant] -= 1

    tenants = Tenants(first_letter, max_running=2, throttle=Throttle(4, 0.2))
    options = {"tenants": tenants, "max_concurrent_triggers": 3}
    async with replica(location, work, **options) as one, replica(location, work, **options) as two:
        handles = [await (one, two)[n % 2].submit(t) for n in range(10) for t in "abc"]
        for handle in handles:
            await handle.result()
        records = [await handle.record() for handle in handles]
    for tenant in "abc":
        starts = sorted(each.started_at.timestamp() for each in records if each.tenant == tenant)
        assert min(fifth - first for first, fifth in zip(starts, starts[4:], strict=False)) > 0.1999
        workers |= {each.worker for each in records}
    assert (max(peaks.values()), len(workers)) == (2, 2)


WORKER = """
import logging, os, sys, trio, trio_ambient as ta
logging.disable()

async def work(trigger):
    await trio.sleep(0.1 if trigger.payload == "poison" else 0.3)
    if trigger.payload == "poison":
        os.kill(os.getpid(), 9)

async def main():
    async with ta.open_store(sys.argv[1]) as store, trio.open_nursery() as nursery:
        for name in ("one", "two"):
            queue = store.queue(name, lease=0.4)
            options = {"queue": queue, "retry": ta.Retry(1)}
            nursery.start_soon(ta.AmbientAgent.from_handler(work, **options).run)
        while any(each.pending + each.running for each in (await store.queues()).values()):
            await trio.sleep(0.05)
        nursery.cancel_scope.cancel()

trio.run(main)
"""


async def test_only_the_run_that_kills_its_process_pays_in_any_queue(location):
    async with open_store(location) as store:
        for queue, payload in [("one", "poison"), ("one", 1), ("one", 2), ("two", 3)]:
            await store.queue(queue).submit(payload)
        endings = []
        while 0 not in endings:
            done = await trio.run_process([sys.executable, "-c", WORKER, location], check=False)
            endings.append(done.returncode)
            assert set(endings) <= {0, -signal.SIGKILL} and len(endings) < 6
        statuses = {run.trigger.payload: run.status for run in await store.runs()}
    assert statuses == {"poison": "dead", 1: "completed", 2: "completed", 3: "completed"}
    assert len(endings) > 2


KILLED_WORKER = """
import os, sys, trio, trio_ambient as ta

location, name, count = sys.argv[1:]
started = []

async def work(trigger):
    started.append(trigger)
    if len(started) == int(count):
        os.kill(os.getpid(), 9)
    await trio.sleep_forever()

trio.run(ta.AmbientAgent.from_handler(work, store=location, name=name).run)
"""


@pytest.mark.parametrize(
    ("order", "status"),
    [("busy lone", "completed"), ("lone busy", "completed"), ("lone", "dead")],
)
async def test_a_lone_run_does_not_pay_while_workers_die_without_it(location, order, status):
    async def work(trigger):
        pass

    def an_hour_on():
        return datetime.now(UTC) + timedelta(hours=1)

    sizes = {name: 2 if name == "busy" else 1 for name in order.split()}
    async with open_store(location) as store:
        for name, size in sizes.items():
            for payload in range(size):
                await store.queue(name).submit(payload)
            command = [sys.executable, "-c", KILLED_WORKER, location, name, str(size)]
            assert (await trio.run_process(command, check=False)).returncode == -signal.SIGKILL
    async with open_store(location, clock=an_hour_on) as store, trio.open_nursery() as nursery:
        for name in sizes:
            queue = store.queue(name, lease=1)
            await nursery.start(AmbientAgent.from_handler(work, queue=queue, retry=Retry(1)).run)
            await until_totals(queue, pending=0, running=0)
        assert getattr(await store.queue("lone").statistics(), status) == 1
        nursery.cancel_scope.cancel()


async def test_a_trigger_that_cannot_be_read_fails_alone(tmp_path):
    async def work(trigger):
        pass

    async with open_store(path := tmp_path / "a.db") as store:
        broken, _ = [await store.queue("q").submit(payload) for payload in (1, 2)]
        damage = "UPDATE ambient_run_triggers SET body = '{' WHERE run = 1"
        await store._database.run(lambda tx: tx.run(damage))
        async with replica(path, work):
            await until_totals(store.queue("q"), dead=1, completed=1)
        with pytest.raises(AmbientError, match="cannot be read"):
            await broken.result()


async def test_a_cursor_keeps_any_json_value_and_one_holder(location):
    held = []

    async def hold(store):
        cursor = store.cursor("feed", lease=1.5)
        async with cursor.hold():
            held.append(await cursor.read())
            await trio.sleep(1.6 if len(held) == 1 else 0)  # so that it has to be renewed
            await cursor.write({"after": len(held), "odd": "\0\ud83d"})

    async with open_store(location) as one, open_store(location) as two:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold, one)
            nursery.start_soon(hold, two)
        assert held == [None, {"after": 1, "odd": "\0\ud83d"}]
        await two.cursor("feed").delete()
        assert await one.cursor("feed").read() is None


@pytest.mark.parametrize(
    ("version", "affected"),
    [
        ((3, 40, 1), True),
        ((3, 44, 6), False),
        ((3, 45, 0), True),
        ((3, 51, 2), True),
        ((3, 51, 3), False),
    ],
)
def test_which_versions_of_sqlite_have_the_wal_reset_bug(version, affected):
    assert has_wal_reset_bug(version) is affected


async def test_with_that_bug_no_commit_overlaps_another_s_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 51, 2))
    async with open_store(tmp_path / "a.db") as store, trio.open_nursery() as nursery:
        with (tmp_path / "a.db-wal").open() as log:
            fcntl.flock(log, fcntl.LOCK_EX)  # as another process does until its commit has returned
            nursery.start_soon(store.queue("q").submit, 1)
            with trio.move_on_after(0.2):
                await until(lambda: not nursery.child_tasks)
            assert nursery.child_tasks


async def test_a_sqlite_that_is_too_old_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    assert await code_of(open_store(tmp_path / "a.db").__aenter__()) == "store.unsupported"
