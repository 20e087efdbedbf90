"""The parts of an attempt, and whether any of them is at work.

An attempt's own code is its root part. Each step, tool call, team member and model request is a
part below that. A part is at work unless it waits, or has parts of its own. An attempt that waits,
with no part at work, is *idle*: it gives up its slot, and may be unloaded.
"""

import enum
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import TYPE_CHECKING, Self

import trio

from .._context import Setting
from .._nursery import leaves
from ..errors import Defer
from ..queue.interface import Attempt

if TYPE_CHECKING:
    from .run import Run
    from .undo import UndoSearch

active_run: ContextVar["Run | None"] = ContextVar("active_run", default=None)
active_part: ContextVar["Part | None"] = ContextVar("active_part", default=None)


def run_under_way() -> "Run | None":
    """The run that the calling task is part of, unless its attempt has ended."""
    run = active_run.get()
    return None if run is None or run._attempt.outcome is not None else run


class Activity:
    """Counts what one attempt does, and keeps its slot and its timeout in step with that."""

    def __init__(self, attempt: Attempt, timeout: trio.CancelScope | None) -> None:
        self.idle_since: float | None = None
        self.has_slot = True
        self.pins = 0  # waits that no replay could take up again, so that it must stay loaded
        self.on_change: Callable[[], object] | None = None
        self._attempt = attempt
        self._timeout = timeout
        self._time_left = math.inf
        self._working = self._waiting = 0

    def change(self, working: int = 0, waiting: int = 0) -> None:
        self._working += working
        self._waiting += waiting
        is_idle = self._waiting > 0 and not self._working
        if is_idle == (self.idle_since is not None) or self._attempt.outcome is not None:
            return
        now = trio.current_time()
        self.idle_since = now if is_idle else None
        if self._timeout is not None:
            if is_idle:
                self._time_left = self._timeout.deadline - now
            self._timeout.deadline = math.inf if is_idle else now + self._time_left
        if is_idle and self.has_slot and self._attempt.slot and self._attempt.slot.release():
            self.has_slot = False
            self._attempt.consumer.set_idle(self._attempt, True)
        if self.on_change is not None:
            self.on_change()

    async def take_slot(self) -> None:
        """Call it while at work. The wait for a slot does not count against the timeout."""
        if self.has_slot or self._attempt.slot is None:
            return
        if self._timeout is not None:
            self._timeout.deadline = math.inf
        try:
            await self._attempt.slot.acquire()
        finally:
            if self._timeout is not None:
                self._timeout.deadline = trio.current_time() + self._time_left
        if not self.has_slot:
            self.has_slot = True
            self._attempt.consumer.set_idle(self._attempt, False)


class Part:
    """It is at work from when it is made until it is left or closed. Enter it in its own task.

    ``path`` is the same at every attempt. Parts that differ in it have names of their own.
    """

    def __init__(
        self, activity: Activity | None, parent: "Part | None", path: str, step_id: str | None
    ) -> None:
        self.activity = activity  # there is none outside a run
        self.path = path
        self.step_id = step_id
        self.is_tool = False
        self.task: trio.lowlevel.Task | None = None
        # Whether only our own nurseries lie between it and the root, so that no task that we don't
        # know of runs beside it.
        self.is_in_sight: bool = parent is None or parent.is_alone()
        self._parent = parent
        self._nurseries = 0
        self._pauses = int(parent is None)  # the root's own code never counts as work
        if parent is not None and activity is not None:
            activity.change(working=+1)
            parent.pause(+1)

    def is_alone(self) -> bool:
        """Whether the calling task is the only one of this part."""
        task = trio.lowlevel.current_task()
        is_only = task is self.task and len(task.child_nurseries) == self._nurseries
        return is_only and self.is_in_sight

    def move_to_this_task(self) -> None:
        self.task = trio.lowlevel.current_task()
        self._nurseries = len(self.task.child_nurseries)

    def depth_of_caller(self) -> int:
        """How many of this part's nurseries are around the calling code."""
        task = trio.lowlevel.current_task()
        depth = len(task.child_nurseries)
        while task is not self.task and (nursery := task.parent_nursery) is not None:
            task = nursery.parent_task
            depth += task.child_nurseries.index(nursery) + 1
        return depth - self._nurseries

    def pause(self, change: int, waiting: int = 0) -> None:
        was_at_work = not self._pauses
        self._pauses += change
        if self.activity is not None:
            self.activity.change((not self._pauses) - was_at_work, waiting)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.pause(+1, +1)
        try:
            yield
        finally:
            self.pause(-1, -1)

    def close(self) -> None:
        if (parent := self._parent) is not None and self.activity is not None:
            self._parent = None
            parent.pause(-1)
            self.pause(+1)

    def note_origin(self, error: BaseException) -> None:
        """What a ``Defer`` starts over depends on where it was raised."""
        for leaf in leaves(error):
            if isinstance(leaf, Defer) and leaf._origin is None:
                leaf._origin = _KEEPS_JOURNAL if self.is_tool or self.step_id else self.path

    def __enter__(self) -> Self:
        self.move_to_this_task()
        self._token = active_part.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        active_part.reset(self._token)
        if error is not None:
            self.note_origin(error)
        self.close()


_KEEPS_JOURNAL = "?"  # no path is this


def current_part() -> Part | None:
    if (part := active_part.get()) is not None:
        return part
    return None if (run := active_run.get()) is None else run._root


def paths_down_to(path: str) -> list[str]:
    """From the root's to this one."""
    return list(accumulate(path.split(">"), lambda above, name: f"{above}>{name}"))


def undo_search() -> "UndoSearch | None":
    """If the caller is being replayed for its undos. An undo itself is not: it does real work."""
    if (run := run_under_way()) is None or run._search is None:
        return None
    return None if (part := current_part()) and part.step_id else run._search


def new_part(name: str | None = None, *, step_id: str | None = None) -> Part:
    """One below the current part. With no ``name``, it shares that part's names."""
    if (parent := current_part()) is None:
        return Part(None, None, "", None)
    path = parent.path if name is None else f"{parent.path}>{name}"
    part = Part(parent.activity, parent, path, step_id or parent.step_id)
    part.is_tool = parent.is_tool
    return part


class Moment(enum.Enum):
    """What a tool's or an agent's code is about to do, as far as its session must know."""

    USES_JOURNAL = enum.auto()  # so from here on it may be run again from its start
    ASKS = enum.auto()  # likewise, until it goes on
    WAITS = enum.auto()  # so it may be unloaded
    ENDS_STEP = enum.auto()  # which a replay skips, with what it has assigned
    GOES_ON = enum.auto()


Listener = Callable[[Moment], Awaitable[None]]
listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=())


def listening(listener: Listener) -> Setting[tuple[Listener, ...]]:
    return Setting(listeners, (*listeners.get(), listener))


async def announce(moment: Moment) -> None:
    """The outermost listener hears first."""
    for listener in listeners.get():
        await listener(moment)
