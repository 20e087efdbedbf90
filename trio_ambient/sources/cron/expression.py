"""A cron expression, and the readings of a wall clock that it matches. No time zones here.

Croniter parses each field, and we refuse what it would misread. A reading is a number of seconds
since the clock showed 1970-01-01 00:00:00.
"""

import re
from bisect import bisect_left
from calendar import monthrange
from collections.abc import Iterator
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

from croniter import CroniterError, croniter

DAY = 86_400
LAST = -1  # the last day of a month, or its last Friday
_EPOCH = date(1970, 1, 1).toordinal()

NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def date_of(seconds: int) -> date:
    return date.fromordinal(_EPOCH + seconds // DAY)


def midnight_of(day: date) -> int:
    return (day.toordinal() - _EPOCH) * DAY


class Days(NamedTuple):
    of_month: frozenset[int]
    months: frozenset[int]
    weekdays: frozenset[int]
    nth_weekdays: frozenset[tuple[int, int]]
    either: bool  # crontab's rule: if neither day field starts with `*`, one match is enough

    @lru_cache(maxsize=4096)  # noqa: B019 - bounded, and shared by equal values
    def within(self, year: int, month: int) -> tuple[int, ...]:
        """The midnights that begin this month's matching days."""
        if month not in self.months:
            return ()
        first_weekday, length = monthrange(year, month)
        day_zero = midnight_of(date(year, month, 1)) - DAY
        return tuple(
            day_zero + day * DAY
            for day in range(1, length + 1)
            if self._matches(day, (first_weekday + day) % 7, days_left=length - day)
        )

    def _matches(self, day: int, weekday: int, days_left: int) -> bool:
        by_date = day in self.of_month or (days_left == 0 and LAST in self.of_month)
        by_weekday = (
            weekday in self.weekdays
            or (weekday, (day + 6) // 7) in self.nth_weekdays
            or (days_left < 7 and (weekday, LAST) in self.nth_weekdays)
        )
        return (by_date or by_weekday) if self.either else (by_date and by_weekday)


class Pattern(NamedTuple):
    seconds: tuple[int, ...]
    minutes: tuple[int, ...]
    hours: tuple[int, ...]
    days: Days
    names_fixed_times: bool  # as opposed to an interval, such as `*/15 * * * *`

    def first(self, start: int) -> int:
        """The first match at or after ``start``."""
        months = self._months_from(start)
        while True:
            midnights = next(months)
            for midnight in midnights[bisect_left(midnights, start - DAY + 1) :]:
                passed = self._times_before(start - midnight)
                if passed < self._times_per_day():
                    return midnight + self._time_number(passed)

    def count_between(self, start: int, stop: int) -> int:
        """How many matches lie in ``range(start, stop)``, by arithmetic and not one by one."""
        return self._matches_before(stop, start) - self._matches_before(start, start)

    def _matches_before(self, reading: int, since_month_of: int) -> int:
        today = reading - reading % DAY
        first, last = date_of(since_month_of), date_of(reading)
        months = self._months_from(since_month_of)
        earlier_months = (last.year - first.year) * 12 + last.month - first.month
        whole_days = sum(len(next(months)) for _ in range(earlier_months))
        this_month = next(months)
        whole_days += bisect_left(this_month, today)
        part_day = self._times_before(reading - today) if today in this_month else 0
        return whole_days * self._times_per_day() + part_day

    def _months_from(self, reading: int) -> Iterator[tuple[int, ...]]:
        day = date_of(reading)
        year, month = day.year, day.month
        while True:
            yield self.days.within(year, month)
            year, month = year + month // 12, month % 12 + 1

    # A day's matching times are numbered like a three-digit number: hour, minute, second.

    def _times_per_day(self) -> int:
        return len(self.hours) * len(self.minutes) * len(self.seconds)

    def _times_before(self, time: int) -> int:
        hour, minute, second = time // 3600, time // 60 % 60, time % 60
        count = bisect_left(self.hours, hour) * len(self.minutes) * len(self.seconds)
        if hour in self.hours:
            count += bisect_left(self.minutes, minute) * len(self.seconds)
            if minute in self.minutes:
                count += bisect_left(self.seconds, second)
        return count

    def _time_number(self, number: int) -> int:
        number, second = divmod(number, len(self.seconds))
        hour, minute = divmod(number, len(self.minutes))
        return self.hours[hour] * 3600 + self.minutes[minute] * 60 + self.seconds[second]


class Field(NamedTuple):
    name: str
    column: int  # its place among croniter's five fields; seconds are parsed as minutes
    values: range
    names: tuple[str, ...] = ()  # one for each value


SECOND = Field("second", 0, range(60))
MINUTE = Field("minute", 0, range(60))
HOUR = Field("hour", 1, range(24))
DAY_OF_MONTH = Field("day of month", 2, range(1, 32))
MONTH = Field(
    "month",
    3,
    range(1, 13),
    ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"),
)
WEEKDAY = Field("weekday", 4, range(7), ("sun", "mon", "tue", "wed", "thu", "fri", "sat"))


def parse(expression: str) -> Pattern:
    """Raises ``ValueError``, naming the field, if the expression is bad or can never match."""
    text = expression.strip().lower()
    try:
        return _parse_fields(NICKNAMES.get(text, text).split())
    except ValueError as error:
        raise ValueError(f"bad cron expression {expression!r}: {error}") from None


def _parse_fields(fields: list[str]) -> Pattern:
    if len(fields) == 5:
        fields = ["0", *fields]
    if len(fields) != 6:
        raise ValueError(f"give 5 fields, 6 with seconds first, or {', '.join(NICKNAMES)}")
    second, minute, hour, day, month, weekday = fields
    return Pattern(
        seconds=_read(SECOND, second)[0],
        minutes=_read(MINUTE, minute)[0],
        hours=_read(HOUR, hour)[0],
        days=_read_days(day, month, weekday),
        names_fixed_times=not minute.startswith("*") and not hour.startswith("*"),
    )


@lru_cache(maxsize=1024)
def _read_days(day: str, month: str, weekday: str) -> Days:
    weekdays, nth_weekdays = set[int](), set[tuple[int, int]]()
    for item in weekday.split(","):  # one by one, as croniter cannot mix `1` with `5#2`
        plain, nth = _read(WEEKDAY, re.sub(r"^(\d)l$", r"l\1", item))
        nth_weekdays.update(nth)
        weekdays.update(() if nth else plain)
    days = Days(
        of_month=frozenset(_read(DAY_OF_MONTH, day)[0]),
        months=frozenset(_read(MONTH, month)[0]),
        weekdays=frozenset(weekdays),
        nth_weekdays=frozenset(nth_weekdays),
        either=day[0] not in "*?" and weekday[0] not in "*?",
    )
    # 28 years hold every layout that a month can have.
    if not any(days.within(year, month) for year in range(2000, 2028) for month in days.months):
        raise ValueError("no such date exists")
    return days


@lru_cache(maxsize=1024)
def _read(field: Field, text: str) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...]]:
    """The field's values in order, and its (weekday, which one in the month) pairs."""
    columns = ["*"] * 5
    columns[field.column] = ",".join(_check_item(field, item) for item in text.split(","))
    try:
        expanded, nth = croniter.expand(" ".join(columns))
    except CroniterError:
        raise ValueError(f"{text!r} is not a valid {field.name}") from None
    values = expanded[field.column]
    return (
        tuple(field.values if "*" in values else sorted(map(_number, values))),
        tuple((weekday, _number(which)) for weekday in nth for which in nth[weekday]),
    )


def _check_item(field: Field, item: str) -> str:
    """One item of a comma-separated list, in a form that croniter reads correctly."""
    span, _, step = item.partition("/")
    if step.isdecimal() and int(step) > len(field.values):
        raise ValueError(
            f"the step in {item!r} is longer than the {field.name} field, where steps restart"
        )
    # A random time would differ between replicas, and W is no part of crontab.
    if re.fullmatch(r"[rh](\(.*\))?|\d+w|w\d+", span):
        raise ValueError(f"{item.upper()!r} is not supported in the {field.name} field")
    first, _, last = span.partition("-")
    ends = _range_end(field, first), _range_end(field, last)
    # Croniter takes a range with equal ends, such as `5-5` or `mon-1`, for every value.
    # Both 7 and 0 are Sunday, so `7-0` is such a range. `0-7` is crontab's whole week.
    if last and (ends[0] == ends[1] or (field is WEEKDAY and ends == (7, 0))):
        return first
    return item


def _range_end(field: Field, text: str) -> int | str:
    if text in field.names:
        return field.values[field.names.index(text)]
    return int(text) if text.isascii() and text.isdecimal() else text


def _number(value: Any) -> int:
    return LAST if value == "l" else int(value)
