"""One ``AmbientAgent.run``: the task tree, and the order in which a drain takes it down."""

import logging
from collections.abc import Sequence

import attrs
import trio

from .._nursery import open_plain_nursery
from ..queue.interface import Backlog
from ..sources.channel import ChannelSource
from ..sources.source import FLUSH_SECONDS, EventSource, run_until_intake_closes
from .dispatcher import Dispatcher
from .intake import Intake

logger = logging.getLogger("trio_ambient.runtime")


@attrs.frozen
class Feed:
    """A source, its way into the queue, and the scope that stops it alone."""

    source: EventSource
    intake: Intake
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        with self.scope:
            await run_until_intake_closes(self.source, self.intake.deliver, task_status=task_status)


class Lifetime:
    """A drain has two steps, which usually come together.

    ``drain`` shuts the outside world out. ``close`` then also shuts out other ambient agents' runs,
    which hand work over by ``submit`` or through a channel.
    """

    def __init__(
        self,
        feeds: Sequence[Feed],
        ticker: Feed,
        submissions: Intake,
        hand_overs: Intake,
        backlog: Backlog,
        dispatcher: Dispatcher | None,
    ) -> None:
        self.submissions = submissions
        self.hand_overs = hand_overs
        self.backlog = backlog
        self._feeds = feeds
        self._outside = [feed for feed in feeds if not isinstance(feed.source, ChannelSource)]
        self._outside.append(ticker)
        self._ticker = ticker  # for `schedules`. It never ends, so it must not keep `run` going
        self._dispatcher = dispatcher
        self._until_drain_deadline = trio.CancelScope()
        self._closed = trio.Event()
        self.started = False
        self.draining = trio.Event()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with self.backlog.serving():
            with self._until_drain_deadline:
                async with open_plain_nursery() as nursery:
                    if self._dispatcher is not None:
                        nursery.start_soon(self._dispatcher.run)
                    await self._run_sources(task_status)
                    self.backlog.finish()
            if self._until_drain_deadline.cancelled_caught:
                logger.warning("the drain's deadline passed: cancelled what was left")

    def drain(self, deadline: float) -> None:
        scope = self._until_drain_deadline
        scope.deadline = min(scope.deadline, deadline)
        self.draining.set()
        self._shut_out([self.submissions], self._outside)
        if self.backlog.durable and self._dispatcher is not None:
            self._dispatcher.stop_claiming()  # what waits is safe where it is

    def close(self) -> None:
        self._closed.set()
        self._shut_out([self.hand_overs], self._feeds)

    def _shut_out(self, submitters: list[Intake], feeds: Sequence[Feed]) -> None:
        # A store keeps what is submitted for the next start, so it never refuses.
        for intake in (*([] if self.backlog.durable else submitters), *(f.intake for f in feeds)):
            intake.sender.closed = True
        self.backlog.drain(self._until_drain_deadline.deadline)

    async def _run_sources(self, task_status: trio.TaskStatus[None]) -> None:
        """Run the sources until all have ended, or a drain has stopped them."""
        try:
            async with trio.open_nursery() as supervisor:
                supervisor.start_soon(self._stop_sources_on_drain, supervisor.cancel_scope)
                supervisor.start_soon(self._ticker.run, name="schedules")
                async with trio.open_nursery() as sources:
                    for feed in () if self.draining.is_set() else self._feeds:
                        await sources.start(feed.run, name=f"source {feed.source.name}")
                    self.started = True
                    task_status.started()
                if self._feeds and not self.draining.is_set():
                    supervisor.cancel_scope.cancel()
        finally:
            for feed in self._feeds:
                feed.intake.sender.closed = True
            if not self.started and self.draining.is_set():
                task_status.started()  # a drain during start-up is no error for our starter

    async def _stop_sources_on_drain(self, sources: trio.CancelScope) -> None:
        await self.draining.wait()
        with trio.move_on_after(FLUSH_SECONDS):
            for feed in self._feeds:
                await feed.intake.flush()
                await feed.source.flush()
        if self.started and not self._closed.is_set():
            for feed in self._outside:
                feed.scope.cancel()
            await self._closed.wait()
        sources.cancel()
