"""A wall clock for tests."""

from datetime import UTC, datetime, timedelta

import trio

from ..values import in_seconds


class MockWallClock:
    """A ``clock=`` that moves with Trio's clock, and can also jump without it.

    Under Trio's ``MockClock`` a month of ticks takes milliseconds. It shows ``start`` when it is
    made or, if it is made outside Trio, when it is first read.
    """

    def __init__(self, start: datetime | str = "2030-01-01T00:00:00Z") -> None:
        if isinstance(start, str):
            start = datetime.fromisoformat(start)
        if start.utcoffset() is None:
            raise ValueError(f"start needs a time zone or an offset, got {start.isoformat()}")
        self._start = start.astimezone(UTC)
        self._origin = trio.current_time() if trio.lowlevel.in_trio_run() else None

    def __call__(self) -> datetime:
        if self._origin is None:
            self._origin = trio.current_time()
        return self._start + timedelta(seconds=trio.current_time() - self._origin)

    def jump(self, seconds: float | timedelta) -> None:
        """Move this clock alone: forwards as a suspend does, or backwards as a correction does."""
        self._start += timedelta(seconds=in_seconds(seconds))
