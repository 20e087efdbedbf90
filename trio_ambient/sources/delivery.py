"""The call by which a source hands over a trigger."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from ..errors import AmbientError
from ..events import TriggerEvent
from ..queue.payloads import Unreadable
from ..run.handle import RunHandle
from ..run.intake import Intake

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


async def deliver_or_dead_letter(
    deliver: Deliver, trigger: TriggerEvent, commit: Commit | None = None
) -> RunHandle | None:
    """For a source that has no sender to refuse.

    A trigger that a store can never take becomes a dead letter that says why.
    """
    try:
        return await deliver(trigger, commit=commit)
    except AmbientError as error:
        if error.code != "store.not_json":
            raise
        why = error.message
    stand_in = Unreadable(trigger.source, why, id=str(trigger.id), received_at=trigger.received_at)
    return await deliver(stand_in, commit=commit)


def tenant_of(deliver: Deliver, trigger: TriggerEvent) -> tuple[str, str] | None:
    return deliver.tenant_of(trigger) if isinstance(deliver, Intake) else None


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
