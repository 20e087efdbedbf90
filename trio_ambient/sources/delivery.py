"""The call by which a source hands over a trigger."""

import json
import logging
from collections.abc import Awaitable, Callable
from typing import Protocol

import attrs
import trio

from ..errors import AmbientError
from ..events import TriggerEvent
from ..run.handle import RunHandle
from ..run.intake import Intake
from ..values import NotAValue, to_json

logger = logging.getLogger("trio_ambient.triggers")

Commit = Callable[[], Awaitable[object]]


class Deliver(Protocol):
    """The function that a source's ``run`` is given, and awaits with each trigger."""

    async def __call__(
        self, trigger: TriggerEvent, *, commit: Commit | None = None
    ) -> RunHandle | None:
        """Return once ``trigger`` is accepted, or found to be a duplicate or filtered out.

        It gives the run's handle, or ``None`` under ``subscribe()``, where there are no runs.

        Waits while the queue is full, and raises ``IntakeClosed`` once draining. If cancelled,
        it did not accept the trigger; with a store it may have, and the id absorbs a repeat.

        ``commit`` is where the source records its progress. In memory it is awaited just before
        acceptance (at most once), and with a store just after (at least once).
        """


async def deliver_or_skip(
    deliver: Deliver, trigger: TriggerEvent, commit: Commit | None = None
) -> RunHandle | None:
    """For a source that has no sender to refuse.

    A store gets a value such as a ``datetime`` as JSON. A trigger that it can never take is logged,
    so that it holds up no other.
    """
    try:
        return await deliver(trigger, commit=commit)
    except AmbientError as error:
        if error.code != "store.not_json":
            raise
    try:
        as_json = attrs.evolve(trigger, payload=json.loads(to_json(trigger.payload)))
        return await deliver(as_json, commit=commit)
    except (NotAValue, AmbientError) as error:
        if isinstance(error, AmbientError) and error.code != "store.not_json":
            raise
        logger.error("%r skips trigger %r: %s", trigger.source, trigger.id, error)
        return None


def with_enqueue_timeout(deliver: Deliver, seconds: float) -> Deliver:
    """``deliver``, which raises ``trio.TooSlowError`` once it has waited this long.

    An ambient agent's own opens the cancel scope only if it must wait. That saves a webhook a tenth
    of its time.
    """
    if isinstance(deliver, Intake):
        deliver.sender.timeout = seconds
        return deliver

    async def deliver_in_time(trigger: TriggerEvent, **options: Commit | None) -> RunHandle | None:
        with trio.fail_after(seconds):
            return await deliver(trigger, **options)

    return deliver_in_time
