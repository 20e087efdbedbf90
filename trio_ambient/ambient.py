"""``AmbientAgent``: sources, a queue and an agent, under one owner."""

import enum
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager, nullcontext
from datetime import datetime, timedelta
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import trio

from . import options as checks
from ._callbacks import check_not_async
from .agents import Agent, AgentInvoker, Runner
from .errors import AmbientError
from .events import TriggerEvent
from .inspector import Inspector
from .options import MAX_PENDING, MAX_PENDING_BYTES, MAX_REMEMBERED, Options, Sources
from .queue.admission import PendingLimits
from .queue.classifier import Classifier
from .queue.flow import Batch, Flow, Tenants, Throttle, WhenBusy
from .queue.interface import Due, Queue
from .queue.memory.queue import MemoryQueue
from .queue.records import check_limit
from .queue.signals import checked_signal
from .queue.states import RunState
from .queue.statistics import Counters, Statistics
from .run.approval import Approval, as_approval
from .run.asking import OnApproval
from .run.children import Target
from .run.follow_ups import put_once, put_unclassified, run_to_submit
from .run.handle import HandleTerms, RunHandle, on_terms
from .run.intake import Intake, checked_due, put_all
from .run.outputs import RunOutput
from .run.parts import run_under_way
from .run.retry import Retry
from .run.signals import send_signal
from .sessions.users import DEFAULT_USER
from .sources.cron import CronTrigger, Schedules
from .sources.cron.schedules import MemorySchedules, ScheduleTable
from .sources.cron.ticker import Ticker
from .stores import StoreQueue
from .stores.queue_names import code_of, working_on
from .stores.store import QueueStorage, StoreOrLocation, queue_of
from .usage import Budget
from .values import check_kind, in_seconds, in_seconds_if_any
from .worker.attempts import RunWrapper, Work
from .worker.dead_letters import OnDead
from .worker.metering import spending_from
from .worker.turns import (
    Invocations,
    KeyFunction,
    Prompt,
    RunnerTriggerConfig,
    TriggerSessionPolicy,
    handler_work,
    result_type_of,
    source_and_payload,
)
from .worker.worker import Settings, Worker, wait_until_all_are_idle

if TYPE_CHECKING:
    import typing_extensions
    from typing_extensions import TypeForm

    Payload = typing_extensions.TypeVar("Payload", default=Any)
else:
    Payload = TypeVar("Payload")

Handler = (
    Callable[[TriggerEvent[Payload]], Any] | Callable[[tuple[TriggerEvent[Payload], ...]], Any]
)

_DEFAULT_CONFIG = RunnerTriggerConfig(DEFAULT_USER)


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
        payload: The class, or union of classes, that every payload must fit. The handler and the
            functions below are given an instance of it.
        max_concurrent_triggers: How many runs may be under way, or a limiter to share.
        max_pending: How many runs may wait before senders must: 256 in memory. A store's queue has
            its ``max_backlog`` as well.
        max_pending_bytes: How much memory their triggers may take: 128 MiB, or 8 GiB in a store.
        max_remembered: How many triggers' ids the in-memory queue remembers, to spot duplicates.
        timeout: Seconds after which an attempt fails.
        retry: Whether a failed attempt is followed by another, and when.
        store: An open ``Store``, or a location that is opened whenever it is needed. It keeps the
            queue, and the sessions and sources' positions that were given no other place.
        queue: Like ``store``, for a queue with a name, ``lease`` or ``max_backlog`` of its own.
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
        on_dead: An async function that is given each dead letter's record, at least once.
        signal: Gives the name of the signal that a trigger is, or ``None`` if it starts a run.
        intake_only: Put triggers in the store's queue, and leave them to other processes.
        name: The queue's name, and the label in logs and metrics. By default, the agent's.
    """

    def __init__(
        self,
        agent: Agent | None,
        source: Sources = (),
        *,
        invoker: AgentInvoker | None = None,
        config: RunnerTriggerConfig = _DEFAULT_CONFIG,
        handler: Callable[[Any, Any], Any] | None = None,
        payload: Any = None,
        max_concurrent_triggers: int | trio.CapacityLimiter = 4,
        max_pending: int | None = None,
        max_pending_bytes: int | None = None,
        max_remembered: int = MAX_REMEMBERED,
        timeout: float | timedelta | None = None,
        retry: Retry | None = None,
        store: StoreOrLocation | None = None,
        queue: StoreQueue | None = None,
        accept: Callable[[TriggerEvent], object] | None = None,
        key: KeyFunction | None = None,
        when_busy: WhenBusy = WhenBusy.QUEUE,
        debounce: float | timedelta | None = None,
        max_debounce: float | timedelta | None = None,
        version: Callable[[TriggerEvent], Any] | None = None,
        throttle: Throttle | None = None,
        batch: Batch | None = None,
        priority: Callable[[TriggerEvent], float | timedelta] | None = None,
        tenants: Tenants | None = None,
        budget: Budget | None = None,
        on_approval: OnApproval | None = None,
        on_dead: OnDead | None = None,
        signal: Callable[[TriggerEvent], str | None] | None = None,
        intake_only: bool = False,
        name: str | None = None,
    ) -> None:
        self.agent: Agent | None = getattr(invoker, "agent", None) or agent
        self.name: str = getattr(self.agent, "name", "ambient") if name is None else name
        self.sources = checks.checked_sources(source)
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"name must be a text that is not empty, not {name!r}")
        if invoker is not None and handler is not None:
            raise ValueError("pass `invoker` or `handler`, not both")
        if payload not in (None, Any):
            check_kind(payload, "payload")
        timeout = in_seconds_if_any(timeout)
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
        checks.check_callbacks(on_approval=on_approval, on_dead=on_dead)
        flow = Flow(
            when_busy=when_busy,
            debounce=debounce,
            max_debounce=max_debounce,
            throttle=throttle,
            batch=batch,
            tenants=tenants,
            budget=budget,
        )
        has_store = store is not None or queue is not None
        checks.refuse_what_has_no_effect(
            {
                "`intake_only` needs a `store` or a `queue`, or nobody runs the triggers": (
                    intake_only and not has_store
                ),
                "`version` has no effect without `debounce`, KEEP_LATEST or REPLACE": (
                    version is not None and not flow.drops_older_triggers
                ),
                "`max_remembered` has no effect with a store, which keeps ids for `retention`": (
                    has_store and max_remembered != MAX_REMEMBERED
                ),
                "`max_debounce` has no effect without `debounce`": (
                    max_debounce is not None and not debounce
                ),
                "with a `handler`, only a session policy in `config` has any effect": (
                    handler is not None and config.has_unused_parts()
                ),
            }
        )

        self._queue: Queue
        schedules: ScheduleTable
        most = None if max_pending is None else max_pending or 1
        if has_store:
            self._queue = queue_of(store, queue, self.name)._bounded(most, max_pending_bytes)
            if handler is not None and name is None and queue is None and self.agent is None:
                self._queue = self._queue._named_after(handler)
            if invoker is not None:
                self._queue = self._queue._with_sessions_of(getattr(invoker, "app_name", self.name))
            self._queue = self._queue._with_tenants(tenants is not None)
            schedules = self._queue._schedule_table()
        else:
            limits = PendingLimits(most or MAX_PENDING, max_pending_bytes or MAX_PENDING_BYTES)
            self._queue = MemoryQueue(self.name, limits, max_remembered)
            schedules = MemorySchedules()

        work: Work | None = None
        if invoker is not None:
            work = Invocations(invoker, config, retry, most or MAX_PENDING, batch is not None)
        elif handler is not None:
            work = handler_work(handler, agent, batch is not None)
        may_answer = invoker is not None and flow.compares_triggers
        classifier = Classifier(
            flow=flow,
            payload=Any if payload is None else payload,
            accept=accept,
            key=key,
            session=config.session_policy.session_of,
            tenant=tenants.fn if tenants else None,
            user_id=None if invoker is None else config.user_of,
            priority=priority,
            version=version,
            signal=signal,
            has_sessions=invoker is not None,
            has_users=callable(config.user_id),
            is_answer=config.answer_test(batch is not None) if may_answer else None,
        )
        self.schedules = Schedules(schedules)
        self.inspector = Inspector(self._queue, budget, invoker, config, tenants is not None)
        result_type = Any if handler is None else result_type_of(handler)
        self._settings = Settings(
            owner=self,
            name=self.name,
            sources=self.sources,
            ticker=Ticker(schedules),
            work=work,
            classifier=classifier,
            slots=max_concurrent_triggers or 1,
            timeout=timeout,
            retry=retry,
            intake_only=intake_only,
            on_approval=on_approval,
            on_dead=on_dead,
            handle_terms=HandleTerms(result_type, self.inspector._events_from),
        )
        self._target = Target(self._queue, classifier.payload, result_type)
        self._invoker = invoker
        self._code = code_of(handler or self.agent or invoker)
        self._counters = Counters()
        self._worker: Worker | None = None
        self._ended: trio.Event | None = None  # set from the call of `run` to its end
        self._is_running = self._has_run = False
        # The timeout of a drain that was requested before there was a worker to tell.
        self._early_drain: float | None = None

    @classmethod
    def from_handler(
        cls,
        fn: Handler[Payload],
        sources: Sources = (),
        *,
        payload: "TypeForm[Payload]" = Any,
        store: StoreOrLocation | None = None,
        name: str | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """Runs ``await fn(trigger)``. What that returns, any value, is the run's result.

        ``store`` is an open ``Store``, or a location that ``run`` opens and closes. It supplies the
        queue, which has this ``name``, and the watermark or cursor of any source that has none.
        """
        checks.check_names(options, "from_handler")
        if not callable(fn):
            raise TypeError(
                f"fn must be an async function, not {fn!r}: for an agent, use from_agent"
            )
        if is_unnamed := name is None:
            name = getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__)
        handler = wraps(fn)(lambda trigger, agent: fn(trigger))
        ambient = cls(
            None, sources, handler=handler, payload=payload, store=store, name=name, **options
        )
        if is_unnamed and isinstance(ambient._queue, StoreQueue) and options.get("queue") is None:
            ambient._queue = ambient._queue._named_after(fn)
        return ambient

    @classmethod
    def from_agent(
        cls,
        agent: Agent | AgentInvoker,
        sources: Sources = (),
        *,
        payload: Any = None,
        store: StoreOrLocation | None = None,
        name: str | None = None,
        session: str | KeyFunction | None = None,
        prompt: Prompt = source_and_payload,
        user_id: str | KeyFunction = DEFAULT_USER,
        **options: Unpack[Options],
    ) -> Self:
        """Gives ``agent`` a turn for each trigger. Its final output, or text, is the run's result.

        ``agent`` may also be an ``AgentInvoker``, such as ``AdkInvoker`` for another framework's.
        ``session`` is ``None`` for one session for each run, a text for one that all share, or a
        function of the trigger. ``prompt`` is the user's message, or a function that gives it.
        ``user_id`` owns the session and its ``user:`` state: a text, or a function of the trigger.
        ``store`` is as in ``from_handler``, and also keeps the sessions.
        """
        checks.check_names(options, "from_agent")
        if isinstance(agent, Agent):
            agent = Runner(agent, app_name=agent.name if name is None else name)
        elif not hasattr(agent, "invoke"):
            raise TypeError(
                f"agent must be an Agent or an AgentInvoker, not {agent!r}: for a function, use "
                "from_handler"
            )
        if isinstance(session, str):
            policy = TriggerSessionPolicy.shared(session)
        else:
            policy = TriggerSessionPolicy(session)
        config = RunnerTriggerConfig(user_id, session_policy=policy, prompt=prompt)
        return cls(
            None,
            sources,
            invoker=agent,
            config=config,
            payload=payload,
            store=store,
            name=name,
            **options,
        )

    def run(
        self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> Coroutine[Any, Any, None]:
        """Run until drained, or until the sources have ended and their runs have finished.

        With ``nursery.start``, that call returns once every source is watching. Cancelling stops
        the sources and every run, and waits for their clean-up; runs that wait in memory are
        dropped, counted and logged. A source's failure does the same, and is raised unwrapped.
        """
        # Not `async def`: a `drain` right after `start_soon(ambient.run)` must find this run, whose
        # task has yet to take its first step.
        if self._ended is None:
            self._ended = trio.Event()
        return self._run(task_status)

    async def submit(
        self,
        payload: Any,
        *,
        id: str | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        priority: float | timedelta | None = None,
    ) -> RunHandle:
        """Queue a run: now, in ``delay`` seconds, or ``at`` a time. Waits while the queue is full.

        A repeated ``id`` gives the first run's handle. ``priority`` is a head start in seconds.
        A payload that does not fit ``payload=`` is a ``ValueError``.
        Without a store, raises ``IntakeClosed`` unless the agent is running and not draining.
        If cancelled, it queued nothing; with a store it may have, and an ``id`` absorbs a repeat.
        """
        due = checked_due(delay, at)
        run = run_to_submit(self._queue.name, priority, payload, id, self._target.payload_type)
        if self._worker is not None and run_under_way() is None:
            return await self._worker.submissions.put(run, due)
        return (await self._put_once([run], due))[0]

    async def submit_many(
        self,
        payloads: Iterable[Any],
        *,
        ids: Iterable[str | None] | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        priority: float | timedelta | None = None,
    ) -> list[RunHandle]:
        """``submit`` each payload, in order, at far less cost than one call for each.

        ``ids`` has one id for each payload. If this is cancelled or raises, the first payloads may
        have been queued: pass ``ids`` to make a repeat harmless.
        """
        make_run = partial(
            run_to_submit, self._queue.name, priority, kind=self._target.payload_type
        )
        return await put_all(self._put_once, payloads, ids, checked_due(delay, at), make_run)

    async def signal(
        self,
        name: str,
        payload: Any = None,
        *,
        id: str | None = None,
        tenant: object = None,
        owner: object = None,
    ) -> None:
        """Send a signal to the runs that ``wait_for`` this name, now or later.

        A repeated ``id`` is one signal. With ``tenants``, it needs the ``tenant`` that it is for.
        ``owner`` is the user, session or key by which ``Store.erase`` finds it.
        If cancelled, it was not sent; with a store it may have been.
        """
        needs_tenant = self._settings.classifier.tenant is not None
        if tenant not in (None, Tenants.NONE) and not needs_tenant:
            raise ValueError(f"{self.name!r} has no `tenants`, so a signal takes no `tenant`")
        queue = self._own_queue()
        await send_signal(
            queue, checked_signal(name, payload, id, tenant, needs_tenant, owner), payload
        )

    def handle(self, run_id: str) -> RunHandle:
        """An unknown id raises ``run.not_found`` when the handle is used."""
        return RunHandle(self._queue, run_id, self._settings.handle_terms)

    async def approvals(self, *, limit: int = 50, run_id: str | None = None) -> list[Approval]:
        """The open approvals, oldest first. With ``run_id``, all that this run has asked for.

        Cancelling changes nothing.
        """
        check_limit(limit)
        found = await self._queue.find_approvals(limit, run_id)
        return [as_approval(each, self._queue) for each in found]

    async def approval(self, approval_id: str) -> Approval:
        """Open or not, or else raises ``approval.not_found``. Cancelling changes nothing."""
        return as_approval(await self._queue.find_approval(approval_id), self._queue)

    def take_output(self, buffer_size: int = 64) -> trio.MemoryReceiveChannel[RunOutput]:
        """A channel of what the next ``run`` produces, closed when it ends. Read it or close it."""
        return self._settings.outputs.take(buffer_size)

    def pause(self) -> None:
        """Start no new runs. Intake goes on, up to the queue's bound."""
        if self.status is not AmbientStatus.DRAINING:
            self._settings.gate.paused = True

    def resume(self) -> None:
        """Undo ``pause``."""
        self._settings.gate.open()

    def request_drain(self, timeout: float | timedelta = 30.0) -> None:
        """Close intake, stop the sources, let work finish, and at ``timeout`` cancel the rest.

        Before the first ``run`` has started, it makes that one return as soon as it does.
        """
        if not (timeout := in_seconds(timeout)) >= 0:
            raise ValueError(f"timeout cannot be negative, not {timeout!r}")
        if self._worker is not None:
            self._worker.drain(trio.current_time() + timeout)
            self._worker.close()
        elif self._ended is not None or not self._has_run:
            self._early_drain = timeout

    async def drain(self, timeout: float | timedelta = 30.0) -> None:
        """``request_drain``, then wait for ``run`` to end. Cancelling stops only the wait."""
        self.request_drain(timeout)
        if self._ended is None:
            await trio.lowlevel.checkpoint()
        else:
            await self._ended.wait()

    @property
    def status(self) -> AmbientStatus:
        if not self._is_running:
            return AmbientStatus.STOPPED
        if self._worker.draining.is_set() if self._worker else self._early_drain is not None:
            return AmbientStatus.DRAINING
        return AmbientStatus.PAUSED if self._settings.gate.paused else AmbientStatus.RUNNING

    @property
    def queue_depth(self) -> int:
        """How many runs are pending or suspended. With a store: of all processes, a second ago."""
        return 0 if (worker := self._worker) is None else worker.consumer.depth

    def statistics(self) -> Statistics:
        """Counts for the latest ``run``."""
        return self._counters.snapshot()

    async def last_successes(self) -> dict[str, datetime | None]:
        """When a run of each schedule last completed, in any process, by its ticks' ``source``.

        It covers each ``CronTrigger``, and those of the first 1,000 ``schedules`` that are not
        paused. Cancelling changes nothing.
        """
        crons = [each.name for each in self.sources if isinstance(each, CronTrigger)]
        return await self._queue.last_successes([*crons, *await self.schedules._sources()])

    def wrap_runs(self, wrapper: RunWrapper) -> None:
        """Enter ``with wrapper(run):`` around each attempt, in its own task: for tracing."""
        check_not_async(wrapper, "wrapper")
        self._settings.wrappers.append(wrapper)

    async def _run(self, task_status: trio.TaskStatus[None]) -> None:
        if self._is_running:
            raise AmbientError("agent.ambient.already_running", f"{self.name!r} is already running")
        ended = self._ended = trio.Event() if self._ended is None else self._ended
        self._is_running = self._has_run = True
        self._counters = Counters()
        terms = self._settings.terms(self._counters)
        try:
            async with self._store_in_use(), self._queue.consume(terms) as consumer:
                self._worker = Worker(self._settings, self._queue, consumer, terms)
                for source in self.sources:
                    source.use_runs(self._queue.name, self.handle)
                if self._early_drain is not None:
                    self.request_drain(self._early_drain)
                try:
                    async with getattr(self._invoker, "serving", nullcontext)():
                        await self._worker.run(task_status)
                finally:
                    self._worker = None
        finally:
            self._worker = self._ended = self._early_drain = None
            self._is_running = False
            self._settings.gate.open()
            self._settings.outputs.close()
            ended.set()

    @asynccontextmanager
    async def _store_in_use(self) -> AsyncIterator[None]:
        """Keep the store open, if there is one, and offer it to the sources and the runner."""
        flow = self._settings.classifier.flow
        if not isinstance(queue := self._queue, StoreQueue):
            with spending_from(flow, self.name, queue):
                yield
            return
        async with queue._opened() as store:
            storage = QueueStorage(store, queue, [source.name for source in self.sources])
            for source in self.sources:
                source.use_store(storage)
            if isinstance(self._invoker, Runner):
                self._invoker._offer_sessions(store.sessions)
            is_worker = not self._settings.intake_only
            with (
                working_on(store, queue.name, self._code) if is_worker else nullcontext(),
                spending_from(flow, self.name, (repr(store), queue.name)),
            ):
                yield

    def _intake(self) -> Intake | None:
        """The caller's way in, if a worker is up."""
        if (run := run_under_way()) is not None and run._host.owner is self:
            return run._host.follow_ups
        if self._worker is None:
            return None
        return self._worker.submissions if run is None else self._worker.hand_overs

    def _own_queue(self) -> Queue:
        """Under ``run_once``, this agent's runs are in another queue than its own."""
        run = run_under_way()
        return run._host.queue if run is not None and run._host.owner is self else self._queue

    async def _put_once(self, runs: Sequence[RunState], due: Due) -> list[RunHandle]:
        handles = await put_once(self._own_queue(), self._put_some, runs, due)
        return on_terms(self._settings.handle_terms, handles)

    async def _put_some(self, runs: Sequence[RunState], due: Due) -> list[RunHandle]:
        if (intake := self._intake()) is not None:
            return await intake.put_some(runs, due)
        return await put_unclassified(self._queue, runs, due)


async def drain_all(ambients: Iterable[AmbientAgent], timeout: float | timedelta = 30.0) -> None:
    """Drain several ambient agents, and wait for them.

    Each shuts the outside world out at once, but goes on taking what the others' runs hand it, by
    ``submit`` or through a ``ChannelSource``, until they have finished. Cancelling stops only the
    wait: each then drains alone.
    """
    agents = list(ambients)
    workers = [agent._worker for agent in agents if agent._worker is not None]
    began, timeout = trio.current_time(), in_seconds(timeout)
    try:
        await trio.lowlevel.checkpoint_if_cancelled()
        if len(workers) > 1 and timeout >= 0:
            for worker in workers:
                worker.drain(began + timeout)
            with trio.move_on_at(began + timeout):
                await wait_until_all_are_idle(workers, began + timeout / 2)
    finally:
        left = timeout - (trio.current_time() - began)
        for agent in agents:
            agent.request_drain(min(timeout, max(left, 0)))
    for agent in agents:
        await agent.drain(timeout)
    await trio.lowlevel.checkpoint()
