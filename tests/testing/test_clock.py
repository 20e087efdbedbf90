from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
import trio
import trio.testing

from trio_ambient.testing import MockWallClock


async def test_it_follows_trios_clock(autojump_clock):
    await trio.sleep(7)
    clock = MockWallClock("2030-01-01T00:00:00Z")
    await trio.sleep(31 * 86400 + 0.5)
    assert clock() == datetime(2030, 2, 1, 0, 0, 0, 500_000, UTC)


async def test_it_jumps_alone_in_both_directions(autojump_clock):
    clock = MockWallClock("2030-01-01T12:00:00Z")
    clock.jump(3600)
    assert clock().hour == 13
    clock.jump(-7200)
    assert (clock().hour, trio.current_time()) == (11, 0)


async def test_it_counts_real_seconds_across_a_clock_change(autojump_clock):
    clock = MockWallClock(datetime(2022, 3, 27, 1, 30, tzinfo=ZoneInfo("Europe/Zurich")))
    await trio.sleep(7200)
    assert clock() == datetime.fromisoformat("2022-03-27T04:30+02:00")


def test_one_made_outside_trio_starts_when_first_read():
    clock = MockWallClock("2030-01-01T00:00:00Z")

    async def main():
        await trio.sleep(100)
        first = clock()
        await trio.sleep(5)
        return first.second, clock().second

    assert trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0)) == (0, 5)


def test_a_start_without_a_zone_is_refused():
    with pytest.raises(ValueError, match="time zone"):
        MockWallClock("2030-01-01T00:00:00")
