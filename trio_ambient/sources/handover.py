"""Delivery for sources that record their progress only after a trigger is accepted."""

import logging
from collections.abc import Iterable

import trio

from ..errors import AmbientError
from ..events import TriggerEvent
from .delivery import Commit, Deliver

logger = logging.getLogger("trio_ambient.triggers")


class Handover:
    """Delivers, then records. A stop between the two causes a repeat.

    Without a store, a trigger that was accepted and recorded can still be dropped from the queue.
    """

    def __init__(self) -> None:
        self._under_way = trio.Lock()

    async def deliver_then_record(
        self, deliver: Deliver, triggers: Iterable[TriggerEvent], record: Commit
    ) -> None:
        """If cancelled, some triggers may be accepted and their progress not recorded."""
        async with self._under_way:
            for trigger in triggers:
                await _deliver_or_skip(deliver, trigger)
            await record()

    async def flush(self) -> None:
        """Wait for the record of what was accepted, so that an orderly stop repeats nothing."""
        async with self._under_way:
            pass


async def _deliver_or_skip(deliver: Deliver, trigger: TriggerEvent) -> None:
    try:
        # The cursor is written after delivery, not in `commit`: the in-memory queue awaits that
        # before acceptance. An empty `commit` still makes `subscribe` wait for its reader, and not
        # fill a buffer.
        await deliver(trigger, commit=_nothing)
    except AmbientError as error:
        if error.code != "store.not_json":
            raise
        logger.error("%r skips trigger %r: %s", trigger.source, trigger.id, error)


async def _nothing() -> None:
    pass
