"""What a store promises when real processes die, freeze or run out of disk."""

import itertools
import resource
import signal
from collections import Counter
from datetime import datetime

import pytest
import trio

from tests.harness import until, until_totals
from tests.http_client import post
from tests.postgres import PASSWORD
from trio_ambient import open_store

from .replicas import Senders, journal, kill_under_load, replica


async def test_sigkill_under_load_loses_nothing(tmp_path):
    report = await kill_under_load(str(tmp_path / "a.db"), tmp_path / "log", kills=5, seed=1)
    assert report.accepted > 20
    assert not report.lost
    assert not report.repeats_not_in_flight


async def test_a_trigger_that_kills_its_process_ends_as_a_dead_letter(location, tmp_path):
    log = tmp_path / "log"
    async with replica(location, log, attempts=2) as worker:
        await post(worker.port, b'{"id": "poison", "deadly": true}')
        assert await worker.wait() == -signal.SIGKILL
    async with replica(location, log, attempts=2) as worker:
        assert await worker.wait() == -signal.SIGKILL
    async with replica(location, log, attempts=2), open_store(location) as store:
        await until_totals(store.queue("q"), dead=1)
        [run] = await store.runs(status="dead")
    assert [attempt for *_, attempt in journal(log, "start")] == [1, 2]
    assert all("worker died" in failure.error for failure in run.failures)


async def test_two_live_processes_never_hold_one_trigger(location, tmp_path):
    log, senders = tmp_path / "log", Senders()
    settings = {"lease": 10, "takes": 0.02}
    async with replica(location, log, **settings) as one, replica(location, log, **settings) as two:
        async with trio.open_nursery() as nursery:
            for worker in (one, two) * 3:
                nursery.start_soon(senders.send_to, worker.port, 30)
        async with open_store(location) as store:
            await until_totals(store.queue("q"), completed=180)
    starts = journal(log, "start")
    assert sorted(trigger_id for trigger_id, *_ in starts) == sorted(senders.accepted)
    assert {pid for _, pid, _ in starts} == {one.pid, two.pid}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
async def test_a_full_disk_gives_503_and_work_resumes(tmp_path):
    path, log, senders = tmp_path / "a.db", tmp_path / "log", Senders()
    async with replica(str(path), log, lease=10) as worker:
        await senders.send_to(worker.port, 5)
        full = (tmp_path / "a.db-wal").stat().st_size
        resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (full, resource.RLIM_INFINITY))
        await senders.send_to(worker.port, 1)
        assert senders.statuses == {200: 5, 503: 1}
        assert b"a.db' is unavailable: disk" in worker.errors
        resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        await senders.send_to(worker.port, 5)
        assert senders.statuses == {200: 10, 503: 1}
        await until(lambda: {line[0] for line in journal(log, "end")} >= set(senders.accepted))


async def test_three_replicas_through_a_kill_a_freeze_and_a_database_restart(cluster, tmp_path):
    url, log, senders = cluster.new_database(), tmp_path / "log", Senders()
    settings = {"lease": 1.5, "takes": 0.05, "keyed": True, "cron": True}

    async def more_accepted(count=40):
        target = len(senders.accepted) + count
        await until(lambda: len(senders.accepted) >= target)

    async def freeze_inside_a_run(worker):
        def mine(what):
            return {line for line in journal(log, what) if line[1] == worker.pid}

        with trio.fail_after(30):
            while True:
                worker.send_signal(signal.SIGSTOP)
                await trio.sleep(0.02)
                if held := mine("start") - mine("end"):
                    return {trigger_id for trigger_id, *_ in held}
                worker.send_signal(signal.SIGCONT)
                await trio.sleep(0.03)

    async with (
        replica(url, log, **settings) as killed,
        replica(url, log, **settings) as frozen,
        replica(url, log, **settings) as survivor,
    ):
        async with trio.open_nursery() as load:
            for worker in (killed, frozen, survivor):
                load.start_soon(senders.send_to, worker.port, 2000, 0.03)
            await more_accepted()
            await freeze_inside_a_run(killed)
            killed.kill()
            await more_accepted()
            held = await freeze_inside_a_run(frozen)
            await until(lambda: held <= {line[0] for line in journal(log, "end")})
            frozen.send_signal(signal.SIGCONT)
            await more_accepted()
            await trio.to_thread.run_sync(cluster.stop)
            try:
                await until(lambda: senders.statuses[503])
            finally:
                with trio.move_on_after(60, shield=True):  # other tests need the cluster
                    await trio.to_thread.run_sync(cluster.start)
            await more_accepted()
            load.cancel_scope.cancel()
        assert frozen.poll() is survivor.poll() is None
        async with open_store(url) as store:
            await until_totals(store.queue("q"), 60, pending=0, running=0, dead=0)
            # The schedule is still ticking. Read in this order, every turn has its run.
            sessions = await store.sessions.list("app", "user")
            runs = await store.runs(limit=100_000)

    assert set(senders.accepted) <= {run.trigger.id for run in runs if run.status == "completed"}
    assert PASSWORD.encode() not in frozen.errors + survivor.errors
    assert b"is unavailable" in survivor.errors

    scheduled = [run.trigger.payload.get("scheduled_for") for run in runs]
    ticks = sorted(datetime.fromisoformat(tick).timestamp() for tick in scheduled if tick)
    assert {later - earlier for earlier, later in itertools.pairwise(ticks)} == {1}

    order = {run.trigger.id: run.number for run in runs}
    for session in sessions:
        turns = [
            event.content_text().split("|")[1:] for event in session.events if event.author == "w"
        ]
        spells = [tuple(turn) for turn, _ in itertools.groupby(turns)]
        assert set(Counter(spells).values()) <= {1}, "two turns were interleaved"
        assert (numbers := [order[turn[0]] for turn in spells]) == sorted(numbers)
