"""Check that an ``EventSource`` keeps its side of the contract."""

from collections.abc import Awaitable, Callable
from math import inf
from typing import Any, TypeVar

import trio

from .._nursery import open_plain_nursery
from ..errors import IntakeClosed
from ..events import TriggerEvent
from ..sources.delivery import Commit
from ..sources.source import FLUSH_SECONDS, EventSource, run_until_intake_closes
from .sweep import SweepReport, sweep_cancellation
from .trial import Cancellable

Source = TypeVar("Source", bound=EventSource)


def check_event_source(
    make_source: Callable[[], Source],
    *,
    provoke: Callable[[Source], Awaitable[object]] | None = None,
    **sweep_options: Any,
) -> SweepReport:
    """Sweep a source through its start, a trigger, a drain and its stop, then start it again.

    ``make_source`` is called for every run. ``provoke(source)`` makes it deliver a trigger, if it
    would not by itself, and must not mind being refused. Other options go to
    ``sweep_cancellation``. A broken rule is a ``SweepFailure`` that states the rule.
    """

    async def scenario(cancellable: Cancellable) -> None:
        source = make_source()
        name = getattr(source, "name", None)
        _require(isinstance(name, str) and name != "", "a source needs a non-empty `name`")
        with cancellable:
            await _CheckingReceiver(source, provoke).run()
        await _CheckingReceiver(source, None).start_and_stop()

    return sweep_cancellation(scenario, **sweep_options)


class _CheckingReceiver:
    """Accepts one trigger, then closes intake, as an ambient agent does when it drains."""

    def __init__(
        self, source: EventSource, provoke: Callable[[Any], Awaitable[object]] | None
    ) -> None:
        self._source = source
        self._provoke = provoke
        self._started = trio.Event()
        self._accepted = trio.Event()

    async def run(self) -> None:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(self._run_source)
            await self._started.wait()
            if self._provoke:
                await self._provoke(self._source)
            await self._accepted.wait()
            if self._provoke:
                await self._provoke(self._source)
            with trio.move_on_after(FLUSH_SECONDS):
                await self._source.flush()
            nursery.cancel_scope.cancel()

    async def start_and_stop(self) -> None:
        self._accepted.set()
        await self.run()

    def started(self, value: object = None) -> None:
        _require(not self._started.is_set(), "`task_status.started()` must be called only once")
        self._started.set()

    async def _run_source(self) -> None:
        await run_until_intake_closes(self._source, self._deliver, task_status=self)
        _require(self._started.is_set(), "`run` must call `task_status.started()`")
        if trio.current_effective_deadline() > -inf:  # if cancelled, the sweep judges the return
            _require(self._accepted.is_set(), "`run` returned without delivering a trigger")

    async def _deliver(self, trigger: TriggerEvent, *, commit: Commit | None = None) -> None:
        _require(self._started.is_set(), "`task_status.started()` must come before `deliver`")
        _require(isinstance(trigger, TriggerEvent), f"{trigger!r} is not a TriggerEvent")
        _require(isinstance(trigger.id, str) and trigger.id != "", "an id is a non-empty str")
        await trio.lowlevel.checkpoint()
        if self._accepted.is_set():
            raise IntakeClosed
        if commit is not None:
            await commit()
        self._accepted.set()


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise AssertionError(rule)
