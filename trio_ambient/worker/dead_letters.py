"""Calls ``on_dead`` for each dead letter, at least once."""

import logging
from collections.abc import Awaitable, Callable

import trio

from .._containment import run_contained
from .._nursery import leaves
from ..queue.interface import Consumer
from ..queue.records import RunRecord

logger = logging.getLogger("trio_ambient.runtime")

OnDead = Callable[[RunRecord], Awaitable[object]]

REPORT_SECONDS = 30.0
_HOLD_SECONDS = 6.0  # other workers keep off for this long, so a kill delays a report by no more
_LONGEST_RETRY = 600.0


class Reporter:
    def __init__(self, consumer: Consumer, on_dead: OnDead) -> None:
        self._consumer = consumer
        self._on_dead = on_dead
        self._waiting = trio.CancelScope()
        self._is_last_round = False

    async def run(self) -> None:
        while True:
            is_last_round = self._is_last_round
            while (record := await self._consumer.take_dead_letter(_HOLD_SECONDS)) is not None:
                await self._report(record)
            if is_last_round:
                return
            with trio.CancelScope() as self._waiting:
                if not self._is_last_round:
                    await self._consumer.wait_for_dead_letter()

    def finish(self) -> None:
        """No more runs will end here: report those that are due, and return."""
        self._is_last_round = True
        self._waiting.cancel()

    async def _report(self, record: RunRecord) -> None:
        consumer = self._consumer

        async def hold() -> None:
            while True:
                await trio.sleep(_HOLD_SECONDS / 3)
                await consumer.put_off_report(record, _HOLD_SECONDS)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(hold)
            is_reported = await self._call(record)
            nursery.cancel_scope.cancel()
        # Try again after the dead letter's age, so that the delay doubles each time.
        died_at = (record.finished_at or record.accepted_at).timestamp()
        backoff = min(max(consumer.epoch + consumer.now() - died_at, 1.0), _LONGEST_RETRY)
        await consumer.put_off_report(record, None if is_reported else backoff)

    async def _call(self, record: RunRecord) -> bool:
        try:
            await run_contained(
                timeout := trio.move_on_after(REPORT_SECONDS), self._on_dead, record
            )
        except BaseException as error:
            if any(isinstance(each, trio.Cancelled | KeyboardInterrupt) for each in leaves(error)):
                raise
            logger.exception("on_dead failed for run %s, and will be called again", record.id)
            return False
        if timeout.cancelled_caught:
            logger.error("on_dead timed out for run %s, and will be called again", record.id)
        return not timeout.cancelled_caught
