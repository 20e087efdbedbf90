"""Read a cron expression. Croniter parses each field; we refuse what it would misread."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from croniter import CroniterError, croniter

from .pattern import LAST, Days, Pattern

NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Field(NamedTuple):
    name: str
    column: int  # in croniter's five; seconds read just like minutes
    values: range


SECOND = Field("second", 0, range(60))
MINUTE = Field("minute", 0, range(60))
HOUR = Field("hour", 1, range(24))
DAY = Field("day of month", 2, range(1, 32))
MONTH = Field("month", 3, range(1, 13))
WEEKDAY = Field("weekday", 4, range(7))


def parse(expression: str) -> Pattern:
    """Raises ``ValueError``, naming the field, if the expression is bad or can never match."""
    text = expression.strip().lower()
    fields = NICKNAMES.get(text, text).split()
    if len(fields) == 5:
        fields.insert(0, "0")
    try:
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
    except ValueError as error:
        raise ValueError(f"bad cron expression {expression!r}: {error}") from None


@lru_cache(maxsize=1024)
def _read_days(day: str, month: str, weekday: str) -> Days:
    weekdays, nth_weekdays = set[int](), set[tuple[int, int]]()
    for item in weekday.split(","):  # one by one, as croniter cannot mix `1` with `5#2`
        plain, nth = _read(WEEKDAY, re.sub(r"^(\d)l$", r"l\1", item))
        nth_weekdays.update(nth)
        weekdays.update(() if nth else plain)
    days = Days(
        of_month=frozenset(_read(DAY, day)[0]),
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
    columns[field.column] = ",".join(_vet(field, item) for item in text.split(","))
    try:
        expanded, nth = croniter.expand(" ".join(columns))
    except CroniterError:
        raise ValueError(f"{text!r} is not a valid {field.name}") from None
    values = expanded[field.column]
    return (
        tuple(field.values if "*" in values else sorted(map(_number, values))),
        tuple((weekday, _number(which)) for weekday in nth for which in nth[weekday]),
    )


def _vet(field: Field, item: str) -> str:
    span, _, step = item.partition("/")
    if step.isdecimal() and int(step) > len(field.values):
        raise ValueError(
            f"the step in {item!r} is longer than the {field.name} field, where steps restart"
        )
    # A random time would differ between replicas, and W is no part of crontab.
    if re.fullmatch(r"[rh](\(.*\))?|\d+w|w\d+", span):
        raise ValueError(f"{item.upper()!r} is not supported in the {field.name} field")
    first, _, last = span.partition("-")
    if last and first.lstrip("0") == last.lstrip("0"):
        return first  # croniter would take `5-5` for every value
    return item


def _number(value: Any) -> int:
    return LAST if value == "l" else int(value)
