"""``run_once``: try a handler or an agent on one payload."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import attrs
import trio
import trio.testing

from .._nursery import open_plain_nursery, unwrap
from ..ambient import AmbientAgent
from ..errors import AmbientError
from ..events import TriggerEvent
from ..options import MAX_PENDING, MAX_PENDING_BYTES, MAX_REMEMBERED
from ..queue.admission import PendingLimits
from ..queue.flow import Flow
from ..queue.interface import Queue, RunRef
from ..queue.memory.queue import MemoryQueue
from ..queue.payloads import checked_payload, with_payload
from ..queue.records import RunRecord
from ..queue.signals import checked_signal
from ..queue.states import FINAL, SUBMITTED
from ..queue.statistics import Counters
from ..run.approval import Approval, as_approval
from ..run.outputs import Outputs
from ..run.run import Run
from ..run.waits import Wait, Waits
from ..sources.cron.schedules import MemorySchedules
from ..sources.cron.ticker import Ticker
from ..stores.queue.rows import body_of, trigger_of
from ..worker.dispatcher import Gate
from ..worker.worker import Worker


async def run_once(
    ambient: AmbientAgent,
    payload: Any,
    *,
    signals: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
    answers: Iterable[Any] = (),
) -> Any:
    """Make one attempt at ``payload`` now, and return its result or raise its own exception.

    ``payload`` is checked and converted as by ``submit``, and may be a whole ``TriggerEvent``. The
    filter, the keys, the timeout and the wrappers apply. No source starts, no store is used,
    nothing is retried, and nothing waits for a batch, a debounce or a throttle. Follow-ups run only
    once the run waits for another. A failed run's steps are undone.

    Sleeps and timeouts of waits take no time, and end in the order in which they would. A wait that
    nothing will end raises ``run.suspended``. Cancelling cancels the attempt.

    Args:
        signals: Names and their payloads, which are sent in this order as the run is accepted.
        answers: One for each question, in order. For a tool, true approves and false rejects.
    """
    trigger = _as_submitted(ambient, payload)
    scene = _Scene(queue := _GatedQueue(ambient._queue.name), answers)
    settings = attrs.evolve(
        ambient._settings,
        sources=(),
        ticker=Ticker(MemorySchedules()),
        classifier=attrs.evolve(ambient._settings.classifier, flow=Flow()),
        retry=None,
        on_dead=None,
        intake_only=False,
        slots=4,
        wrappers=[scene.watch, *ambient._settings.wrappers],
        monitors=[],
        outputs=Outputs(),
        gate=queue.gate,
    )
    terms = settings.terms(Counters())
    serving = getattr(ambient._invoker, "serving", nullcontext)
    async with serving(), queue.consume(terms) as consumer, open_plain_nursery() as nursery:
        worker = Worker(settings, queue, consumer, terms)
        queue.gate.paused = True
        await nursery.start(worker.run)
        handle = await worker.submissions(trigger)
        if (record := await handle.record()).status not in FINAL:
            await send_signals(queue, signals, record.tenant)
            queue.gate.open()
            nursery.start_soon(scene.end_waits)
            await scene.has_ended.wait()
            await trio.lowlevel.checkpoint()
            if queue.table.runs[handle.id].ending is not None:  # it has steps to undo
                await queue.wait_for_end(handle.id)
        nursery.cancel_scope.cancel()
    if scene.error is not None:
        raise scene.error
    return await handle.result()


async def send_signals(
    queue: Queue, signals: Mapping[str, Any] | Iterable[tuple[str, Any]], tenant: str | None
) -> None:
    for name, payload in signals.items() if isinstance(signals, Mapping) else signals:
        await queue.put_signal(checked_signal(name, payload, None, tenant, False))


async def answer(approval: Approval, given: Any) -> None:
    if approval.tool is None:
        await approval.approve(answer=given)
    else:
        await (approval.approve() if given else approval.reject())


def _as_submitted(ambient: AmbientAgent, payload: object) -> TriggerEvent:
    trigger = payload if isinstance(payload, TriggerEvent) else TriggerEvent(SUBMITTED, payload)
    trigger = with_payload(trigger, checked_payload(trigger.payload, ambient._target.payload_type))
    return trigger_of(body_of(trigger)) if ambient._queue.durable else trigger


class ScratchQueue(MemoryQueue):
    def __init__(self, name: str) -> None:
        super().__init__(name, PendingLimits(MAX_PENDING, MAX_PENDING_BYTES), MAX_REMEMBERED)


class _GatedQueue(ScratchQueue):
    """Opens its gate, and so lets other runs start, once a run's result is awaited."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.gate = Gate()

    async def wait_for_end(self, run: RunRef) -> RunRecord:
        self.gate.open()
        return await super().wait_for_end(run)

    def skip_to(self, time: float) -> None:
        consumer = self._consumer
        ahead = max(time, consumer.now()) - trio.current_time()
        consumer._clock = lambda: max(trio.current_time() + ahead, time)  # whatever the rounding
        consumer.now()
        consumer.changed()


class _LoadedWaits(Waits):
    """Where an attempt would be unloaded, it calls ``on_idle`` instead."""

    def __init__(self, run: Run, on_idle: Callable[[], object]) -> None:
        super().__init__(run)
        self._on_idle = on_idle

    def _unload_if_due(self, now: float) -> float:
        self._on_idle()
        return math.inf


class _Scene:
    """Watches the first attempt, and plays the rest of the world whenever all attempts wait."""

    def __init__(self, queue: _GatedQueue, answers: Iterable[Any]) -> None:
        self.has_ended = trio.Event()
        self.error: BaseException | None = None
        self._queue = queue
        self._answers = deque(answers)
        self._attempts: list[Run] = []
        self._has_begun = False
        self._changed = trio.Event()

    @contextmanager
    def watch(self, run: Run) -> Iterator[None]:
        is_first, self._has_begun = not self._has_begun, True
        self._queue.gate.paused |= is_first
        run._waits = _LoadedWaits(run, lambda: self._changed.set())
        self._attempts.append(run)
        try:
            yield
        except BaseException as error:
            if is_first and not isinstance(unwrap(error), trio.Cancelled):
                self.error = self.error or unwrap(error)
            raise
        finally:
            self._attempts.remove(run)
            self._changed.set()
            if is_first:
                self.has_ended.set()

    async def end_waits(self) -> None:
        while True:
            await self._changed.wait()
            self._changed = trio.Event()
            await trio.testing.wait_all_tasks_blocked()
            waits = [wait for run in self._attempts for wait in run._waits._waits]
            if self._queue.gate.paused and any(wait.reason == "children" for wait in waits):
                self._queue.gate.open()
                self._changed.set()
            elif self._answers and (asked := await self._queue.find_approvals(1, None)):
                await answer(as_approval(asked[0], self._queue), self._answers.popleft())
            elif waits and self._is_nothing_at_work():
                self._skip_to_next(waits)

    def _is_nothing_at_work(self) -> bool:
        runs = self._queue.table.open_runs()
        children_here = sum(run.parent is not None for run in runs)
        has_others = sum(run.open_children for run in runs) > children_here
        return not has_others and all(
            run._activity.idle_since is not None for run in self._attempts
        )

    def _skip_to_next(self, waits: list[Wait]) -> None:
        """A question's own timeout is not skipped to: the test has left out an answer."""
        times = [wait.until for wait in waits if wait.reason != "approval"]
        expiry = min((wait.until for wait in waits if wait.reason == "approval"), default=math.inf)
        if (soonest := min(times, default=math.inf)) < expiry:
            self._queue.skip_to(soonest)
            for run in self._attempts:
                run._waits.poke()
        elif not self.has_ended.is_set():
            what = "a signal: pass `signals`" if expiry == math.inf else "a person: pass `answers`"
            self.error = AmbientError("run.suspended", f"the run is waiting for {what}")
            self.has_ended.set()
