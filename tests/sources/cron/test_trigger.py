from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import trio

from tests.harness import until
from tests.queues import serving
from trio_ambient import AmbientAgent, CronTrigger, MissedTickPolicy, open_store
from trio_ambient.testing import MockWallClock

from .helpers import MemoryWatermark, at, read_for, run_for, times

SKIP, COALESCE_ONE, ALL = MissedTickPolicy
HOUR = 3600


def cron(expression, now, policy=SKIP, watermark=None, **options):
    clock = MockWallClock(f"2030-01-{now}Z") if isinstance(now, str) else now
    return CronTrigger(
        expression, clock=clock, missed_tick_policy=policy, watermark=watermark, **options
    )


async def test_a_tick_as_a_trigger(autojump_clock):
    source = cron("0 3 * * *", "01T00:00", timezone="Europe/Madrid", payload={"job": "sweep"})
    [trigger] = await run_for(source, 24 * HOUR)
    assert trigger.source == source.name == "cron:0 3 * * * Europe/Madrid"
    assert trigger.principal is None
    assert trigger.id == "cron:0 3 * * * Europe/Madrid@2030-01-01T02:00:00Z"
    assert trigger.payload == {
        "expression": "0 3 * * *",
        "tick": "2030-01-01T02:00:00+00:00",
        "scheduled_for": "2030-01-01T03:00:00+01:00",
        "catch_up": False,
        "data": {"job": "sweep"},
    }


def test_names():
    assert CronTrigger("@daily").name == "cron:@daily"
    assert CronTrigger("@daily", name="digest").name == "digest"
    assert CronTrigger.rerun_failed is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_catch_up": -1}, "max_catch_up"),
        ({"grace": 0}, "grace"),
        ({"grace": float("nan")}, "grace"),
        ({"missed_tick_policy": "sometimes"}, "MissedTickPolicy"),
        ({"watermark": "sweep.tick"}, "FileTickWatermark"),
        ({"timezone": None}, "timezone"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CronTrigger("@daily", **options)


async def test_a_clock_without_a_zone_fails_on_subscribing():
    with pytest.raises(ValueError, match="clock's time must be a datetime with a time zone"):
        await run_for(CronTrigger("@daily", clock=datetime.now), 1)


async def test_the_real_clock():
    async with CronTrigger("* * * * * *").subscribe() as triggers:
        due = at((await triggers.receive()).payload["scheduled_for"])
    assert timedelta(0) <= datetime.now(UTC) - due < timedelta(seconds=10)


async def test_ticks_start_from_the_moment_of_subscribing(autojump_clock):
    source = cron("0 */5 * * * *", "01T00:00")
    await trio.sleep(601)  # the 00:10 tick is within `grace`, but came before the subscription
    assert times(await run_for(source, 600)) == ["00:15:00", "00:20:00"]


async def test_replicas_give_a_tick_the_same_id(autojump_clock):
    on_time = await run_for(cron("@hourly", "01T00:30"), HOUR)
    watermark = MemoryWatermark("2030-01-01T00:30Z")
    late = await run_for(cron("@hourly", "01T01:20", COALESCE_ONE, watermark), 1)
    renamed = await run_for(cron("@hourly", "01T00:30", name="other"), HOUR)
    assert on_time[0].id == late[0].id != renamed[0].id


@pytest.mark.parametrize(
    ("policy", "expected"), [(SKIP, []), (COALESCE_ONE, ["03:00:00"]), (ALL, ["03:00:00"])]
)
async def test_a_host_asleep_from_23_to_8(policy, expected, caplog, autojump_clock):
    clock = MockWallClock("2030-01-01T23:00Z")
    async with cron("0 3 * * *", clock, policy).subscribe() as triggers:
        await trio.sleep(1)
        clock.jump(9 * HOUR)
        found = await read_for(triggers, 15)
        assert times(found) == expected
        assert all(trigger.payload["catch_up"] for trigger in found)
        assert times(await read_for(triggers, 20 * HOUR)) == ["03:00:00"]
    assert ("skipped 1 missed ticks" in caplog.text) == (policy is SKIP)


@pytest.mark.parametrize(("late", "catch_up"), [(5, False), (5.5, True)])
async def test_grace_divides_late_from_missed(late, catch_up, autojump_clock):
    clock = MockWallClock("2030-01-01T00:00:50Z")
    async with cron("* * * * *", clock, ALL).subscribe() as triggers:
        await trio.sleep(1)
        clock.jump(late)
        assert (await triggers.receive()).payload["catch_up"] is catch_up


async def test_after_a_gap_the_ticks_within_grace_are_ordinary(autojump_clock):
    clock = MockWallClock("2030-01-01T00:00:00Z")
    async with cron("* * * * * *", clock, COALESCE_ONE, grace=2).subscribe() as triggers:
        await trio.sleep(0.5)
        clock.jump(9)
        found = await read_for(triggers, 1)
    assert times(found) == ["00:00:07", "00:00:08", "00:00:09", "00:00:10"]
    assert [trigger.payload.get("missed_count") for trigger in found] == [7, None, None, None]


@pytest.mark.parametrize(("watermark", "expected"), [(MemoryWatermark(), ["03:00:00"]), (None, [])])
async def test_only_a_watermark_sees_across_a_restart(watermark, expected, autojump_clock):
    clock = MockWallClock("2030-01-01T18:00Z")
    assert await run_for(cron("0 3 * * *", clock, ALL, watermark), 5 * HOUR) == []
    clock.jump(9 * HOUR)
    assert times(await run_for(cron("0 3 * * *", clock, ALL, watermark), 1)) == expected


async def test_480_missed_ticks_coalesce_into_the_latest(autojump_clock):
    watermark = MemoryWatermark("2030-01-01T00:00Z")
    [trigger] = await run_for(cron("* * * * *", "01T08:00:30", COALESCE_ONE, watermark), 1)
    assert times([trigger]) == ["08:00:00"]
    assert trigger.payload["missed_count"] == 480
    assert trigger.payload["missed_count_truncated"] is False
    assert watermark.cursor == at("2030-01-01T08:00Z")


@pytest.mark.parametrize(
    ("since", "truncated"),
    [("2030-01-01T00:00:00Z", False), ("2029-12-31T23:59:59Z", True), ("0001-01-01T00:00Z", True)],
)
async def test_the_count_stops_at_ten_thousand(since, truncated, autojump_clock):
    source = cron("* * * * * *", "01T02:46:46", COALESCE_ONE, MemoryWatermark(since))
    trigger, *_ = await run_for(source, 0.5)
    assert trigger.payload["missed_count"] == 10_000
    assert trigger.payload["missed_count_truncated"] is truncated
    assert times([trigger]) == ["02:46:40"]


async def test_a_replay_is_capped_and_a_restart_does_not_recover_the_rest(caplog, autojump_clock):
    clock, watermark = MockWallClock("2030-01-01T08:00:10Z"), MemoryWatermark("2030-01-01T00:00Z")
    found = await run_for(cron("* * * * *", clock, ALL, watermark), 1)
    assert times(found) == [f"{n // 60:02}:{n % 60:02}:00" for n in range(1, 65)]
    assert "dropped 416 missed ticks" in caplog.text
    assert watermark.cursor == at("2030-01-01T08:00Z")
    assert times(await run_for(cron("* * * * *", clock, ALL, watermark), 60)) == ["08:01:00"]


@pytest.mark.parametrize(("cap", "emitted"), [(0, 1), (1, 1), (2, 2), (3, 3), (4, 3)])
async def test_max_catch_up(cap, emitted, caplog, autojump_clock):
    watermark = MemoryWatermark("2030-01-01T00:00Z")
    found = await run_for(cron("@hourly", "01T03:30", ALL, watermark, max_catch_up=cap), HOUR)
    assert times(found) == [*["01:00:00", "02:00:00", "03:00:00"][:emitted], "04:00:00"]
    assert ("dropped" in caplog.text) == (emitted < 3)


async def test_the_watermark_moves_on_emission_and_never_ahead_of_the_reader(autojump_clock):
    clock, watermark = MockWallClock("2030-01-01T05:30Z"), MemoryWatermark("2030-01-01T00:00Z")
    async with cron("@hourly", clock, ALL, watermark).subscribe() as triggers:
        await triggers.receive()
        assert watermark.cursor.hour == 1  # before the reader has acted on it
        await trio.sleep(60)
        assert watermark.cursor.hour == 1
    found = await run_for(cron("@hourly", clock, ALL, watermark), 1)
    assert times(found) == ["02:00:00", "03:00:00", "04:00:00", "05:00:00"]


async def test_a_run_that_fails_is_not_repeated_after_a_restart(autojump_clock):
    clock, watermark, seen = MockWallClock("2030-01-01T00:30Z"), MemoryWatermark(), []

    async def handler(trigger, agent):
        seen.append(trigger)
        raise RuntimeError("crash")

    for _ in range(2):
        with trio.move_on_after(HOUR):
            await AmbientAgent(None, cron("@hourly", clock, ALL, watermark), handler=handler).run()
    assert times(seen) == ["01:00:00", "02:00:00"]


async def test_a_failed_write_stops_the_source_before_the_tick(autojump_clock):
    watermark, found = MemoryWatermark("2030-01-01T00:00Z"), []
    watermark.error = OSError("disk full")
    with pytest.raises(OSError, match="disk full"):
        async with cron("@hourly", "01T00:30", ALL, watermark).subscribe() as triggers:
            found.append(await triggers.receive())
    assert found == []


async def test_skip_logs_the_ticks_that_fell_in_a_stop(caplog, autojump_clock):
    watermark = MemoryWatermark("2030-01-01T00:00Z")
    assert times(await run_for(cron("@hourly", "01T03:30", SKIP, watermark), HOUR)) == ["04:00:00"]
    assert watermark.cursor.hour == 4
    assert "skipped 3 missed ticks" in caplog.text


async def test_a_tick_that_fell_in_a_short_restart_runs(autojump_clock):
    restarted = cron("@hourly", "01T01:00:02", SKIP, MemoryWatermark("2030-01-01T00:00Z"))
    assert times(await run_for(restarted, 60)) == ["01:00:00"]


async def test_a_clock_that_steps_back_repeats_no_tick(autojump_clock):
    clock = MockWallClock("2030-01-01T00:00:30Z")
    source = cron("* * * * *", clock)
    async with source.subscribe() as triggers:
        found = await read_for(triggers, 40)
        clock.jump(-60)
        found += await read_for(triggers, 120)
    clock.jump(-60)
    found += await run_for(source, 120)
    assert times(found) == ["00:01:00", "00:02:00", "00:03:00"]


async def test_ticks_that_another_replica_covered_are_not_caught_up(autojump_clock):
    clock, watermark = MockWallClock("2030-01-01T00:30Z"), MemoryWatermark()
    async with cron("@hourly", clock, ALL, watermark).subscribe() as triggers:
        await trio.sleep(1)
        clock.jump(5 * HOUR)
        await watermark.write(at("2030-01-01T04:00Z"))
        assert times(await read_for(triggers, 60)) == ["05:00:00"]


async def test_a_watermark_ahead_of_the_clock_is_waited_for(caplog, autojump_clock):
    source = cron("@hourly", "01T00:30", ALL, MemoryWatermark("2030-01-01T02:00Z"))
    assert times(await run_for(source, 3 * HOUR)) == ["03:00:00"]
    assert "watermark is ahead" in caplog.text


async def test_many_idle_triggers_read_the_clock_once_in_15_seconds(nursery, autojump_clock):
    wall, reads = MockWallClock(), Counter()

    def clock():
        reads[trio.current_time()] += 1
        return wall()

    for n in range(300):
        await nursery.start(cron(f"{n % 60} {n // 60 + 2} * * *", clock).run, None)
    await trio.sleep(61)
    del reads[0]
    assert reads == {15: 1, 30: 1, 45: 1, 60: 1}


async def test_triggers_that_share_a_clock_are_punctual_as_others_come_and_go(autojump_clock):
    clock, found = MockWallClock("2030-01-01T00:00Z"), {}

    async def watch(period, begin, end):
        await trio.sleep(begin)
        found[period, begin, end] = await run_for(cron(f"*/{period} * * * * *", clock), end - begin)

    async with trio.open_nursery() as nursery:
        for n, period in enumerate([60, 30, 20, 2, 3, 5, 30, 60, 12, 4] * 3):
            nursery.start_soon(watch, period, n % 7 * 11 + 0.5, 100.5 + n % 5 * 37)
    for (period, begin, end), triggers in found.items():
        seconds = [n for n in range(0, 300, period) if begin < n < end]
        assert times(triggers) == [f"00:{n // 60:02}:{n % 60:02}" for n in seconds]
        assert all(t.payload["tick"] == t.payload["scheduled_for"] for t in triggers)


async def test_a_trigger_started_just_after_a_suspend_is_punctual(nursery, autojump_clock):
    clock = MockWallClock("2030-01-01T00:00:00Z")
    await nursery.start(cron("@hourly", clock).run, None)
    await trio.sleep(1)
    clock.jump(2 * HOUR + 57)
    assert times(await run_for(cron("* * * * *", clock), 3)) == ["02:01:00"]


@pytest.mark.parametrize("seconds_a_run", [0, 0.25])
async def test_when_hundreds_are_due_runs_start_early_and_no_tick_is_lost(
    seconds_a_run, autojump_clock
):
    clock, accepted = MockWallClock("2030-01-01T00:00:30Z"), []

    async def handle(trigger):
        await trio.lowlevel.checkpoint()  # or many runs would share one turn of the scheduler
        accepted.append(ambient.statistics().accepted)
        if len(accepted) < 12:
            autojump_clock.jump(seconds_a_run)  # a handler that holds up the scheduler

    sources = [CronTrigger("* * * * *", clock=clock, name=str(n)) for n in range(200)]
    ambient = AmbientAgent.from_handler(handle, sources)
    with trio.move_on_after(60):
        await ambient.run()
    assert accepted[0] < 50
    assert len(accepted) == 200
    assert (accepted[12] == 200) is bool(seconds_a_run)  # slow turns end the stagger


async def test_a_handler_that_blocks_past_grace_costs_no_tick_that_was_already_due(autojump_clock):
    clock, ran = MockWallClock("2030-01-01T00:00:30Z"), []

    async def handle(trigger):
        if not ran:
            autojump_clock.jump(10)
        ran.append(trigger.source)

    sources = [CronTrigger("* * * * *", clock=clock, name=str(n)) for n in range(100)]
    with trio.move_on_after(60):
        await AmbientAgent.from_handler(handle, sources).run()
    assert len(ran) == 100


async def test_triggers_go_on_after_the_clock_was_a_year_ahead(autojump_clock):
    clock = MockWallClock("2030-01-01T00:30:00Z")
    first, second = cron("@hourly", clock), cron("@hourly", clock, SKIP, MemoryWatermark(None))
    async with first.subscribe() as one, second.subscribe() as other:
        for days in 365, -365:
            clock.jump(days * 24 * HOUR)
            await trio.sleep(60)
        assert times(await read_for(one, HOUR)) == ["01:00:00"]
        assert times(await read_for(other, 1)) == ["01:00:00"]


async def test_a_stores_watermark_comes_back_only_from_far_ahead(location):
    async with open_store(location) as store:
        watermark, now = store.watermark("w"), datetime.now(UTC)
        for ahead, kept in (timedelta(hours=1), True), (timedelta(days=365), False):
            await watermark.write(now + ahead)
            await watermark.write(now)
            assert await watermark.read() == (now + ahead if kept else now)


async def test_with_a_store_a_default_trigger_runs_a_tick_that_fell_in_a_restart(location):
    ticks = []

    async def handle(trigger):
        ticks.append(trigger)

    for time, count in ("00:59:00", 0), ("01:00:02", 1):
        now = datetime.fromisoformat(f"2030-01-01T{time}Z")
        source = CronTrigger("@hourly", clock=lambda now=now: now, payload=Path("reports"))
        async with serving(AmbientAgent.from_handler(handle, source, store=location)):
            await until(lambda count=count: len(ticks) == count)
    assert times(ticks) == ["01:00:00"] and ticks[0].payload["data"] == "reports"


@pytest.mark.parametrize(
    "payload", [object(), float("nan"), "x" * 2**20], ids=["object", "NaN", "large"]
)
async def test_a_payload_that_cannot_be_stored_fails_the_start(tmp_path, payload):
    async def handle(trigger):
        pass

    source = CronTrigger("@yearly", payload={"data": payload})
    with pytest.raises(ValueError, match=r"payload of 'cron:@yearly' (cannot be stored|is over)"):
        await AmbientAgent.from_handler(handle, source, store=tmp_path / "ambient.db").run()
