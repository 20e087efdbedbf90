"""Read a cron expression. Croniter parses each field; we refuse what it would misread."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from croniter import CroniterError, croniter

from . import aws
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
    column: int  # its place among croniter's five fields; seconds are parsed as minutes
    values: range
    names: tuple[str, ...] = ()  # one for each value


SECOND = Field("second", 0, range(60))
MINUTE = Field("minute", 0, range(60))
HOUR = Field("hour", 1, range(24))
DAY = Field("day of month", 2, range(1, 32))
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
        _refuse_aws_syntax(text)
        return _parse_fields(NICKNAMES.get(text, text).split())
    except ValueError as error:
        raise ValueError(f"bad cron expression {expression!r}: {error}") from None


def _refuse_aws_syntax(text: str) -> None:
    try:
        if (ours := aws.translate(text)) is None:
            return
        _parse_fields(ours.lower().split())  # never suggest what would be refused in its turn
    except ValueError as error:
        raise ValueError(f"this is AWS's syntax, and {error}") from None
    raise ValueError(f"this is AWS's syntax; write {ours!r}")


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
