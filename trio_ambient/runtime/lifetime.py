"""One ``AmbientAgent.run``: the task tree, and the order in which a drain takes it down."""

import logging
from collections.abc import Sequence
from functools import partial

import trio

from .._nursery import open_plain_nursery
from ..triggers.source import FLUSH_SECONDS, EventSource, run_until_intake_closes
from .dispatcher import Dispatcher
from .intake import Intake
from .queue import Backlog

logger = logging.getLogger("trio_ambient.runtime")


class Lifetime:
    def __init__(
        self,
        sources: Sequence[tuple[EventSource, Intake]],
        backlog: Backlog,
        dispatcher: Dispatcher | None,
    ) -> None:
        self._sources = sources
        self._backlog = backlog
        self._dispatcher = dispatcher
        self._until_drain_deadline = trio.CancelScope()
        self.draining = trio.Event()
        self.ended = trio.Event()

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        async with self._backlog.serving():
            with self._until_drain_deadline:
                async with open_plain_nursery() as nursery:
                    if self._dispatcher is not None:
                        nursery.start_soon(self._dispatcher.run)
                    await self._watch(task_status)
                    self._backlog.finish()
            if self._until_drain_deadline.cancelled_caught:
                logger.warning("the drain's deadline passed: cancelled what was left")

    def drain(self, timeout: float) -> None:
        scope = self._until_drain_deadline
        scope.deadline = min(scope.deadline, trio.current_time() + timeout)
        if self.draining.is_set():
            return
        self.draining.set()
        for _, intake in self._sources:
            intake.closed = True
        self._backlog.drain()
        if self._backlog.durable and self._dispatcher is not None:
            self._dispatcher.stop_claiming()  # what waits is safe where it is

    async def _watch(self, task_status: trio.TaskStatus[None]) -> None:
        """Run the sources until all have ended, or a drain has stopped them."""
        started = False
        try:
            async with trio.open_nursery() as supervisor:
                supervisor.start_soon(self._stop_sources_on_drain, supervisor.cancel_scope)
                async with trio.open_nursery() as sources:
                    for source, intake in self._sources:
                        watch = partial(run_until_intake_closes, source, intake.deliver)
                        await sources.start(watch, name=f"source {source.name}")
                    started = True
                    task_status.started()
                if self._sources:
                    supervisor.cancel_scope.cancel()
        finally:
            for _, intake in self._sources:
                intake.closed = True
            if not started and self.draining.is_set():
                task_status.started()  # a drain during start-up is no error for our starter

    async def _stop_sources_on_drain(self, sources: trio.CancelScope) -> None:
        await self.draining.wait()
        with trio.move_on_after(FLUSH_SECONDS):
            for source, intake in self._sources:
                await intake.flush()
                await source.flush()
        sources.cancel()
