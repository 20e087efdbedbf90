"""A pattern in a time zone: the instants at which it ticks, as whole Unix seconds.

Between two clock changes a zone is a constant offset, so the pattern can be asked directly.
At a change, crontab's rules apply. An interval follows the clock: it runs through a repeated hour
twice and through a skipped one never. A fixed time runs once that day: the first time round if it
is repeated, and at the end of the gap if it is skipped.
"""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import date, datetime, timezone, tzinfo
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from .expression import DAY, date_of, midnight_of, parse


class OffsetPeriod(NamedTuple):
    """``range(start, stop)``, during which the zone's clocks are ``offset`` ahead of UTC."""

    start: int
    stop: int
    offset: int
    changed_at: int
    changed_by: int  # positive if the clocks went forward


class ZonedPattern:
    """Finds and counts the ticks of one expression in one time zone."""

    def __init__(self, expression: str, zone: tzinfo) -> None:
        self._pattern = parse(expression)
        self._zone = zone
        # The last `after` and its tick. Triggers with one expression share this object, and
        # all ask for the same tick, one after another.
        self._cached = (0, 0)

    def next_tick(self, after: int) -> int:
        asked, tick = self._cached
        if not asked <= after < tick:
            tick = self._find_tick(after + 1)
            self._cached = after, tick
        return tick

    def last_tick(self, after: int, until: int) -> int:
        """The latest tick that is no later than ``until``. There must be one after ``after``."""
        instants = range(after, until + 1)
        return instants[bisect_left(instants, True, key=lambda t: self.next_tick(t) > until)]

    def count_ticks(self, after: int, until: int, limit: int) -> int:
        """How many ticks lie in (``after``, ``until``]. Gives up at some number over ``limit``."""
        total = 0
        for start, stop, offset, makes_up_for_gap in self._spans_from(after + 1):
            if start > until or total > limit:
                break
            total += makes_up_for_gap
            total += self._pattern.count_between(start + offset, min(stop, until + 1) + offset)
        return total

    def local(self, instant: int) -> datetime:
        # A fixed offset, because datetimes in a zone compare wrongly during a repeated hour.
        moment = datetime.fromtimestamp(instant, self._zone)
        offset = moment.utcoffset()
        assert offset is not None
        return moment.replace(tzinfo=timezone(offset), fold=0)

    def _find_tick(self, earliest: int) -> int:
        spans = self._spans_from(earliest)
        while True:
            start, stop, offset, makes_up_for_gap = next(spans)
            tick = start if makes_up_for_gap else self._pattern.first(start + offset) - offset
            if tick < stop:
                return tick

    def _spans_from(self, earliest: int) -> Iterator[tuple[int, int, int, bool]]:
        """(start, stop, offset, whether ``start`` is an extra tick for times that were skipped)."""
        pattern = self._pattern
        for year in count(date_of(earliest).year):
            for start, stop, offset, changed_at, changed_by in _offset_periods(self._zone, year):
                start = max(start, earliest)
                extra = False
                if pattern.names_fixed_times and changed_by < 0:
                    start = max(start, changed_at - changed_by)
                elif pattern.names_fixed_times and changed_by > 0 and start == changed_at:
                    gap_end = start + offset
                    extra = pattern.first(gap_end - changed_by) < gap_end < pattern.first(gap_end)
                if start < stop:
                    yield start, stop, offset, extra


@lru_cache(maxsize=1024)
def shared_pattern(expression: str, zone: tzinfo) -> ZonedPattern:
    return ZonedPattern(expression, zone)


@lru_cache(maxsize=4096)
def _offset_periods(zone: tzinfo, year: int) -> tuple[OffsetPeriod, ...]:
    """Cut a year at its clock changes. ``zoneinfo`` does not list them, so look at each day."""
    start, stop = midnight_of(date(year, 1, 1)), midnight_of(date(year + 1, 1, 1))
    if isinstance(zone, timezone):
        return (OffsetPeriod(start, stop, _offset(zone, start), start, 0),)
    periods = []
    changed_at, changed_by, offset = start, 0, _offset(zone, start - DAY)
    # The first probe compares with 31 December, whose repeated hour may reach into this year.
    for probe in range(start, stop + 1, DAY):
        if (new_offset := _offset(zone, probe)) != offset:
            day = range(probe - DAY, probe + 1)
            change = day[bisect_left(day, True, key=lambda t: _offset(zone, t) == new_offset)]
            periods.append(OffsetPeriod(start, change, offset, changed_at, changed_by))
            start = max(start, change)
            changed_at, changed_by, offset = change, new_offset - offset, new_offset
    return (*periods, OffsetPeriod(start, stop, offset, changed_at, changed_by))


def _offset(zone: tzinfo, instant: int) -> int:
    offset = datetime.fromtimestamp(instant, zone).utcoffset()
    assert offset is not None
    return int(offset.total_seconds())
