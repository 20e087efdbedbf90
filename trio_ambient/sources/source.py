"""``EventSource``: anything that produces triggers."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from .._nursery import open_plain_nursery
from ..errors import IntakeClosed, fit_for_nursery
from ..events import TriggerEvent
from ..run.handle import RunHandle
from .delivery import Deliver
from .storage import SourceStorage
from .subscription import Subscription

FLUSH_SECONDS = 1.0


class EventSource(ABC):
    """Subclass this, set ``name`` and implement ``run``."""

    name: str

    rerun_failed: bool = True
    """Whether delivering a failed trigger's id again asks for another run.

    True suits senders that resend. A schedule sets it false, since every replica delivers
    every tick.
    """

    can_refuse: bool = False
    """Whether the source can tell its sender to try again later, as a webhook does with 429.

    For a tenant that is at its limit, ``deliver`` then raises ``agent.ambient.tenant_full`` instead
    of waiting. It raises ``agent.ambient.queue_full`` if the triggers that wait for room would
    pass ``max_pending_bytes``, and ``ValueError`` for a payload that does not fit ``payload=``.
    """

    _has_new_payloads = False  # nobody else has them, so the queue need not copy them

    @abstractmethod
    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Call ``task_status.started()`` once really watching, then ``deliver`` each trigger.

        Raise set-up errors before ``started``. Return when there will be no more triggers.
        Cancellation is the usual way to stop, and must release everything that was taken.
        """

    def use_store(self, storage: SourceStorage) -> None:  # noqa: B027 - most keep no position
        """Called before each ``run`` of an ambient agent that has a store.

        A source that was given no cursor or watermark can take one from ``storage``.
        """

    def use_runs(self, queue: str, handle: Callable[[str], RunHandle]) -> None:  # noqa: B027
        """Called before each ``run`` of an ambient agent, for a source that looks runs up by id.

        With a store, ``handle`` also finds other queues' runs: compare ``queue`` with the record's.
        """

    async def flush(self) -> None:  # noqa: B027 - most sources owe nothing
        """Wait until senders have the replies that they are owed.

        An orderly stop calls this after closing intake, and cancels ``run`` within a second.
        """

    @asynccontextmanager
    async def subscribe(self) -> AsyncIterator[trio.abc.ReceiveChannel[TriggerEvent]]:
        """Run the source for the length of an ``async with`` block and read its triggers.

        Leaving the block, by any route, stops the source and releases what it held. If the
        source fails, the block is cancelled and the error is raised, unwrapped.
        """
        with Subscription(self.name) as subscription:
            async with open_plain_nursery() as nursery:
                await nursery.start(self._feed, subscription)
                yield subscription
                subscription.end()
                with trio.move_on_after(FLUSH_SECONDS):
                    await self.flush()
                nursery.cancel_scope.cancel()

    async def _feed(
        self, subscription: Subscription, *, task_status: trio.TaskStatus[None]
    ) -> None:
        await run_until_intake_closes(self, subscription.deliver, task_status=task_status)
        subscription.end()


async def run_until_intake_closes(
    source: EventSource, deliver: Deliver, *, task_status: trio.TaskStatus[None]
) -> None:
    """A source need not catch ``IntakeClosed``: it is a request to stop, not a failure."""
    try:
        try:
            await source.run(deliver, task_status=task_status)
        except* IntakeClosed:
            pass
    except Exception as error:
        if (stand_in := fit_for_nursery(error)) is not error:
            raise stand_in from error
        raise
