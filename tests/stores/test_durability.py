"""What survives a restart, and what holds between two workers on one store."""

import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from datetime import UTC, datetime, timedelta

import pytest
import trio
import trio.testing

from tests.harness import Manual, Script, first_letter, running, until, until_totals
from tests.queues import eventually, result_of, serving
from trio_ambient import (
    AmbientAgent,
    AmbientError,
    CronTrigger,
    Event,
    FunctionAgent,
    MissedTickPolicy,
    Retry,
    Runner,
    RunnerTriggerConfig,
    Throttle,
    TriggerSessionPolicy,
    WhenBusy,
    open_store,
)
from trio_ambient.stores.queue import leases
from trio_ambient.testing import MockWallClock


@pytest.fixture
def worker(location):
    """Each use is a process of its own, as far as the database can tell."""

    @asynccontextmanager
    async def worker(handler=None, *, lease=10, **options):
        async with open_store(location) as store:
            queue = store.queue("q", lease=lease)
            async with running(handler, queue=queue, **options) as ambient:
                ambient.store, ambient.queue = store, queue
                yield ambient

    return worker


async def test_commit_comes_after_the_insert(worker):
    async with worker(intake_only=True) as intake:

        async def commit():
            assert (await intake.queue.statistics()).pending == 1
            raise OSError("disk")

        with pytest.raises(OSError, match="disk"):
            await intake.send("kept", commit=commit)
        assert (await intake.queue.statistics()).oldest_age >= 0


@pytest.mark.parametrize("drain", [False, True])
async def test_a_shutdown_costs_no_attempt_and_keeps_order_and_ids(worker, drain):
    script = Script(hold=["a1"])
    async with worker(script, key=first_letter) as first:
        await first.send("a1", id="1")
        await first.send("a2", "a3")
        await until(lambda: script.started)
        if drain:
            await first.drain(0.01)
    assert (first.statistics().accepted, first.statistics().cancelled) == (1, 1)
    script.hold.clear()
    async with worker(script, key=first_letter) as second:
        await second.send("a1 again", id="1")
        await until_totals(second.queue, completed=3, pending=0)
    assert (script.started, script.attempts) == (["a1", "a1", "a2", "a3"], [1, 1, 1, 1])


async def test_a_drain_finishes_only_what_is_running(worker):
    script = Script(hold=[0])
    async with worker(script, max_concurrent_triggers=1) as ambient:
        await ambient.send(0, 1, 2)
        await until(lambda: script.started)
        ambient.request_drain(10)
        script.release(0)
        await ambient.drain(10)
        await until_totals(ambient.queue, completed=1, pending=2)


@pytest.mark.parametrize(
    "options",
    [{"retry": Retry(2, initial_delay=0.6)}, {"retry": Retry(2, 0), "throttle": Throttle(1, 0.6)}],
)
async def test_a_retry_delay_and_a_throttle_survive_a_restart(worker, options):
    script, began = Script(fail="a"), trio.current_time()
    async with worker(script, **options) as first:
        await first.send("a")
        await until(lambda: first.statistics().retries)
    async with worker(script, **options) as second:
        await until_totals(second.queue, dead=1)
    assert script.attempts == [1, 2]
    assert script.times[1] >= began + 0.6


async def test_a_burst_spans_a_restart(worker):
    script = Script()
    async with worker(script, debounce=600) as first:
        await first.send("early")
    async with worker(script, debounce=600, max_debounce=0.01) as second:
        await second.send("late")
        await until_totals(second.queue, completed=1, skipped=1)
    assert script.started == ["late"]


@pytest.mark.parametrize(
    ("when_busy", "ran"),
    [
        (WhenBusy.SKIP, ["a1"]),
        (WhenBusy.KEEP_LATEST, ["a1", "a3"]),
        (WhenBusy.REPLACE, ["a1", "a3"]),
    ],
)
async def test_when_busy_holds_across_workers(worker, when_busy, ran):
    script, options = Script(hold=["a1"]), {"key": first_letter, "when_busy": when_busy}
    async with worker(script, **options) as busy, worker(intake_only=True, **options) as other:
        await other.send("a1")
        await until(lambda: script.started)
        busy.pause()
        await other.send("a2", "a3")
        if when_busy is not WhenBusy.REPLACE:
            script.release("a1")
        busy.resume()
        await until_totals(other.queue, pending=0, running=0)
    assert script.ended == ran
    assert busy.statistics().replaced == (when_busy is WhenBusy.REPLACE)


async def test_duplicates_debounce_and_throttle_hold_across_workers(worker):
    script, began = Script(), trio.current_time()
    options = {"key": first_letter, "debounce": 0.4, "throttle": Throttle(1, 0.2)}
    async with worker(script, **options) as one, worker(script, **options) as two:
        for ambient, payload in [(one, "a1"), (two, "a2"), (two, "b1"), (one, "b1"), (one, "c1")]:
            await ambient.send(payload, id=payload)
        await until_totals(one.queue, completed=3, skipped=1, pending=0)
    assert sorted(script.started) == ["a2", "b1", "c1"]
    assert script.times[2] >= began + 0.8


async def test_a_worker_that_loses_its_lease_is_cancelled_and_cannot_write(
    worker, location, monkeypatch
):
    monkeypatch.setattr(leases, "STUCK_AFTER_LEASES", 1)
    refusals, began, taken_over = [], trio.Event(), Script()

    async def stalls(ctx):
        began.set()
        try:
            await trio.sleep_forever()
        finally:
            with trio.move_on_after(20, shield=True):
                await until(lambda: taken_over.ended)
                with pytest.raises(AmbientError) as refused:
                    await ctx.emit("late")
                refusals.append(refused.value.code)

    async def take_over():
        async with worker(taken_over) as other:
            await until_totals(other.queue, completed=1)

    async with open_store(location) as store:
        runner = Runner(FunctionAgent("a", stalls), app_name="app", sessions=store.sessions)
        config = RunnerTriggerConfig("u", session_policy=TriggerSessionPolicy.shared("s"))
        queue = store.queue("q", lease=0.3)
        async with running(invoker=runner, config=config, queue=queue) as stalled:
            await stalled.send("a")
            await began.wait()
            with ThreadPoolExecutor() as pool:  # blocks this worker's whole loop, as a freeze does
                pool.submit(trio.run, take_over).result()
            await until(lambda: stalled.statistics().cancelled)
        assert len((await store.sessions.get("app", "u", "s")).events) == 1
    assert (refusals, taken_over.attempts) == (["store.lease_lost"], [2])


async def test_a_lease_is_renewed_for_a_long_run(worker):
    script = Script(takes=2)
    async with worker(script, lease=0.8) as one, worker(script, lease=0.8):
        await one.send("long")
        await until_totals(one.queue, completed=1)
    assert script.attempts == [1]


async def test_a_tick_is_queued_once_even_if_it_failed_or_the_watermark_lagged(location):
    now, script = datetime(2027, 1, 1, 0, 3, 30, tzinfo=UTC), Script()

    class Lagging:
        writes = 0

        async def read(self):
            return now - timedelta(minutes=3)

        async def write(self, cursor):
            Lagging.writes += 1

    async def fails(trigger, agent):
        script.started.append(trigger.id)
        raise ValueError

    for restart in (1, 2):
        policy = {"missed_tick_policy": MissedTickPolicy.ALL, "watermark": Lagging()}
        cron = CronTrigger("* * * * *", clock=lambda: now, **policy)
        async with open_store(location) as store, trio.open_nursery() as nursery:
            ambient = AmbientAgent(None, cron, handler=fails, queue=store.queue("q"))
            await nursery.start(ambient.run)
            await until(lambda restart=restart: Lagging.writes >= 3 * restart)
            await until_totals(store.queue("q"), dead=3, pending=0, running=0)
            await ambient.drain(5)
    assert (len(script.started), ambient.statistics().duplicates) == (3, 3)


async def test_a_watermark_persists_and_never_moves_back(location):
    cursor = datetime(2027, 1, 1, microsecond=1, tzinfo=UTC)
    async with open_store(location) as store:
        assert await store.watermark("w").read() is None
        await store.watermark("w").write(cursor)
        await store.watermark("w").write(cursor - timedelta(days=1))
    async with open_store(location) as store:
        assert (await store.watermark("w").read(), await store.watermark("x").read()) == (
            cursor,
            None,
        )


async def test_retention_spares_dead_letters_and_keyed_sessions(location):
    async def fn(ctx):
        ctx.state["x"] = 1
        assert ctx.trigger.payload != "bad"

    policy = TriggerSessionPolicy.keyed(lambda t: "kept" if t.payload == "keyed" else None)
    async with open_store(location, retention=0.1) as store:
        runner = Runner(FunctionAgent("a", fn), app_name="app", sessions=store.sessions)
        config, queue = RunnerTriggerConfig("u", session_policy=policy), store.queue("q")
        async with running(invoker=runner, config=config, queue=queue) as ambient:
            await ambient.send("bad", "good", "keyed")
            await until(lambda: ambient.statistics().completed == 2)
            await until_totals(queue, completed=0, running=0, dead=1)
            with trio.fail_after(10):
                while len(left := await store.sessions.list("app", "u")) > 2:  # noqa: ASYNC110
                    await trio.sleep(0.01)
        [dead] = await store.runs()
    assert {session.id for session in left} == {"kept", dead.session_id}


async def test_a_queue_that_nobody_runs_is_pruned_after_its_own_retention(location):
    async def echo(ctx):
        return ctx.trigger.payload

    def worker(store, name):
        return serving(AmbientAgent.from_agent(FunctionAgent(name, echo), store=store))

    clock = MockWallClock()
    for name, retention in (("brief", 30), ("long", 3000)):
        async with open_store(location, retention=retention, clock=clock) as store:
            async with worker(store, name) as ambient:
                await result_of(await ambient.submit(name))
    clock.jump(300)
    async with open_store(location, retention=0.1, clock=clock) as store, worker(store, "other"):
        await until_totals(store.queue("brief"), completed=0)

        async def has_no_session():
            return not await store.sessions.list("brief", "system")

        await eventually(has_no_session)
        assert [run.queue for run in await store.runs()] == ["long"]


async def test_a_dead_letter_goes_to_the_back_of_its_line_or_is_discarded(worker):
    script = Script(fail=["a1", "b1", "c1"], hold=["a2"])
    async with worker(script, key=first_letter) as ambient:
        store = ambient.store
        for payload in ("a1", "b1", "c1", "a2"):
            await ambient.send(payload, id=payload)
        await until_totals(ambient.queue, dead=3, running=1)
        numbers = {run.trigger.id: run.number for run in await store.runs()}
        script.fail.clear()
        await ambient.send("c1", id="c1")
        again = await store.retry(numbers["a1"])
        await store.discard(numbers["b1"])
        for name, code in [
            ("a2", "not_dead"),
            ("a1", "not_dead"),
            ("c1", "already_redelivered"),
        ]:
            with pytest.raises(AmbientError) as raised:
                await store.retry(numbers[name])
            assert raised.value.code == f"store.{code}"
        await until_totals(ambient.queue, pending=1, running=1, cancelled=1, dead=1)
        script.release("a2")
        await until_totals(ambient.queue, completed=3)
        run = await store.get_run(again)
    assert (run.status, run.attempts, again) == ("completed", 1, numbers["a1"])
    assert [failure.error for failure in run.failures] == ["ValueError: cannot do a1"]


async def test_what_json_cannot_hold_is_refused_by_name(worker):
    async with worker(Script()) as ambient:
        with pytest.raises(AmbientError, match=r"payload of trigger 'x'.*object"):
            await ambient.send(object(), id="x")
        session = await ambient.store.sessions.create("app", "u", "s")
        with pytest.raises(AmbientError, match="output"):
            await ambient.store.sessions.append(session, Event(output=object()))
        assert session.events == []


async def test_a_worker_needs_no_source(location):
    script = Script()
    async with open_store(location) as store, trio.open_nursery() as nursery:
        intake = AmbientAgent(None, source := Manual(), queue=store.queue("q"), intake_only=True)
        for ambient in (intake, AmbientAgent(None, handler=script, queue=store.queue("q"))):
            await nursery.start(ambient.run)
        await source.send("a")
        await until(lambda: script.ended)
        nursery.cancel_scope.cancel()
    assert intake.statistics().accepted == 0


async def test_sys_exit_in_a_handler_fails_only_that_attempt(worker):
    async def exits(trigger, agent):
        if trigger.payload == "a":
            sys.exit(2)

    async with worker(exits) as ambient:
        await ambient.send("a")
        await until_totals(ambient.queue, dead=1)
        await ambient.send("b")
        await until_totals(ambient.queue, dead=1, completed=1)
        [dead] = await ambient.store.runs(status="dead")
        assert [failure.error for failure in dead.failures] == ["SystemExit: 2"]


async def test_a_handler_that_is_stuck_each_time_becomes_a_dead_letter(worker, monkeypatch):
    monkeypatch.setattr(leases, "STUCK_AFTER_LEASES", 1)

    async def blocks(trigger, agent):
        threading.Event().wait(0.5)
        await trio.sleep_forever()

    async with worker(blocks, lease=0.2, retry=Retry(2)) as ambient:
        await ambient.send("a")
        await until_totals(ambient.queue, dead=1)


async def test_dead_letters_of_a_mended_key_function_run_in_line(worker):
    script = Script(hold=["a1"])
    async with worker(script, key=lambda trigger: trigger.typo) as broken:
        await broken.send("a1", "a2", "a3")
        await until_totals(broken.queue, dead=3)
    async with worker(script, key=first_letter) as mended:
        for number in await mended.store.dead_letters():
            await mended.store.retry(number)
        await until_totals(mended.queue, running=1, pending=2, skipped=0)
        script.release("a1")
        await until_totals(mended.queue, completed=3)
    assert script.started == ["a1", "a2", "a3"]


async def test_an_old_dead_letter_keeps_its_session_when_retried(location):
    async def fn(ctx):
        yield "tried"
        assert len(ctx.session.events) == 3

    async with open_store(location, retention=0.1) as store:
        runner = Runner(FunctionAgent("a", fn), app_name="app", sessions=store.sessions)
        async with running(invoker=runner, queue=(queue := store.queue("q"))) as ambient:
            await ambient.send("a")
            await until_totals(queue, dead=1)
            ambient.pause()
            await store.retry(*await store.dead_letters())
            await trio.sleep(0.3)  # the database's clock passes the retention
            ambient.resume()
            await until(lambda: ambient.statistics().completed)


async def test_two_queues_on_two_workers_take_turns_on_a_session(location):
    async def increment(ctx):
        before = ctx.state.get("n", 0)
        yield "read"
        ctx.state["n"] = before + 1

    config = RunnerTriggerConfig("u", session_policy=TriggerSessionPolicy.shared("s"))

    async def work(name):
        async with open_store(location) as store:
            runner = Runner(FunctionAgent("a", increment), app_name="app", sessions=store.sessions)
            async with running(invoker=runner, config=config, queue=store.queue(name)) as ambient:
                await ambient.send(*range(10))
                await until_totals(store.queue(name), completed=10)

    async with trio.open_nursery() as nursery:
        for name in ("hook", "cron"):
            nursery.start_soon(work, name)
    async with open_store(location) as store:
        assert (await store.sessions.get("app", "u", "s")).state == {"n": 20}


async def test_a_long_session_is_read_whole(location):
    async with open_store(location) as store:
        session = await store.sessions.create("app", "u", "s")
        async with trio.open_nursery() as nursery:
            for _ in range(2100):
                nursery.start_soon(store.sessions.append, session, Event())
        loaded = await store.sessions.get("app", "u", "s")
    assert sorted(event.id for event in loaded.events) == sorted(e.id for e in session.events)


async def test_a_task_that_outlives_its_completed_run_may_write(worker, nursery):
    go, done = trio.Event(), trio.Event()

    async def later():
        await go.wait()
        await ambient.store.sessions.create("app", "u", "s")
        done.set()

    async def handler(trigger, agent):
        nursery.start_soon(later)

    async with worker(handler) as ambient:
        await ambient.send("a")
        await until_totals(ambient.queue, completed=1)
        go.set()
        await done.wait()
        assert await ambient.store.sessions.get("app", "u", "s")


async def test_a_locked_store_holds_no_slot_of_a_shared_limiter(tmp_path):
    limiter = trio.CapacityLimiter(4)
    async with open_store(tmp_path / "a.db") as store:
        with closing(sqlite3.connect(tmp_path / "a.db", isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            async with running(Script(), queue=store.queue("q"), max_concurrent_triggers=limiter):
                await trio.testing.wait_all_tasks_blocked(0.05)
                assert limiter.borrowed_tokens == 0
