"""Stop a run at every entry of its journal in turn, and see that it carries on."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple, cast
from unittest.mock import patch

import attrs
import trio
import trio.testing

from .._nursery import open_plain_nursery
from ..ambient import AmbientAgent
from ..errors import AmbientError
from ..queue.interface import Attempt, Consumer
from ..queue.journal import STARTED, Changes
from ..queue.records import RunRecord
from ..run.approval import Approval
from ..run.outputs import Outputs
from ..run.run import Run
from ..sources.cron.schedules import MemorySchedules
from ..sources.cron.ticker import Ticker
from .crashes import CrashingConsumer
from .once import ScratchQueue, answer, send_signals
from .sweep import SweepFailure, SweepReport
from .trial import Trial

_FOR_EVER = 100 * 366 * 86_400


class _Outcome(NamedTuple):
    status: str
    result: object
    error: str | None
    steps: Counter[str]  # of the run and all its children


class _RestartFailure(SweepFailure):
    def __str__(self) -> str:
        return "\n  ".join([f"after a restart {self.tasks[0]}:", *self.faults])


def sweep_restarts(
    ambient: AmbientAgent,
    payload: Any,
    *,
    others: Iterable[AmbientAgent] = (),
    signals: Mapping[str, Any] | Iterable[tuple[str, Any]] = (),
    answers: Iterable[Any] = (),
    autojump: bool = True,
) -> SweepReport:
    """Run ``payload`` to its end, then again for each commit, stopping just before or after it.

    Raises ``SweepFailure`` if the status, the result or the steps taken then differ. No source
    starts and no store is used. It never stops inside a step that is not ``repeatable``. Every run
    is a fresh ``trio.run``, so call this from a plain test.

    Args:
        others: The ambient agents that it calls. Their runs are stopped at each commit too.
        signals: As for ``run_once``.
        answers: As for ``run_once``.
        autojump: Skip all waiting, on a mock clock. Turn it off if steps use real sockets.
    """
    ambients, answers = [ambient, *others], list(answers)
    signals = list(signals.items() if isinstance(signals, Mapping) else signals)

    def run(crashes: _Crashes) -> _Outcome:
        clock = trio.testing.MockClock() if autojump else None
        arguments = (ambients, payload, signals, deque(answers), crashes)
        return trio.run(_run_to_end, *arguments, clock=clock, instruments=[Trial(None, clock)])

    expected, points = run(counted := _Crashes(None)), 0
    for point in range(counted.passed):
        found = run(crashes := _Crashes(point))
        points += crashes.where is not None
        if found != expected:
            where = crashes.where or "that never came"
            raise _RestartFailure(0, point, _differences(expected, found), [where])
    return SweepReport(points, counted.passed - points, {0: counted.passed})


class _Crashes:
    """Counts the points at which a run could stop, and stops it at one."""

    def __init__(self, at: int | None) -> None:
        self.passed = 0
        self.where: str | None = None
        self._at = at
        self._unrepeatable: set[tuple[str, str]] = set()  # the steps that are under way

    @contextmanager
    def wrap(self, run: Run) -> Iterator[None]:
        run._attempt.consumer = cast(Consumer, CrashingConsumer(run._attempt, self._choose))
        yield

    def _choose(
        self, attempt: Attempt, changes: Changes | None
    ) -> Literal["before", "after"] | None:
        if changes is None:
            return "before" if self._is_chosen(attempt, "at the end of an attempt") else None
        what = ", ".join(f"{e.kind} {e.name!r} {e.status}" for e in changes.entries) or "children"
        if self._is_chosen(attempt, f"just before the commit of {what}"):
            return "before"
        for entry in changes.entries:
            is_open = entry.status == STARTED and not entry.repeatable
            change = self._unrepeatable.add if is_open else self._unrepeatable.discard
            change((attempt.run.id, entry.key))
        return "after" if self._is_chosen(attempt, f"just after the commit of {what}") else None

    def _is_chosen(self, attempt: Attempt, where: str) -> bool:
        if any(run_id == attempt.run.id for run_id, _ in self._unrepeatable):
            return False
        self.passed += 1
        if self.passed - 1 == self._at:
            self.where = where
        return self.passed - 1 == self._at


async def _run_to_end(
    ambients: Sequence[AmbientAgent],
    payload: object,
    signals: Sequence[tuple[str, Any]],
    answers: deque[Any],
    crashes: _Crashes,
) -> _Outcome:
    async def on_approval(approval: Approval) -> None:
        if answers:
            await answer(approval, answers.popleft())

    root = ambients[0]
    with ExitStack() as stack:
        # They are changed in place, because their handlers name each other.
        for ambient in ambients:
            queue = ScratchQueue(ambient._queue.name)
            settings = attrs.evolve(
                ambient._settings,
                sources=(),
                ticker=Ticker(MemorySchedules()),
                intake_only=False,
                on_approval=on_approval,
                on_dead=None,
                wrappers=[crashes.wrap, *ambient._settings.wrappers],
                outputs=Outputs(),
            )
            target = ambient._target._replace(queue=queue)
            changes = {"sources": (), "_queue": queue, "_target": target, "_settings": settings}
            stack.enter_context(patch.dict(vars(ambient), changes))
        async with open_plain_nursery() as nursery:
            for ambient in ambients:
                await nursery.start(ambient.run)
            handle = await root.submit(payload)
            await send_signals(root._queue, signals, (await handle.record()).tenant)
            with trio.move_on_after(_FOR_EVER) as waited:
                record = await handle._final_record()
            if waited.cancelled_caught:
                raise AmbientError("run.suspended", "the run waits for ever: pass `signals`")
            steps = await _steps_below(record, {each._queue.name: each for each in ambients})
            nursery.cancel_scope.cancel()
    error = record.failures[-1].error if record.status == "dead" else None
    # An error may quote a child's id, which is new in each run.
    return _Outcome(record.status, record.result, error and error.partition(" e-")[0], steps)


async def _steps_below(root: RunRecord, ambients: Mapping[str, AmbientAgent]) -> Counter[str]:
    found, steps = [(root.queue, root.id)], Counter[str]()
    for queue, run_id in found:  # grows as we go
        for step in await ambients[queue].handle(run_id).steps():
            steps[f"{step.kind} {step.name!r} of {queue!r}, {step.status}"] += 1
        for name, ambient in ambients.items():
            children = cast(ScratchQueue, ambient._queue).table.runs.values()
            found += [(name, c.id) for c in children if c.parent and c.parent.run_id == run_id]
    return steps


def _differences(expected: _Outcome, found: _Outcome) -> list[str]:
    return [
        *(
            f"its {field} was {getattr(found, field)!r}, not {getattr(expected, field)!r}"
            for field in ("status", "result", "error")
            if getattr(found, field) != getattr(expected, field)
        ),
        *(f"it lacked {step}" for step in expected.steps - found.steps),
        *(f"it also had {step}" for step in found.steps - expected.steps),
    ]
