"""Ranges whose ends are spelled differently, and other schedulers' syntax."""

import pytest

from trio_ambient import CronTrigger

from .helpers import ticks

WEEKDAYS = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"]
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]


def first_ticks(expression):
    return ticks(expression, "2026-01-01T00:00Z", 14)


@pytest.mark.parametrize(
    ("template", "names", "first"), [("0 0 * * {}", WEEKDAYS, 0), ("0 0 1 {} *", MONTHS, 1)]
)
def test_a_range_from_a_name_to_its_own_number_is_one_value(template, names, first):
    for number, name in enumerate(names, first):
        for span in f"{name}-{number}", f"0{number}-{name.upper()}", f"{name}-{number}/2":
            assert first_ticks(template.format(span)) == first_ticks(template.format(name)), span


@pytest.mark.parametrize(
    ("span", "days"),
    [("7-0", "0"), ("7-sun", "0"), ("7-0,wed", "0,3"), ("7-1", "0,1"), ("0-7", "*")],
)
def test_sunday_has_two_numbers(span, days):
    assert first_ticks(f"0 0 * * {span}") == first_ticks(f"0 0 * * {days}")


@pytest.mark.parametrize(
    "theirs",
    ["0 12 * * ? *", "0 9 ? * 1,7 *", "0 8 1 * ? 2030", "cron(0 9 ? * 2-6 *)", "rate(5 minutes)"],
)
def test_an_aws_expression_is_refused_and_not_misread(theirs):
    with pytest.raises(ValueError, match="bad cron expression"):
        CronTrigger(theirs)
