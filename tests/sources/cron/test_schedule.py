from datetime import UTC, datetime, timedelta, timezone
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import pytest
import trio
import trio.testing
from cronsim import CronSim, CronSimError
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from trio_ambient import CronTrigger, MissedTickPolicy
from trio_ambient.testing import MockWallClock

from .helpers import MemoryWatermark, at, run_for, ticks

ZONES = [
    "America/New_York",
    "Europe/Madrid",
    "Europe/Dublin",  # its winter is the exception, with a negative offset
    "America/Santiago",  # changes at midnight
    "America/Havana",
    "Africa/Cairo",
    "Africa/Casablanca",
    "Australia/Lord_Howe",  # by half an hour
    "Pacific/Chatham",  # at 02:45
    "Antarctica/Troll",  # by two hours
]
HOURLY_INTERVALS = ["30 * * * *", "*/20 2 * * *", "0 */2 * * *"]
EXPRESSIONS = [
    *("30 2 * * *", "30 1 * * *", "0 0 * * *", "30 23 * * *", "0,15,45 0-3 * * *", "50 2 * * 0"),
    *("*/20 * * * *", "15 */30 * * * *", *HOURLY_INTERVALS),
]


def clock_changes(zone, year=2023):
    """The year is in the past, because versions of tzdata disagree about the future."""
    hours = [datetime(year, 1, 1, tzinfo=UTC) + timedelta(hours=n) for n in range(365 * 24)]
    offsets = [hour.astimezone(ZoneInfo(zone)).utcoffset() for hour in hours]
    return [hours[n] for n in range(1, len(hours)) if offsets[n] != offsets[n - 1]]


def in_utc_until(moments, end):
    return list(takewhile(lambda tick: tick <= end, (tick.astimezone(UTC) for tick in moments)))


def test_six_fields_have_seconds_first():
    assert ticks("0 */5 * * * *", "2026-01-01T00:00Z", 3) == [
        "2026-01-01T00:05:00+00:00",
        "2026-01-01T00:10:00+00:00",
        "2026-01-01T00:15:00+00:00",
    ]


@pytest.mark.parametrize("expression", ["30 1 * * *", "0 30 1 * * *"])
def test_a_fixed_time_in_a_repeated_hour_runs_once(expression):
    expected = ["2026-11-01T01:30:00-04:00", "2026-11-02T01:30:00-05:00"]
    assert ticks(expression, "2026-10-31T12:00-04:00", 2, "America/New_York") == expected
    assert ticks(expression, "2026-11-01T01:10-05:00", 1, "America/New_York") == expected[1:]


@pytest.mark.parametrize("expression", ["30 2 * * *", "0 30 2 * * *", "*/10 30 2 * * *"])
def test_a_fixed_time_that_is_skipped_runs_at_the_end_of_the_gap(expression):
    assert ticks(expression, "2022-03-26T12:00+01:00", 2, "Europe/Zurich") == [
        "2022-03-27T03:00:00+02:00",
        "2022-03-28T02:30:00+02:00",
    ]


def test_an_interval_runs_through_a_repeated_hour_twice():
    expected = [f"2017-10-29T{t}" for t in ("03:30:00+03:00", "03:30:00+02:00", "04:30:00+02:00")]
    assert ticks("30 * * * *", "2017-10-29T02:45+03:00", 3, "Europe/Helsinki") == expected
    assert ticks("30 * * * *", "2017-10-29T03:45+02:00", 1, "Europe/Helsinki") == expected[2:]


def test_ticks_in_a_repeated_hour_compare_as_instants():
    trigger = CronTrigger("30 * * * *", timezone="Europe/Helsinki")
    first, second = islice(trigger.ticks_after(at("2017-10-29T02:45+03:00")), 2)
    assert second - first == timedelta(hours=1)
    assert first == at("2017-10-29T00:30Z")


def test_a_whole_skipped_day():
    assert ticks("0 12 * * *", "2011-12-29T13:00-10:00", 2, "Pacific/Apia") == [
        "2011-12-31T00:00:00+14:00",
        "2011-12-31T12:00:00+14:00",
    ]


def test_weekdays_count_as_in_crontab():
    assert ticks("30 7 * * 4", "2018-02-09T00:00Z", 1) == ["2018-02-15T07:30:00+00:00"]
    for sunday in ("0", "7", "SUN", "sun"):
        assert ticks(f"0 0 * * {sunday}", "2018-02-09T00:00Z", 1) == ["2018-02-11T00:00:00+00:00"]


def test_either_day_field_may_match():
    found = CronTrigger("0 0 13 * 5").ticks_after(at("2025-12-31T12:00Z"))
    assert len(in_utc_until(found, at("2026-12-31T23:59Z"))) == 61


@pytest.mark.parametrize(
    ("expression", "same_as"),
    [
        ("@hourly", "0 * * * *"),
        ("@daily", "0 0 * * *"),
        ("@MIDNIGHT", "0 0 * * *"),
        ("@weekly", "0 0 * * 0"),
        ("@monthly", "0 0 1 * *"),
        ("@yearly", "0 0 1 1 *"),
        ("@annually", "0 0 1 1 *"),
        (" 0\t3  * * *\n", "0 3 * * *"),
        ("5-5 03-3 * * *", "5 3 * * *"),
        ("*/60 */24 * * *", "0 0 * * *"),
        ("0 0 12 ? * MON-FRI", "0 12 * * 1-5"),
        ("0 0 * * L5", "0 0 * * 5L"),
        ("0 22-2 * * FRI-MON", "0 0,1,2,22,23 * * 0,1,5,6"),
    ],
)
def test_other_spellings(expression, same_as):
    start = at("2026-01-01T00:00Z")
    assert ticks(expression, start.isoformat(), 30) == [
        tick.isoformat() for tick in islice(CronSim(same_as, start), 30)
    ]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("", "5 fields"),
        ("* * * *", "5 fields"),
        ("0 0 0 1 1 * 2030", "5 fields"),
        ("@reboot", "@daily"),
        ("60 * * * *", "'60' is not a valid minute"),
        ("60 * * * * *", "'60' is not a valid second"),
        ("0 24 * * *", "valid hour"),
        ("0 0 0 * *", "valid day of month"),
        ("0 0 * 13 *", "valid month"),
        ("0 0 * * 8", "valid weekday"),
        ("0 0 * * Monday", "valid weekday"),
        ("0 0 * * 1,", "weekday"),
        ("1,,2 * * * *", "minute"),
        ("*/0 * * * *", "valid minute"),
        ("*/90 * * * *", "longer than the minute field"),
        ("R * * * *", "not supported"),
        ("H * * * *", "not supported"),
        ("0 0 15W * *", "not supported"),
        ("0 0 30 2 *", "no such date"),
        ("0 0 31 4,6 *", "no such date"),
    ],
)
def test_a_bad_expression_fails_at_construction(expression, message):
    with pytest.raises(ValueError, match=f"bad cron expression .*{message}"):
        CronTrigger(expression)


@pytest.mark.parametrize("zone", ["Mars/Olympus", "", "Europe", "../zoneinfo/UTC"])
def test_an_unknown_zone_fails_at_construction(zone):
    with pytest.raises(ValueError, match="unknown time zone"):
        CronTrigger("@daily", timezone=zone)


def test_a_zone_may_be_an_object():
    for zone in (ZoneInfo("Asia/Kolkata"), timezone(timedelta(hours=5.5))):
        assert ticks("@daily", "2026-01-01T00:00Z", 1, zone) == ["2026-01-02T00:00:00+05:30"]


def test_a_moment_needs_a_zone():
    with pytest.raises(ValueError, match="time zone"):
        CronTrigger("@daily").ticks_after(datetime(2026, 1, 1))


def test_a_leap_day_is_found_across_a_century_without_one():
    assert ticks("0 0 29 2 *", "2096-03-01T00:00Z", 1) == ["2104-02-29T00:00:00+00:00"]


@pytest.mark.parametrize("zone", ZONES)
def test_ticks_agree_with_cronsim_across_clock_changes(zone):
    changes = clock_changes(zone)
    assert len(changes) >= 2
    for change in changes:
        start, end = change - timedelta(hours=30), change + timedelta(hours=30)
        for expression in EXPRESSIONS:
            if zone == "Australia/Lord_Howe" and expression in HOURLY_INTERVALS:
                continue  # cronsim steps by whole hours here; the next test covers it
            ours = CronTrigger(expression, timezone=zone).ticks_after(start)
            theirs = CronSim(expression, start.astimezone(ZoneInfo(zone)))
            assert in_utc_until(ours, end) == in_utc_until(theirs, end), (expression, change)


@pytest.mark.parametrize("expression", HOURLY_INTERVALS)
def test_an_interval_follows_the_clock_across_a_half_hour_change(expression):
    zone = ZoneInfo("Australia/Lord_Howe")
    for change in clock_changes(zone.key):
        start, *moments = [change + timedelta(minutes=10 * n) for n in range(-200, 200)]
        fields = CronSim(expression, start)
        expected = [
            moment
            for moment in moments
            if (wall := moment.astimezone(zone)).minute in fields.minutes
            and wall.hour in fields.hours
        ]
        ours = CronTrigger(expression, timezone=zone).ticks_after(start)
        assert in_utc_until(ours, moments[-1]) == expected


def field(low, high, *extras):
    number = st.integers(low, high)
    span = st.tuples(number, number).map(lambda pair: f"{min(pair)}-{max(pair)}")
    step = st.integers(1, high - low).map("/{}".format)
    item = st.one_of(number.map(str), span, st.tuples(span, step).map("".join))
    if extras:
        item |= st.sampled_from(extras)
    lists = st.lists(item, min_size=1, max_size=3).map(",".join)
    return st.one_of(st.just("*"), step.map("*{}".format), lists)


expressions = st.tuples(
    field(0, 59),
    field(0, 23),
    field(1, 31, "L"),
    field(1, 12, "JAN", "mar-oct"),
    field(0, 6, "7", "5-7", "0-7", "1-7/2", "MON-FRI", "2#3", "5L"),
).map(" ".join)
zones = st.sampled_from(["UTC", "Asia/Kathmandu", *ZONES[:3]])
moments = st.datetimes(datetime(2000, 1, 1), datetime(2036, 1, 1), timezones=st.just(UTC))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(expressions, zones, moments)
def test_any_expression_agrees_with_cronsim(expression, zone, start):
    try:
        theirs = list(islice(CronSim(expression, start.astimezone(ZoneInfo(zone))), 12))
    except CronSimError:
        theirs = []
    assume(theirs)
    ours = CronTrigger(expression, timezone=zone).ticks_after(start)
    assert list(islice(ours, len(theirs))) == [tick.astimezone(UTC) for tick in theirs]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(EXPRESSIONS), st.sampled_from(ZONES), moments, st.integers(8, 200))
def test_counting_missed_ticks_agrees_with_listing_them(expression, zone, start, days):
    now = start + timedelta(days=days / 3 if "/20 *" in expression else days + 0.3)
    trigger = CronTrigger(
        expression,
        timezone=zone,
        missed_tick_policy=MissedTickPolicy.COALESCE_ONE,
        watermark=MemoryWatermark(start.isoformat()),
        clock=MockWallClock(now),
    )
    listed = in_utc_until(trigger.ticks_after(start), now)
    assume(listed and listed[-1] < now - timedelta(seconds=5))  # within `grace` it is not missed
    found = trio.run(run_for, trigger, 0.01, clock=trio.testing.MockClock(autojump_threshold=0))
    assert found[0].payload["missed_count"] == len(listed)
    assert at(found[0].payload["scheduled_for"]) == listed[-1]
