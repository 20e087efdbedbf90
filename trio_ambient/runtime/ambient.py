"""``AmbientAgent``: sources, a queue and an agent, under one owner."""

import enum
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import trio

from ..agents import Agent, AgentInvoker
from ..agents.driver import Emitting, drive
from ..errors import AmbientError
from ..events import TriggerEvent
from ..triggers.source import EventSource
from .attempt import Attempts, RunWrapper, Work
from .dispatcher import Dispatcher, Gate
from .flow import Flow, Throttle, WhenBusy
from .intake import Intake
from .invocation import Invocations
from .lifetime import Lifetime
from .memory import MemoryBacklog
from .outputs import Outputs, RunOutput
from .policy import KeyFunction, RunnerTriggerConfig
from .queue import Backlog, TriggerQueue
from .retry import Retry
from .sorter import Sorter
from .statistics import Statistics, Tally

Handler = Callable[[TriggerEvent, Any], Emitting]

_DEFAULT_CONFIG = RunnerTriggerConfig("system")


class AmbientStatus(enum.StrEnum):
    STOPPED = "stopped"
    RUNNING = "running"
    PAUSED = "paused"
    DRAINING = "draining"


class AmbientAgent:
    """Runs ``invoker``, or ``handler(trigger, agent)``, once for each trigger of its sources.

    The arguments are described in ``docs/api.md``.
    """

    def __init__(
        self,
        agent: Agent | None,
        source: EventSource | Sequence[EventSource] = (),
        *,
        invoker: AgentInvoker | None = None,
        config: RunnerTriggerConfig = _DEFAULT_CONFIG,
        handler: Handler | None = None,
        max_concurrent_triggers: int | trio.CapacityLimiter = 4,
        max_pending: int = 256,
        max_remembered: int = 10_000,
        timeout: float | None = None,
        retry: Retry | None = None,
        queue: TriggerQueue | None = None,
        accept: Callable[[TriggerEvent], object] | None = None,
        key: KeyFunction | None = None,
        when_busy: WhenBusy = WhenBusy.QUEUE,
        debounce: float | None = None,
        max_debounce: float | None = None,
        throttle: Throttle | None = None,
        intake_only: bool = False,
    ) -> None:
        if invoker is not None and handler is not None:
            raise ValueError("pass `invoker` or `handler`, not both")
        if intake_only and queue is None:
            raise ValueError("`intake_only` needs a store's `queue`, or nobody runs the triggers")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be positive, not {timeout!r}")
        if not isinstance(limit := max_concurrent_triggers, trio.CapacityLimiter) and (
            not isinstance(limit, int) or limit < 0
        ):
            raise ValueError(f"max_concurrent_triggers is a count or a CapacityLimiter: {limit!r}")
        if max_pending < 0 or max_remembered < 0:
            raise ValueError("max_pending and max_remembered cannot be negative")
        for name, value, kind in (("retry", retry, Retry), ("throttle", throttle, Throttle)):
            if value is not None and not isinstance(value, kind):
                raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")
        self.agent: Agent | None = getattr(invoker, "agent", None) or agent
        self.name: str = getattr(self.agent, "name", "ambient")
        self.sources = _checked_sources(source)
        self._invoker = invoker
        self._work: Work | None = None
        if invoker is not None:
            self._work = Invocations(invoker, config, retry, max_pending)
        elif handler is not None:
            self._work = lambda job, run: drive(handler(job.trigger, agent), run.emit)
        self._limit = max_concurrent_triggers or 1
        self._flow = Flow(
            when_busy=when_busy, debounce=debounce, max_debounce=max_debounce, throttle=throttle
        )
        session_of = config.session_policy.session_of
        self._sorter = Sorter(accept, key, session_of, self._flow.compares_triggers)
        self._queue = queue
        self._memory_bounds = (max_pending or 1, max_remembered)
        self._timeout = timeout
        self._retry = retry
        self._intake_only = intake_only
        self._wrappers: list[RunWrapper] = []
        self._outputs = Outputs()
        self._gate = Gate()
        self._tally = Tally()
        self._lifetime: Lifetime | None = None

    async def run(self, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Run until drained, or until the sources have ended and their triggers have finished.

        With ``nursery.start``, that call returns once every source is watching. Cancelling stops
        the sources and every run, and waits for their clean-up; triggers that wait in memory are
        dropped, counted and logged. A source's failure does the same, and is raised unwrapped.
        """
        if self._lifetime is not None:
            raise AmbientError("agent.ambient.already_running", f"{self.name!r} is already running")
        self._tally = Tally()
        lifetime = None
        try:
            lifetime = self._lifetime = self._assemble()
            async with getattr(self._invoker, "serving", nullcontext)():
                await lifetime.run(task_status)
        finally:
            self._lifetime = None
            self._gate.open()
            self._outputs.close()
            if lifetime is not None:
                lifetime.ended.set()

    def take_output(self, buffer_size: int = 64) -> trio.MemoryReceiveChannel[RunOutput]:
        """A channel of what the next ``run`` produces, closed when it ends. Read it or close it."""
        return self._outputs.take(buffer_size)

    def pause(self) -> None:
        """Start no new runs. Intake goes on, up to the queue's bound."""
        if self.status is not AmbientStatus.DRAINING:
            self._gate.paused = True

    def resume(self) -> None:
        self._gate.open()

    def request_drain(self, timeout: float = 30.0) -> None:
        """Close intake, stop the sources, let work finish, and at ``timeout`` cancel the rest."""
        if not timeout >= 0:
            raise ValueError(f"timeout cannot be negative, not {timeout!r}")
        if self._lifetime is not None:
            self._lifetime.drain(timeout)
            self._gate.open()

    async def drain(self, timeout: float = 30.0) -> None:
        """``request_drain``, then wait for ``run`` to end. Cancelling stops only the wait."""
        self.request_drain(timeout)
        if self._lifetime is None:
            await trio.lowlevel.checkpoint()
        else:
            await self._lifetime.ended.wait()

    @property
    def status(self) -> AmbientStatus:
        if self._lifetime is None:
            return AmbientStatus.STOPPED
        if self._lifetime.draining.is_set():
            return AmbientStatus.DRAINING
        return AmbientStatus.PAUSED if self._gate.paused else AmbientStatus.RUNNING

    def statistics(self) -> Statistics:
        """Counts for the latest ``run``."""
        return self._tally.snapshot()

    def wrap_runs(self, wrapper: RunWrapper) -> None:
        """Enter ``with wrapper(run):`` around each attempt, in its own task: for tracing."""
        self._wrappers.append(wrapper)

    def _assemble(self) -> Lifetime:
        backlog: Backlog
        if self._queue is None:
            backlog = MemoryBacklog(self._flow, self._tally, *self._memory_bounds)
        else:
            backlog = self._queue.backlog(self._flow, self._retry, self._sorter, self._tally)
        sources = [
            (source, Intake(backlog, self._sorter, self._tally, source.rerun_failed))
            for source in self.sources
        ]
        return Lifetime(sources, backlog, None if self._intake_only else self._dispatcher(backlog))

    def _dispatcher(self, backlog: Backlog) -> Dispatcher:
        if self._work is None:
            raise AmbientError(
                "agent.ambient.no_handler",
                "this ambient agent would never run anything: pass "
                "`invoker=Runner(agent, app_name=...)` or `handler=an_async_function`",
            )
        attempts = Attempts(
            name=self.name,
            work=self._work,
            sorter=self._sorter,
            timeout=self._timeout,
            retry=self._retry,
            wrappers=self._wrappers,
            backlog=backlog,
            outputs=self._outputs,
            tally=self._tally,
        )
        return Dispatcher(backlog, self._limit, self._gate, attempts)


def _checked_sources(source: EventSource | Sequence[EventSource]) -> tuple[EventSource, ...]:
    sources = tuple(source) if isinstance(source, Sequence) else (source,)
    for candidate in sources:
        if not isinstance(candidate, EventSource) or not hasattr(candidate, "name"):
            raise TypeError(f"a source is an EventSource with a name, not {candidate!r}")
    for name, count in Counter(each.name for each in sources).items():
        if count > 1:
            raise AmbientError(
                "agent.ambient.duplicate_source",
                f"{count} sources are named {name!r}: give each its own `name=`",
            )
    return sources
