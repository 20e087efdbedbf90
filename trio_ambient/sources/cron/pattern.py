"""The readings of a wall clock that an expression matches. No zones and no clock changes here.

A reading is a number of seconds since the clock showed 1970-01-01 00:00:00.
"""

from bisect import bisect_left
from calendar import monthrange
from collections.abc import Iterator
from datetime import date
from functools import lru_cache
from typing import NamedTuple

DAY = 86_400
LAST = -1  # the last day of a month, or its last Friday
_EPOCH = date(1970, 1, 1).toordinal()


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
