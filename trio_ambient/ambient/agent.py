"""``AmbientAgent``: sources, a queue and an agent, under one owner."""

import enum
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from datetime import datetime
from typing import Any, NamedTuple, Self, Unpack

import trio

from ..agents import Agent, AgentInvoker, Runner
from ..errors import AmbientError, IntakeClosed
from ..events import TriggerEvent
from ..inspector import Inspector
from ..queue.admission import PendingLimits
from ..queue.classifier import Classifier
from ..queue.flow import Batch, Flow, Tenants, Throttle, WhenBusy
from ..queue.interface import Backlog
from ..queue.memory.backlog import MemoryBacklog
from ..queue.records import check_limit
from ..queue.statistics import Counters, Statistics
from ..run.approval import Approval
from ..run.handle import NoRuns, QueueDirectory, RunHandle
from ..run.outputs import RunOutput
from ..run.retry import Retry
from ..run.run import current_run, running_host, submission_to
from ..sources.cron import CronTrigger, Schedules
from ..sources.cron.schedules import MemorySchedules
from ..stores import StoreQueue
from ..usage import Budget
from ..worker.asking import OnApproval
from ..worker.attempt import RunWrapper
from ..worker.handlers import Work, handler_work
from ..worker.invocation import Invocations
from ..worker.lifetime import Lifetime
from ..worker.turns import (
    KeyFunction,
    Prompt,
    RunnerTriggerConfig,
    TriggerSessionPolicy,
    source_and_payload,
)
from . import options as checks
from .options import MAX_PENDING, MAX_PENDING_BYTES, MAX_REMEMBERED, Options, Sources
from .plan import Plan
from .queue_names import code_of, working_on
from .storage import QueueSourceStorage, Storage, StoreOrLocation

logger = logging.getLogger("trio_ambient.runtime")

_DEFAULT_CONFIG = RunnerTriggerConfig("system")


class AmbientStatus(enum.StrEnum):
    """Where an ambient agent is in its life cycle."""

    STOPPED = "stopped"
    RUNNING = "running"
    PAUSED = "paused"
    DRAINING = "draining"


class AmbientAgent:
    """Makes a run of each trigger of its sources. Start with ``from_handler`` or ``from_agent``.

    Args:
        agent: What ``handler`` gets as its second argument. An invoker's own takes its place.
        source: One source of triggers, or several.
        invoker: Gets each trigger as a turn. Usually a ``Runner``.
        config: The user, session and message of each such turn.
        handler: An async function or generator, called as ``handler(trigger, agent)``.
        max_concurrent_triggers: How many runs may be under way, or a limiter to share.
        max_pending: How many runs may wait before senders must.
        max_pending_bytes: How much memory their triggers may take: 128 MiB, or 8 GiB in a store.
        max_remembered: How many triggers' ids the in-memory queue remembers, to spot duplicates.
        timeout: Seconds after which an attempt fails.
        retry: Whether a failed attempt is followed by another, and when.
        queue: A store's queue, in place of the in-memory one.
        accept: A filter: a trigger for which it is false is dropped.
        key: Runs with the same ``str(key(trigger))`` go one at a time, in order.
        when_busy: What becomes of a trigger whose key has a run already.
        debounce: Seconds that a key must be quiet. Only the newest trigger of a burst runs.
        max_debounce: The longest that a burst waits: by default, ten times ``debounce``.
        version: Tells which of two triggers is newer, where one displaces the other.
        throttle: A limit on how often attempts start.
        batch: Gathers a key's triggers into one run.
        priority: Gives a trigger's head start in seconds, which may be negative.
        tenants: Makes tenants take turns, each within its own limits.
        budget: A limit on what model requests may spend.
        on_approval: An async function that tells someone of each approval, at least once.
        intake_only: Put triggers in the store's queue, and leave them to other processes.
        name: The label in logs and metrics. By default, the agent's.
    """

    def __init__(
        self,
        agent: Agent | None,
        source: Sources = (),
        *,
        invoker: AgentInvoker | None = None,
        config: RunnerTriggerConfig = _DEFAULT_CONFIG,
        handler: Callable[[Any, Any], Any] | None = None,
        max_concurrent_triggers: int | trio.CapacityLimiter = 4,
        max_pending: int = MAX_PENDING,
        max_pending_bytes: int | None = None,
        max_remembered: int = MAX_REMEMBERED,
        timeout: float | None = None,
        retry: Retry | None = None,
        queue: StoreQueue | None = None,
        accept: Callable[[TriggerEvent], object] | None = None,
        key: KeyFunction | None = None,
        when_busy: WhenBusy = WhenBusy.QUEUE,
        debounce: float | None = None,
        max_debounce: float | None = None,
        version: Callable[[TriggerEvent], Any] | None = None,
        throttle: Throttle | None = None,
        batch: Batch | None = None,
        priority: Callable[[TriggerEvent], float] | None = None,
        tenants: Tenants | None = None,
        budget: Budget | None = None,
        on_approval: OnApproval | None = None,
        intake_only: bool = False,
        name: str | None = None,
        _factory: "_FactoryOptions | None" = None,
    ) -> None:
        self.agent: Agent | None = getattr(invoker, "agent", None) or agent
        self.name: str = getattr(self.agent, "name", "ambient") if name is None else name
        self.sources = checks.checked_sources(source)
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"name must be a text that is not empty, not {name!r}")
        if invoker is not None and handler is not None:
            raise ValueError("pass `invoker` or `handler`, not both")
        checks.check_bounds(
            max_concurrent_triggers, timeout, max_pending, max_remembered, max_pending_bytes
        )
        checks.check_types(
            retry=(retry, Retry),
            throttle=(throttle, Throttle),
            queue=(queue, StoreQueue),
            batch=(batch, Batch),
            tenants=(tenants, Tenants),
            budget=(budget, Budget),
        )
        if on_approval is not None and not callable(on_approval):
            raise TypeError(f"on_approval must be an async function, not {on_approval!r}")
        store = _factory.store if _factory else None
        self._storage = (
            None if store is None and queue is None else Storage(store, queue, self.name)
        )
        if intake_only and self._storage is None:
            raise ValueError("`intake_only` needs a store's `queue`, or nobody runs the triggers")

        flow = Flow(
            when_busy=when_busy,
            debounce=debounce,
            max_debounce=max_debounce,
            throttle=throttle,
            batch=batch,
            tenants=tenants,
            budget=budget,
        )
        if version is not None and not flow.drops_older_triggers:
            raise ValueError("`version` has no effect without `debounce`, KEEP_LATEST or REPLACE")
        ignored = checks.without_effect(
            has_store=self._storage is not None,
            max_remembered=max_remembered,
            debounce=debounce,
            max_debounce=max_debounce,
        )
        if _factory is not None and ignored:
            raise ValueError(ignored[0])
        # The plain constructor only warns, so that programs which pass these keep working.
        if _factory is None and queue is not None and max_pending != MAX_PENDING:
            ignored.append("`max_pending` has no effect with a `queue`, which has `max_backlog`")
        if handler is not None and config.has_unused_parts():
            ignored.append("with a `handler`, only a session policy in `config` has any effect")
        for problem in ignored:
            logger.warning("%r: %s", self.name, problem)

        work: Work | None = None
        if invoker is not None:
            work = Invocations(invoker, config, retry, max_pending, batch is not None)
        elif handler is not None:
            work = handler_work(handler, () if _factory else (agent,), batch is not None)
        may_answer = invoker is not None and flow.compares_triggers
        classifier = Classifier(
            flow=flow,
            accept=accept,
            key=key,
            session=config.session_policy.session_of,
            tenant=tenants.fn if tenants else None,
            priority=priority,
            version=version,
            is_answer=config.answer_test(batch is not None) if may_answer else None,
        )
        schedules = self._storage.schedules() if self._storage else MemorySchedules()
        self.schedules = Schedules(schedules)
        self.inspector = Inspector(self.name, self._storage, classifier, invoker, config.user_id)
        self._plan = Plan(
            schedules=schedules,
            on_approval=on_approval,
            owner=self,
            name=self.name,
            sources=self.sources,
            work=work,
            classifier=classifier,
            slots=max_concurrent_triggers or 1,
            timeout=timeout,
            retry=retry,
            intake_only=intake_only,
        )
        self._invoker, self._factory = invoker, _factory
        self._code = code_of(handler or self.agent or invoker)
        self._memory_limits = PendingLimits(
            max_pending or 1, max_pending_bytes or MAX_PENDING_BYTES
        )
        self._store_limits = (
            max_pending or 1 if _factory and _factory.has_max_pending else None,
            max_pending_bytes,
        )
        self._max_remembered = max_remembered
        self._directory: QueueDirectory = self._storage or NoRuns()
        self._counters = Counters()
        self._lifetime: Lifetime | None = None
        self._ended: trio.Event | None = None  # set only while `run` is under way
        # The timeout of a drain that was requested before `run` had got going.
        self._early_drain: float | None = None
        self._has_run = False

    @classmethod
    def from_handler(
        cls,
        fn: Callable[[Any], Any],
        sources: Sources = (),
        *,
        store: StoreOrLocation | None = None,
        name: str | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Runs ``await fn(trigger)``. What that returns, any JSON value, is the run's result.

        ``store`` is an open ``Store``, or a location that ``run`` opens and closes. It supplies the
        queue, which has this ``name``, and the watermark or cursor of any source that has none.
        """
        checks.check_names(options, "from_handler")
        if not callable(fn):
            raise TypeError(
                f"fn must be an async function, not {fn!r}: for an agent, use from_agent"
            )
        if name is None:
            name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        handler: Any = fn
        factory = _FactoryOptions(store, "max_pending" in options)
        return cls(None, sources, handler=handler, name=name, _factory=factory, **options)

    @classmethod
    def from_agent(
        cls,
        agent: Agent,
        sources: Sources = (),
        *,
        store: StoreOrLocation | None = None,
        name: str | None = None,
        session: str | KeyFunction | None = None,
        prompt: Prompt = source_and_payload,
        user_id: str = "system",
        **options: Unpack[Options],
    ) -> Self:
        """Gives ``agent`` a turn for each trigger. Its final output, or text, is the run's result.

        ``session`` is ``None`` for one session for each run, a text for one that all share, or a
        function of the trigger. ``prompt`` is the user's message, or a function that gives it.
        ``store`` is as in ``from_handler``, and also keeps the sessions.
        """
        checks.check_names(options, "from_agent")
        if not isinstance(agent, Agent):
            raise TypeError(
                f"agent must be an Agent, not {agent!r}: for a function, use from_handler"
            )
        name = agent.name if name is None else name
        if isinstance(session, str):
            policy = TriggerSessionPolicy.shared(session)
        else:
            policy = TriggerSessionPolicy(session)
        config = RunnerTriggerConfig(user_id, session_policy=policy, prompt=prompt)
        runner, factory = (
            Runner(agent, app_name=name),
            _FactoryOptions(store, "max_pending" in options),
        )
        return cls(
            agent, sources, invoker=runner, config=config, name=name, _factory=factory, **options
        )

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Run until drained, or until the sources have ended and their runs have finished.

        With ``nursery.start``, that call returns once every source is watching. Cancelling stops
        the sources and every run, and waits for their clean-up; runs that wait in memory are
        dropped, counted and logged. A source's failure does the same, and is raised unwrapped.
        """
        if self._ended is not None:
            raise AmbientError("agent.ambient.already_running", f"{self.name!r} is already running")
        ended = self._ended = trio.Event()
        self._counters, self._has_run = Counters(), True
        try:
            async with self._open_backlog() as backlog:
                self._lifetime = self._plan.lifetime(backlog, self._counters, self._queue_name)
                for source in self.sources:
                    source.use_runs(self._queue_name, self.handle)
                if self._early_drain is not None:
                    self.request_drain(self._early_drain)
                async with getattr(self._invoker, "serving", nullcontext)():
                    await self._lifetime.run(task_status)
        finally:
            self._lifetime = self._ended = self._early_drain = None
            self._plan.gate.open()
            self._plan.outputs.close()
            ended.set()

    async def submit(
        self,
        payload: Any,
        *,
        id: str | None = None,
        delay: float | None = None,
        at: datetime | None = None,
        priority: float | None = None,
    ) -> RunHandle:
        """Queue a run: now, in ``delay`` seconds, or ``at`` a time. Waits while the queue is full.

        A repeated ``id`` gives the first run's handle. ``priority`` is a head start in seconds.
        Without a store, raises ``IntakeClosed`` unless the agent is running and not draining.
        If cancelled, it queued nothing; with a store it may have, and an ``id`` absorbs a repeat.
        """
        host, lifetime = running_host(), self._lifetime
        if host is not None and host.owner is self:
            return await current_run().submit(payload, id=id, delay=delay, at=at, priority=priority)
        run, due = submission_to(self._queue_name, payload, id, delay, at, priority)
        if lifetime is not None:
            intake = lifetime.submissions if host is None else lifetime.hand_overs
            if self._storage is None:
                return await intake.submit(run, due)
        elif self._storage is None:
            raise IntakeClosed(message=f"{self.name!r} is not running, and has no store")
        async with self._storage.opened() as store:
            if lifetime is not None:
                return await intake.submit(run, due)
            queue = self._storage.queue_in(store)
            return self.handle(await queue._put(run, due, queue._limits(*self._store_limits)))

    def handle(self, run_id: str) -> RunHandle:
        """An unknown id raises ``run.not_found`` when the handle is used."""
        return RunHandle(run_id, self._directory)

    async def approvals(self, *, limit: int = 50, run_id: str | None = None) -> list[Approval]:
        """The open approvals, oldest first. With ``run_id``, all that this run has asked for.

        Cancelling changes nothing.
        """
        check_limit(limit)
        return await self._directory.approvals(limit, run_id)

    async def approval(self, approval_id: str) -> Approval:
        """Open or not, or else raises ``approval.not_found``. Cancelling changes nothing."""
        return await self._directory.approval(approval_id)

    def take_output(self, buffer_size: int = 64) -> trio.MemoryReceiveChannel[RunOutput]:
        """A channel of what the next ``run`` produces, closed when it ends. Read it or close it."""
        return self._plan.outputs.take(buffer_size)

    def pause(self) -> None:
        """Start no new runs. Intake goes on, up to the queue's bound."""
        if self.status is not AmbientStatus.DRAINING:
            self._plan.gate.paused = True

    def resume(self) -> None:
        """Undo ``pause``."""
        self._plan.gate.open()

    def request_drain(self, timeout: float = 30.0) -> None:
        """Close intake, stop the sources, let work finish, and at ``timeout`` cancel the rest.

        Before the first ``run`` has started, it makes that one return as soon as it does.
        """
        if not timeout >= 0:
            raise ValueError(f"timeout cannot be negative, not {timeout!r}")
        if self._lifetime is not None:
            self._begin_drain(trio.current_time() + timeout)
            self._lifetime.close()
        elif self._ended is not None or not self._has_run:
            self._early_drain = timeout

    async def drain(self, timeout: float = 30.0) -> None:
        """``request_drain``, then wait for ``run`` to end. Cancelling stops only the wait."""
        self.request_drain(timeout)
        # After `start_soon(ambient.run)`, the task may need two scheduler turns to begin.
        for _ in range(2):
            if self._ended is None:
                await trio.lowlevel.checkpoint()
                self.request_drain(timeout)
        if self._ended is not None:
            await self._ended.wait()

    @property
    def status(self) -> AmbientStatus:
        if self._ended is None:
            return AmbientStatus.STOPPED
        if self._lifetime.draining.is_set() if self._lifetime else self._early_drain is not None:
            return AmbientStatus.DRAINING
        return AmbientStatus.PAUSED if self._plan.gate.paused else AmbientStatus.RUNNING

    @property
    def queue_depth(self) -> int:
        """How many runs are pending or suspended. With a store: of all processes, a second ago."""
        return 0 if (lifetime := self._lifetime) is None else lifetime.backlog.depth

    def statistics(self) -> Statistics:
        """Counts for the latest ``run``."""
        return self._counters.snapshot()

    def wrap_runs(self, wrapper: RunWrapper) -> None:
        """Enter ``with wrapper(run):`` around each attempt, in its own task: for tracing."""
        self._plan.wrappers.append(wrapper)

    @property
    def _queue_name(self) -> str:
        return self.name if self._storage is None else self._storage.queue_name

    def _begin_drain(self, deadline: float) -> None:
        if self._lifetime is not None:
            self._lifetime.drain(deadline)
            self._plan.gate.open()

    def _memory_backlog(self, flow: Flow, counters: Counters) -> MemoryBacklog:
        return MemoryBacklog(self.name, flow, counters, self._memory_limits, self._max_remembered)

    @asynccontextmanager
    async def _open_backlog(self) -> AsyncIterator[Backlog]:
        plan, storage = self._plan, self._storage
        if storage is None:
            in_memory = self._memory_backlog(plan.classifier.flow, self._counters)
            self._directory = in_memory.directory
            self.inspector._memory = in_memory.inspection()
            yield in_memory
            return
        async with storage.opened() as store, AsyncExitStack() as stack:
            queue = storage.queue_in(store)
            if not plan.intake_only:
                stack.enter_context(
                    working_on(store, queue.name, self._code, refuse=bool(self._factory))
                )
            for source in self.sources:
                # With `queue=` alone, a cron trigger gets no watermark unless it was given one.
                if storage.supplies_everything or not isinstance(source, CronTrigger):
                    source.use_store(QueueSourceStorage(store, queue))
            if storage.supplies_everything and isinstance(runner := self._invoker, Runner):
                stack.callback(setattr, runner, "sessions", runner.sessions)
                runner.sessions = store.sessions
            limits = queue._limits(*self._store_limits)
            yield queue._backlog(
                plan.classifier, self._counters, limits, plan.retry, storage, plan.intake_only
            )


class _FactoryOptions(NamedTuple):
    """What ``from_handler`` and ``from_agent`` tell the constructor."""

    store: StoreOrLocation | None
    has_max_pending: bool
