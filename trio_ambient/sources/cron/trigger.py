"""``CronTrigger``, and the watermark file that remembers its last tick."""

import json
import logging
import os
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from datetime import timezone as fixed_offset
from functools import partial
from math import ceil, floor
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import trio

from ..._callbacks import check_not_async
from ...errors import AmbientError
from ...values import seconds
from ..delivery import Deliver
from ..source import EventSource
from ..storage import SourceStorage, TickWatermark
from .alarm import CLOCK_SLIP_SECONDS, WallClock, sleep_until
from .ticks import COUNT_LIMIT, MissedTickPolicy, Tick, payload_as_json, plan_catch_up, trigger_for
from .zoned import shared_pattern

logger = logging.getLogger("trio_ambient.triggers.cron")

_LONGEST_FILE = 256


def system_clock() -> datetime:
    return datetime.now(UTC)


class CronTrigger(EventSource):
    """Emits a trigger at each tick of a cron expression: five fields, or six with seconds first.

    A tick is missed if it is noticed over ``grace`` late, and ``missed_tick_policy`` says
    what becomes of it. With a store or a ``watermark``, that includes the ticks that came due while
    the program was stopped.

    If the clock steps back, the trigger waits for it and repeats no tick, unless the step is over a
    day. The clock is read at least every 15 s, by one timer that all triggers share.

    An expression is refused if a value is out of range, its date never comes, a step is longer than
    its field (``*/90``), or it has a year, ``W``, ``R`` or ``H``. A range whose ends are the same
    value is that value, such as ``MON-1`` or ``7-0``, and ``0-7`` is the whole week.

    Args:
        expression: A crontab expression, or a nickname such as ``@daily``.
        timezone: The zone whose clock the expression describes: an IANA name or an object.
        missed_tick_policy: Whether missed ticks are skipped, merged into one, or all emitted.
        watermark: Where to record the last tick. By default that is the ambient agent's store.
        max_catch_up: The most ticks that ``ALL`` emits for one gap.
        grace: How late a tick may be and not count as missed.
        payload: Passed in each trigger's payload, as ``data``.
        clock: A function that gives the time as an aware ``datetime``, for tests.
        name: The triggers' source. By default ``cron:<expression>``, then the zone unless UTC.
    """

    rerun_failed = False

    def __init__(
        self,
        expression: str,
        *,
        timezone: str | ZoneInfo | fixed_offset = "UTC",
        missed_tick_policy: MissedTickPolicy = MissedTickPolicy.SKIP,
        watermark: TickWatermark | None = None,
        max_catch_up: int = 64,
        grace: float | timedelta = 5.0,
        payload: Any = None,
        clock: WallClock = system_clock,
        name: str | None = None,
    ) -> None:
        if not isinstance(expression, str):
            raise TypeError(f"expression must be a str, got {expression!r}")
        if not isinstance(max_catch_up, int) or max_catch_up < 0:
            raise ValueError(f"max_catch_up must be an integer, 0 or more, got {max_catch_up!r}")
        if not (grace := seconds(grace, "grace")) > 0:
            raise ValueError(f"grace must be over 0, or every tick is missed; got {grace!r}")
        if watermark is not None and not hasattr(watermark, "write"):
            raise TypeError(f"watermark must be like FileTickWatermark(path), got {watermark!r}")
        self.expression = " ".join(expression.split())
        self.timezone = find_zone(timezone)
        zone_suffix = "" if str(self.timezone) == "UTC" else f" {self.timezone}"
        self.name = f"cron:{self.expression}{zone_suffix}" if name is None else name
        self._pattern = shared_pattern(self.expression, self.timezone)
        self._policy = MissedTickPolicy(missed_tick_policy)
        self._watermark = watermark
        self._takes_stores_watermark = watermark is None
        self._max_catch_up = max(max_catch_up, 1)
        self._grace = grace
        self._data = payload
        check_not_async(clock, "clock")
        self._clock = clock
        # Kept between calls of `run`, so that no tick repeats if the clock steps back meanwhile.
        self._emitted_until = 0

    def use_store(self, storage: SourceStorage) -> None:
        """Take a watermark from ``storage``, unless one was given.

        Raises ``ValueError`` for a payload that is no value, or is over 1 MiB as JSON.
        """
        self._data = json.loads(payload_as_json(self._data, self.name))
        if self._takes_stores_watermark:
            self._watermark = storage.watermark(self.name)

    def ticks_after(self, moment: datetime) -> Iterator[datetime]:
        """The ticks strictly after ``moment``, without end, each with the zone's offset then."""
        return self._ticks_after(_unix_seconds(moment, "moment"))

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Deliver ticks until cancelled, which never causes a tick to be emitted twice."""
        cursor = await self._find_cursor(_unix_seconds(self._clock(), "the clock's time"))
        task_status.started()
        while True:
            cursor = await self._rewind_if_far_ahead(cursor)
            due = self._pattern.next_tick(cursor)
            if (now := await sleep_until(self._clock, due)) < due:
                continue
            if due >= (late_before := now - self._grace):
                await self._emit(deliver, Tick(due, due))
                cursor = due
            else:
                cursor = await self._catch_up(deliver, cursor, ceil(late_before) - 1)

    async def _find_cursor(self, began: int) -> int:
        if self._watermark is None:
            return max(began, self._emitted_until)
        cursor = await self._read_watermark()
        if cursor is None:
            # Without this, a stop before the first tick would hide that tick from the next start.
            cursor = max(began, self._emitted_until)
            await self._watermark.write(datetime.fromtimestamp(cursor, UTC))
        elif began + self._grace < cursor <= began + CLOCK_SLIP_SECONDS:
            ahead = cursor - began
            logger.warning("%r: no ticks for %d s, as the watermark is ahead", self.name, ahead)
        return max(cursor, self._emitted_until)

    async def _rewind_if_far_ahead(self, cursor: int) -> int:
        if cursor <= (now := floor(self._clock().timestamp())) + CLOCK_SLIP_SECONDS:
            return cursor
        logger.warning("%r had ticked far ahead of the clock, and starts from now", self.name)
        if self._watermark is not None:
            await self._watermark.write(datetime.fromtimestamp(now, UTC))
        self._emitted_until = now
        return now

    async def _read_watermark(self) -> int | None:
        cursor = None if self._watermark is None else await self._watermark.read()
        return None if cursor is None else _unix_seconds(cursor, "the watermark's cursor")

    async def _catch_up(self, deliver: Deliver, cursor: int, until: int) -> int:
        # After the host wakes from a suspend, every trigger catches up at once. Let others run.
        await trio.lowlevel.checkpoint()
        # Another replica may have dealt with some of these ticks.
        if cursor < (shared := await self._read_watermark() or 0) <= until + CLOCK_SLIP_SECONDS:
            cursor = shared
        if self._pattern.next_tick(cursor) > until:
            return cursor
        latest = self._pattern.last_tick(cursor, until)
        for tick in plan_catch_up(self._pattern, self._policy, self._max_catch_up, cursor, latest):
            await self._emit(deliver, tick)
            cursor = tick.due
        if dropped := self._pattern.count_ticks(cursor, latest, COUNT_LIMIT):
            logger.warning(
                "%r: %s %s missed ticks, up to %s",
                self.name,
                "skipped" if self._policy is MissedTickPolicy.SKIP else "dropped",
                f"over {COUNT_LIMIT}" if dropped > COUNT_LIMIT else dropped,
                self._pattern.local(latest).isoformat(),
            )
        return latest

    async def _emit(self, deliver: Deliver, tick: Tick) -> None:
        now = self._clock()
        trigger = trigger_for(tick, self.name, self.expression, self._pattern, self._data, now)
        if self._watermark is None:
            await deliver(trigger)
        else:
            cursor = datetime.fromtimestamp(tick.cursor, UTC)
            await deliver(trigger, commit=partial(self._watermark.write, cursor))
        self._emitted_until = tick.cursor

    def _ticks_after(self, instant: int) -> Iterator[datetime]:
        while True:
            instant = self._pattern.next_tick(instant)
            yield self._pattern.local(instant)


def _unix_seconds(moment: datetime, what: str) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise ValueError(f"{what} must be a datetime with a time zone, got {moment!r}")
    return floor(moment.timestamp())


def find_zone(zone: str | ZoneInfo | fixed_offset) -> tzinfo:
    if isinstance(zone, ZoneInfo | fixed_offset):
        return zone
    if not isinstance(zone, str):
        raise TypeError(f"timezone must be a name, a ZoneInfo or a datetime.timezone, got {zone!r}")
    try:
        return UTC if zone == "UTC" else ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(
            f"unknown time zone {zone!r}: give an IANA name such as 'Europe/Madrid' "
            "(a system with no zone database needs the tzdata package)"
        ) from None


class FileTickWatermark:
    """A file that holds one RFC 3339 time. Its folder is created if need be.

    Args:
        path: The file. Give each process its own, since the last writer wins.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    def __repr__(self) -> str:
        return f"FileTickWatermark({str(self.path)!r})"

    async def read(self) -> datetime | None:
        """``None`` if there is no file. Cancellation waits for a read that has begun."""
        try:
            return await trio.to_thread.run_sync(self._read)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise AmbientError(
                "agent.ambient.watermark_unreadable",
                f"cannot read the watermark {str(self.path)!r}: {error}",
            ) from error

    async def write(self, cursor: datetime) -> None:
        """If cancelled, nothing was written: a write that has begun finishes, and returns."""
        if cursor.utcoffset() is None:
            raise ValueError(f"a cursor needs a time zone, got {cursor.isoformat()}")
        try:
            await trio.to_thread.run_sync(self._replace, cursor.astimezone(UTC).isoformat())
        except OSError as error:
            raise AmbientError(
                "agent.ambient.watermark_write_failed",
                f"cannot write the watermark {str(self.path)!r}: {error}",
            ) from error

    def _read(self) -> datetime:
        with self.path.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_FILE).strip()
        cursor = datetime.fromisoformat(text.upper())
        if cursor.utcoffset() is None:
            raise ValueError(f"{text!r} has no UTC offset")
        return cursor

    def _replace(self, text: str) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        sibling = self.path.with_name(f".{self.path.name}.{secrets.token_hex(8)}.tmp")
        try:
            with sibling.open("x", encoding="ascii") as file:
                file.write(text + "\n")
                file.flush()
                os.fsync(file.fileno())
            sibling.replace(self.path)
        finally:
            sibling.unlink(missing_ok=True)
        if os.name == "posix":  # the rename is durable only once its folder is
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
