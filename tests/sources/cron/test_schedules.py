"""Schedules that are added while a program runs, on each of the three queues."""

import itertools
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import pytest
import trio

from tests.harness import until
from tests.queues import eventually, serving, store_at
from trio_ambient import AmbientAgent, AmbientError, MissedTickPolicy, Tenants, open_store
from trio_ambient.testing import MockWallClock, sweep_cancellation

HOUR, HOURLY = 3600, "0 * * * *"


class Bench:
    """Its wall clock stands still between calls of `advance_to`, however slow the machine is."""

    def __init__(self):
        self.now, self.ticks = datetime(2030, 1, 1, 0, 30, tzinfo=UTC), []

    def ambient(self, store, **options):
        ambient = AmbientAgent.from_handler(self.note, store=store, name="q", **options)
        if store is None:
            ambient.schedules.use_clock(self.clock)
        return ambient

    def clock(self):
        return self.now

    async def note(self, trigger):
        self.ticks.append(trigger)

    def seen(self):
        return sorted((t.source[9:], int(t.payload["scheduled_for"][11:13])) for t in self.ticks)

    async def advance_to(self, hour, ambient=None, minute=0):
        """With `ambient`, also wait until every due tick has been queued and run."""
        self.now = self.now.replace(hour=hour, minute=minute)

        async def is_quiet():
            # An edit makes every replica look at the clock, as it does by itself every 10 s.
            await ambient.schedules.remove("none")
            listed = await ambient.schedules.list()
            if any(each.next_tick and each.next_tick <= self.now for each in listed):
                return False
            if self.store is None:
                return not (ambient.queue_depth or ambient.statistics().running)
            totals = await self.store.queue("q").statistics()
            return not (totals.pending or totals.running)

        if ambient is not None:
            await eventually(is_quiet)


@asynccontextmanager
async def bench_on(location):
    bench = Bench()
    async with store_at(location, clock=bench.clock) as bench.store:
        yield bench


async def test_added_replaced_paused_and_removed_while_running(location_or_none):
    async with bench_on(location_or_none) as bench, serving(bench.ambient(bench.store)) as app:
        schedules, every = app.schedules, MissedTickPolicy.ALL
        await schedules.add("a", HOURLY, payload={"n": 1}, missed_tick_policy=every)
        await bench.advance_to(1, app)
        await schedules.add("a", "0 */2 * * *", payload={"n": 2}, missed_tick_policy=every)
        await bench.advance_to(2, app)
        await schedules.pause("a")
        [paused] = await schedules.list()
        assert paused.paused and paused.next_tick is None and paused.payload == {"n": 2}
        await bench.advance_to(7, app)
        await schedules.resume("a")
        await bench.advance_to(8, app)
        assert await schedules.remove("a") and not await schedules.remove("a")
        await bench.advance_to(13, app)
        await schedules.add("a", "0 */2 * * *", missed_tick_policy=every)
        await bench.advance_to(14, app)
    assert bench.seen() == [("a", 1), ("a", 2), ("a", 8), ("a", 14)]
    assert [t.payload.get("data") for t in bench.ticks] == [{"n": 1}, {"n": 2}, {"n": 2}, None]
    assert {t.source for t in bench.ticks} == {"schedule:a"}


async def test_missed_ticks_follow_the_policy_even_if_it_is_added_at_each_start(location_or_none):
    async with bench_on(location_or_none) as bench:
        app = bench.ambient(bench.store)
        for hour in (0, 3):
            await bench.advance_to(hour, minute=30)
            for policy in MissedTickPolicy:
                await app.schedules.add(policy.value, HOURLY, missed_tick_policy=policy)
        async with serving(app):
            await bench.advance_to(3, app, minute=30)
    assert bench.seen() == [("all", 1), ("all", 2), ("all", 3), ("coalesce_one", 3)]
    assert [t.payload["missed_count"] for t in bench.ticks if "missed_count" in t.payload] == [3]
    assert all(tick.payload["catch_up"] for tick in bench.ticks)


async def test_it_ticks_by_itself_in_its_zone(location_or_none, mock_clock):
    mock_clock.rate, bench, clock = 1, Bench(), MockWallClock()
    bench.clock = clock
    async with store_at(location_or_none, clock=clock) as store:
        app = bench.ambient(store)
        await app.schedules.add("a", "0 10 * * *", timezone="Asia/Tokyo", missed_tick_policy="all")
        async with serving(app):
            mock_clock.jump(HOUR)
            await until(lambda: bench.ticks)
    assert bench.ticks[0].payload["scheduled_for"] == "2030-01-01T10:00:00+09:00"


async def test_each_tick_once_across_replicas_that_come_and_go(location):
    async with bench_on(location) as bench, open_store(location, clock=bench.clock) as other:
        names = [f"s{n}" for n in range(5)]
        async with serving(bench.ambient(bench.store)) as app:
            for name in names:
                await other.queue("q").schedules.add(name, HOURLY, missed_tick_policy="all")
            for hour in range(1, 7):
                async with serving(bench.ambient(other, intake_only=True)):
                    await bench.advance_to(hour)
                    await app.schedules.remove("none")
                    await trio.sleep(0.001 * hour**2)  # so that it is stopped at different points
            await bench.advance_to(7, app)
    assert bench.seen() == [(name, hour) for name in names for hour in range(1, 8)]


async def test_many_are_rows_and_a_slow_pass_over_them_misses_none(location_or_none):
    def count_tasks(task):
        return 1 + sum(count_tasks(t) for n in task.child_nurseries for t in n.child_tasks)

    async def add(names):
        for name in names:
            await app.schedules.add(f"s{name}", HOURLY)

    count = 10_000 if location_or_none is None else 600
    async with bench_on(location_or_none) as bench, serving(bench.ambient(bench.store)) as app:
        async with trio.open_nursery() as nursery:
            for first in range(50):
                nursery.start_soon(add, range(first, count, 50))
        assert count_tasks(trio.lowlevel.current_root_task()) < 40
        await bench.advance_to(1)
        await app.schedules.remove("none")
        await until(lambda: bench.ticks)
        await bench.advance_to(1, minute=5)
        await until(lambda: len(bench.ticks) >= count, 60)
    assert len({tick.source for tick in bench.ticks}) == len(bench.ticks) == count


async def test_pages_and_bad_input(location_or_none):
    async with bench_on(location_or_none) as bench:
        schedules = bench.ambient(bench.store).schedules
        for name in ("b", "é", "B", "a\0"):
            await schedules.add(name, HOURLY)
        assert [each.name for each in await schedules.list()] == ["B", "é", "a\0", "b"]
        assert [each.name for each in await schedules.list(after="é", limit=1)] == ["a\0"]
        for attempt, said in [
            (lambda: schedules.add("", HOURLY), "name"),
            (lambda: schedules.add("x", "61 * * * *"), "61"),
            (lambda: schedules.add("x", HOURLY, timezone="Mars"), "time zone"),
            (lambda: schedules.add("x", HOURLY, payload=object()), "JSON"),
            (lambda: schedules.add("x", HOURLY, payload="é" * 2**19), "bytes"),
            (lambda: schedules.list(limit=-1), "limit"),
            (lambda: schedules.pause("x"), "schedule.not_found"),
            (lambda: schedules.resume("x"), "schedule.not_found"),
        ]:
            with pytest.raises((AmbientError, ValueError), match=said):
                await attempt()
        assert len(await schedules.list()) == 4
        if bench.store is not None:
            with pytest.raises(ValueError, match="open_store"):
                schedules.use_clock(bench.clock)


@pytest.mark.parametrize("stored", [False, True], ids=["memory", "sqlite"])
def test_cancelled_at_every_step(stored, tmp_path):
    trials = itertools.count()

    async def scenario(cancellable):
        async with bench_on(tmp_path / f"{next(trials)}.db" if stored else None) as bench:
            app = bench.ambient(bench.store)
            await app.schedules.add("a", HOURLY, missed_tick_policy="all")
            with cancellable:
                async with serving(app):
                    await bench.advance_to(2, app, minute=1)
                    await app.schedules.add("b", HOURLY)
            async with serving(app):
                await bench.advance_to(3, app, minute=1)
            if stored:
                queued = [run.trigger.id for run in await bench.store.runs()]
                assert len(queued) == len(set(queued)) == 3
                assert set(bench.seen()) == {("a", 1), ("a", 2), ("a", 3)}
            assert ("a", 3) in bench.seen()

    report = sweep_cancellation(
        scenario, seeds=[0], max_points=25 if stored else 200, autojump=not stored
    )
    assert report.points >= 15


async def test_adding_or_editing_a_paused_schedule_keeps_the_pause(location_or_none):
    async with bench_on(location_or_none) as bench, serving(bench.ambient(bench.store)) as app:
        await app.schedules.add("a", HOURLY)
        await app.schedules.pause("a")
        for hour, expression in enumerate([HOURLY, "0 */4 * * *"], 1):
            await app.schedules.add("a", expression)
            await bench.advance_to(hour, app)
            assert [(s.expression, s.paused) for s in await app.schedules.list()] == [
                (expression, True)
            ]
        await app.schedules.resume("a")
        await bench.advance_to(4, app)
    assert bench.seen() == [("a", 4)]


@pytest.mark.parametrize("restart", [False, True])
async def test_a_clock_that_was_a_year_ahead_silences_nothing(location_or_none, restart, caplog):
    async with bench_on(location_or_none) as bench:
        app = bench.ambient(bench.store)
        await app.schedules.add("a", HOURLY)

        async def is_back():
            await app.schedules.remove("none")  # makes the ticker look at the clock
            return (await app.schedules.list())[0].next_tick == bench.now.replace(hour=2, minute=0)

        async with serving(app):
            bench.now = bench.now.replace(year=2031)
            await bench.advance_to(1, app, minute=30)
            if not restart:
                bench.now = bench.now.replace(year=2030)
                await eventually(is_back)
        bench.now = bench.now.replace(year=2030)
        async with serving(app):
            await eventually(is_back)
            await bench.advance_to(2, app)
    assert bench.seen() == [("a", 2)] and "far ahead of the clock" in caplog.text


async def test_a_full_tenant_costs_another_no_tick(location_or_none):
    async def handle(trigger):
        if trigger.source == "schedule:stuck":
            await trio.sleep_forever()
        await bench.note(trigger)

    tenants = Tenants(lambda trigger: trigger.source, max_running=1, max_pending=1)
    async with bench_on(location_or_none) as bench:
        app = AmbientAgent.from_handler(handle, store=bench.store, tenants=tenants)
        if bench.store is None:
            app.schedules.use_clock(bench.clock)
        async with serving(app):
            for name in "stuck", "healthy":
                await app.schedules.add(name, HOURLY)
            for hour in range(1, 7):
                await bench.advance_to(hour)
                await app.schedules.remove("none")  # makes the ticker look at the clock
                await until(lambda: len(bench.ticks) == hour)  # noqa: B023
    assert bench.seen() == [("healthy", hour) for hour in range(1, 7)]


async def test_a_queue_past_its_bytes_stops_no_schedule(location_or_none):
    names = ["a", "b", "c", "d"]
    async with bench_on(location_or_none) as bench:
        app = bench.ambient(bench.store, max_pending_bytes=50_000)
        for name in names:
            await app.schedules.add(name, HOURLY, payload="x" * 30_000, missed_tick_policy="all")
        async with serving(app):
            for minute in range(10):  # a refused tick is offered again when the clock has moved
                await bench.advance_to(1, app, minute)
    assert bench.seen() == [(name, 1) for name in names]
