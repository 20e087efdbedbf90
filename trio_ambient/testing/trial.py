"""One run of a scenario: count its scheduler steps, cancel at one of them, and watch the result."""

import threading
import traceback
from collections.abc import Iterable
from functools import partial
from math import inf
from pathlib import Path
from types import FrameType, TracebackType
from typing import Self

import trio
import trio.testing
from trio.lowlevel import Task

from . import leaks, trio_internals

REASON = "cancellation sweep"
_TRIO_FOLDER = str(Path(trio.__file__).parent / "_")


class Cancellable:
    """Marks the part of a scenario that the sweep cancels: ``with cancellable: ...``.

    Set-up goes before the block and your own checks after it. Neither is cancelled.
    """

    def __init__(self, trial: "Trial") -> None:
        self._trial = trial

    @property
    def cancelled(self) -> bool:
        """Whether the sweep has cancelled the block in this run."""
        return self._trial.cancelled

    def __enter__(self) -> Self:
        self._trial.scope.__enter__()
        self._trial.begin()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> bool | None:
        self._trial.end(returned=error is None)
        return self._trial.scope.__exit__(kind, error, trace)


class Trial(trio.abc.Instrument):
    """Cancels the block once ``cancel_at`` steps have been taken in it, and notes every fault."""

    def __init__(self, cancel_at: int | None, clock: trio.testing.MockClock | None) -> None:
        self.scope = trio.CancelScope()
        self.steps = 0
        self.cancelled = False
        self.faults: list[str] = []
        self.positions: list[str] = []  # where the tasks stood when they were cancelled
        self.owner: Task | None = None
        self.abandoned = False
        self._cancel_at = cancel_at
        self._clock = clock
        self._tasks: dict[Task, None] = {}  # the block's task and its descendants, oldest first
        self._cancelled: dict[Task, trio.Cancelled] = {}
        self._descriptors: set[leaks.Descriptor] = set()
        self._listeners: list[leaks.ListeningSocket] = []

    def begin(self) -> None:
        self.owner = trio.lowlevel.current_task()
        self._tasks[self.owner] = None
        self._descriptors = leaks.open_descriptors()
        self._cancel_if_due()

    def end(self, *, returned: bool) -> None:
        assert self.owner is not None
        if returned:
            self._note_swallowed(self.owner)
        del self._tasks[self.owner]
        self.faults += [f"leaked task {position}" for position in self.where_tasks_stand()]
        self.faults += [
            f"leaked port {listener.address[1]}: it cannot be bound again"
            for listener in self._listeners
            if not leaks.can_bind(listener)
        ]
        self._tasks.clear()
        self._cancelled.clear()

    def where_tasks_stand(self) -> list[str]:
        return [f"{task.name} at {_place(task.iter_await_frames())}" for task in list(self._tasks)]

    def task_spawned(self, task: Task) -> None:
        if trio.lowlevel.in_trio_task() and trio.lowlevel.current_task() in self._tasks:
            self._tasks[task] = None

    def task_exited(self, task: Task) -> None:
        self._tasks.pop(task, None)
        self._cancelled.pop(task, None)

    def before_task_step(self, task: Task) -> None:
        if self.abandoned:
            threading.Event().wait()  # nothing can end this run, so it must at least stop spinning
        if task in self._tasks:
            error = trio_internals.error_about_to_be_raised_in(task)
            if isinstance(error, trio.Cancelled) and error.reason == REASON:
                self._cancelled[task] = error
            if self.cancelled:
                trio_internals.call_if_next_step_returns(task, partial(self._note_swallowed, task))

    def after_task_step(self, task: Task) -> None:
        if self._tasks:
            self.steps += 1
            self._cancel_if_due()
        if self._clock is not None:
            # Work in a thread looks like idleness, and a jump would fire every timeout around it.
            working = trio.to_thread.current_default_thread_limiter().borrowed_tokens
            self._clock.autojump_threshold = inf if working else 0

    def _cancel_if_due(self) -> None:
        if self.steps == self._cancel_at:
            self.positions = self.where_tasks_stand()
            self._listeners = leaks.listeners_among(leaks.open_descriptors() - self._descriptors)
            self.cancelled = True
            self.scope.cancel(REASON)

    def _note_swallowed(self, task: Task) -> None:
        if error := self._cancelled.get(task):
            # A traceback starts at the frame that caught it.
            catcher = list(traceback.walk_tb(error.__traceback__))[:1]
            self.faults.append(f"swallowed Cancelled in task {task.name} at {_place(catcher)}")


def _place(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost frames that are not Trio's own."""
    places = [
        f"{Path(frame.f_code.co_filename).name}:{line} ({frame.f_code.co_name})"
        for frame, line in frames
        if not frame.f_code.co_filename.startswith(_TRIO_FOLDER)
    ]
    return " > ".join(places[-3:]) or "a call into Trio"
