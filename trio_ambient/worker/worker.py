"""One ``AmbientAgent.run``: its tree of tasks, and the order in which a drain takes that down."""

import contextvars
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

import attrs
import trio

from .._nursery import open_plain_nursery
from ..agents.metering import current_meter, runtime_retries
from ..errors import AmbientError
from ..queue.classifier import Classifier
from ..queue.interface import Consumer, ConsumerTerms, Queue, Sender
from ..queue.statistics import Counters
from ..run.asking import OnApproval, on_question
from ..run.defaults import generates_defaults
from ..run.follow_ups import wait_for_room
from ..run.handle import HandleTerms
from ..run.host import Host
from ..run.intake import Intake
from ..run.outputs import Outputs
from ..run.parts import active_part, listeners
from ..run.retry import Retry
from ..sources.channel import ChannelSource
from ..sources.source import FLUSH_SECONDS, EventSource, run_until_intake_closes
from .attempts import Attempts, RunWrapper, Work
from .dead_letters import OnDead, Reporter
from .dispatcher import Dispatcher, Gate
from .metering import RunMeter

logger = logging.getLogger("trio_ambient.runtime")


@attrs.frozen(kw_only=True)
class Settings:
    """What an ambient agent gives each of its workers."""

    owner: object
    name: str
    sources: Sequence[EventSource]
    ticker: EventSource  # delivers the ticks of `ambient.schedules`
    work: Work | None
    classifier: Classifier
    slots: int | trio.CapacityLimiter
    timeout: float | None
    retry: Retry | None
    intake_only: bool
    on_approval: OnApproval | None
    handle_terms: HandleTerms
    on_dead: OnDead | None = None
    # These can be set before a worker starts, and so outlive it.
    wrappers: list[RunWrapper] = attrs.Factory(list)
    monitors: list[Callable[[], Awaitable[object]]] = attrs.Factory(list)  # they run until a drain
    outputs: Outputs = attrs.Factory(Outputs)
    gate: Gate = attrs.Factory(Gate)

    def terms(self, counters: Counters) -> ConsumerTerms:
        flow = attrs.evolve(self.classifier.flow, reports_dead=self.on_dead is not None)
        return ConsumerTerms(
            classifier=attrs.evolve(self.classifier, flow=flow),
            counters=counters,
            max_attempts=self.retry.attempts if self.retry else None,
            intake_only=self.intake_only,
        )


class _Feed(NamedTuple):
    """A source, its way into the queue, and the scope that stops it alone."""

    source: EventSource
    intake: Intake
    scope: trio.CancelScope

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        with self.scope:
            await run_until_intake_closes(self.source, self.intake, task_status=task_status)


class Worker:
    """Runs the sources and the dispatcher on one queue.

    A drain has two steps, which usually come together. ``drain`` shuts the outside world out.
    ``close`` then also shuts out other ambient agents' runs, which hand work over by ``submit`` or
    through a channel.
    """

    def __init__(
        self, settings: Settings, queue: Queue, consumer: Consumer, terms: ConsumerTerms
    ) -> None:
        intake = partial(Intake, queue, consumer, terms, handle_terms=settings.handle_terms)

        def feed(source: EventSource) -> _Feed:
            sender = Sender(can_refuse=source.can_refuse)
            deliver = intake(
                sender,
                source.rerun_failed,
                refuses_misfits=source.can_refuse and source is not settings.ticker,
                has_new_payloads=source._has_new_payloads,
            )
            return _Feed(source, deliver, trio.CancelScope())

        self.consumer = consumer
        self.submissions = intake(Sender())
        self.hand_overs = intake(Sender(while_full=wait_for_room))
        self.host = Host(
            name=settings.name,
            owner=settings.owner,
            queue=queue,
            consumer=consumer,
            outputs=settings.outputs,
            follow_ups=intake(Sender(is_own_run=True)),
            on_approval=settings.on_approval,
            payload_type=terms.classifier.payload,
            generates_defaults=generates_defaults(terms.classifier.payload),
            handle_terms=settings.handle_terms,
        )
        self.draining = self.host.draining
        self._gate = settings.gate
        self._monitors = settings.monitors
        self._is_durable = queue.durable
        self._feeds = list(map(feed, settings.sources))
        self._ticker = feed(settings.ticker)  # it never ends, so it must not keep `run` going
        self._channels = [each for each in settings.sources if isinstance(each, ChannelSource)]
        self._outside = [f for f in (*self._feeds, self._ticker) if f.source not in self._channels]
        self._dispatcher = None if terms.intake_only else self._make_dispatcher(settings, terms)
        self._reporter = None if settings.on_dead is None else Reporter(consumer, settings.on_dead)
        self._until_drain_deadline = trio.CancelScope()
        self.closed = trio.Event()
        self._started = False

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        with self._until_drain_deadline:
            async with open_plain_nursery() as nursery:
                if self._dispatcher is not None:
                    nursery.start_soon(self._work, self._dispatcher)
                await self._run_sources(task_status)
                self.consumer.finish()
        if self._until_drain_deadline.cancelled_caught:
            logger.warning("the drain's deadline passed: cancelled what was left")

    def drain(self, deadline: float) -> None:
        scope = self._until_drain_deadline
        scope.deadline = min(scope.deadline, deadline)
        self.host.start_draining()
        self._shut_out(self.submissions, self._outside)
        self._gate.open()
        if self._is_durable and self._dispatcher is not None:
            self._dispatcher.look_again()

    def close(self) -> None:
        self.closed.set()
        self._shut_out(self.hand_overs, self._feeds)

    def is_busy(self) -> bool:
        """Whether it may still hand another worker something."""
        return self.consumer.is_busy() or not all(each._is_idle() for each in self._channels)

    async def _work(self, dispatcher: Dispatcher) -> None:
        if self._reporter is None:
            await dispatcher.run()
            return
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._reporter.run, name="ambient on_dead")
            await dispatcher.run()
            self._reporter.finish()

    def _make_dispatcher(self, settings: Settings, terms: ConsumerTerms) -> Dispatcher:
        if settings.work is None:
            raise AmbientError(
                "agent.ambient.no_handler",
                "this ambient agent would never run anything: pass "
                "`invoker=Runner(agent, app_name=...)` or `handler=an_async_function`",
            )
        attempts = Attempts(
            host=self.host,
            work=settings.work,
            classifier=terms.classifier,
            timeout=settings.timeout,
            retry=settings.retry,
            wrappers=settings.wrappers,
            counters=terms.counters,
        )
        context = contextvars.copy_context()
        context.run(current_meter.set, RunMeter(terms.classifier.flow))
        # This worker may itself have been started inside a run.
        context.run(active_part.set, None)
        context.run(listeners.set, ())
        context.run(on_question.set, None)
        context.run(runtime_retries.set, (terms.max_attempts or 1) > 1)
        return Dispatcher(self.consumer, settings.slots, settings.gate, attempts, context)

    def _shut_out(self, submitters: Intake, feeds: Sequence[_Feed]) -> None:
        # A store keeps what is submitted for the next start, so it never refuses that.
        submitters.sender.closed = not self._is_durable
        for feed in feeds:
            feed.intake.sender.closed = True
        self.consumer.drain(self._until_drain_deadline.deadline)

    async def _run_sources(self, task_status: trio.TaskStatus[None]) -> None:
        """Run the sources until all have ended, or a drain has stopped them."""
        try:
            async with trio.open_nursery() as supervisor:
                supervisor.start_soon(self._stop_sources_on_drain, supervisor.cancel_scope)
                supervisor.start_soon(self._ticker.run, name="schedules")
                for monitor in self._monitors:
                    supervisor.start_soon(monitor)
                async with trio.open_nursery() as sources:
                    for feed in () if self.draining.is_set() else self._feeds:
                        await sources.start(feed.run, name=f"source {feed.source.name}")
                    self._started = True
                    task_status.started()
                if self._feeds and not self.draining.is_set():
                    supervisor.cancel_scope.cancel()
        finally:
            for feed in self._feeds:
                feed.intake.sender.closed = True
            if not self._started and self.draining.is_set():
                task_status.started()  # a drain during start-up is no error for our starter

    async def _stop_sources_on_drain(self, sources: trio.CancelScope) -> None:
        await self.draining.wait()
        with trio.move_on_after(FLUSH_SECONDS):
            for feed in self._feeds:
                await feed.intake.flush()
                await feed.source.flush()
        if self._started and not self.closed.is_set():
            for feed in self._outside:
                feed.scope.cancel()
            await self.closed.wait()
        sources.cancel()


async def wait_until_all_are_idle(workers: Sequence[Worker], halfway: float) -> None:
    """Return at a moment when no draining worker has anything that it could hand to another."""

    def review() -> None:
        busy = [worker for worker in workers if worker.is_busy()]
        if not busy:
            nursery.cancel_scope.cancel()
        elif len(busy) == 1 and trio.current_time() >= halfway and not busy[0].closed.is_set():
            # All others are idle, so none can hand this one more work. Close its intake, or a
            # channel that never runs dry would keep it busy until the deadline.
            busy[0].close()

    async def review_after_each(change: Callable[[], Awaitable[None]]) -> None:
        while True:
            review()
            await change()

    async with trio.open_nursery() as nursery:
        for worker in workers:
            nursery.start_soon(review_after_each, worker.consumer.wait_for_change)
            for channel in worker._channels:
                nursery.start_soon(review_after_each, channel._ran_dry.park)
        await trio.sleep_until(halfway)
        review()
