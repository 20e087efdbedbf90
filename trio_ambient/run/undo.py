"""The last attempt of a run that was cancelled, or is dead: it undoes the steps, newest first.

A journal cannot hold a function. So the run's code is replayed until it has named each step's undo,
and is kept standing there, with whatever it has open, while they are called.
"""

import logging
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import attrs
import trio

from .._containment import run_contained
from .._nursery import leaves, open_plain_nursery
from ..errors import describe_error
from ..queue.journal import (
    CHILD,
    DONE,
    FAILED,
    FORGOTTEN,
    UNDO,
    UNDONE_PART,
    Changes,
    Entry,
    call_of,
)
from ..queue.states import Ending, Outcome
from .calls import STALL_SECONDS
from .parts import Activity, Part, current_part, new_part, paths_down_to
from .steps import StepOptions, id_of, in_time, value_of, with_retries
from .waits import Wait

if TYPE_CHECKING:
    from .run import Run

logger = logging.getLogger("trio_ambient.runtime")

UNDO_SECONDS = 60.0
"""The deadline of an undo whose step has no ``timeout``."""

_SETTLE_SECONDS = 3  # once a task has come to the journal's end, the others get this long


Replayed = Callable[[], Awaitable[object]]


class UndoSearch:
    """The replay that finds the undos. It starts nothing new.

    Each part is replayed in a task of its own, and stands still once it has named its last undo.
    """

    def __init__(self, wanted: dict[str, Entry], nursery: trio.Nursery) -> None:
        self.found: dict[str, StepOptions] = {}
        self.is_over = trio.Event()
        self.has_stopped_a_task = False
        # Each is told a part's path, and whether an undo in it succeeded. A turn adds itself.
        self.listeners: list[Callable[[str, bool], Awaitable[None]]] = []
        self._wanted = wanted
        self._counts = Counter(
            path for each in wanted.values() for path in paths_down_to(each.scope)
        )
        self._nursery = nursery
        self._under_way: dict[str, trio.Event] = {}  # the parts that may yet name one, by path

    def wants_any_in(self, name: str) -> bool:
        """In that part below the current one."""
        return self._counts[f"{_current_path()}>{name}"] > 0

    def start(self, part: Part, fn: Replayed) -> trio.Event:
        """The event is set once the part has no more undos to name."""
        through = self._under_way[part.path] = trio.Event()
        self._nursery.start_soon(self._replay, part, fn, name="ambient replay")
        return through

    async def replay_parts(self, parts: Mapping[str, Replayed]) -> None:
        """Those below the current one, by name."""
        for through in [self.start(new_part(name), fn) for name, fn in parts.items()]:
            await through.wait()
        await self._stand_if_through()

    async def came_to(self, entry: Entry, options: StepOptions) -> None:
        if self._wanted.pop(entry.key, None) is not None:
            self._counts.subtract(paths_down_to(entry.scope))
            if options.undo is not None:
                self.found[entry.key] = options
        await self._stand_if_through()

    async def stop_here(self) -> NoReturn:
        self.has_stopped_a_task = True
        if (part := current_part()) is not None and part.is_alone():
            self._note_through(part.path)
        await trio.sleep_forever()

    async def _stand_if_through(self) -> None:
        if not self._counts[path := _current_path()]:
            self._note_through(path)
            await trio.sleep_forever()

    def _note_through(self, path: str) -> None:
        if (through := self._under_way.pop(path, None)) is not None:
            through.set()
        if not (self._under_way and self._wanted):
            self.is_over.set()

    async def _replay(self, part: Part, fn: Replayed) -> None:
        async def in_own_task() -> None:
            with part:
                await fn()

        try:
            await run_contained(trio.CancelScope(), in_own_task)
        except BaseException as error:
            if any(isinstance(each, trio.Cancelled | KeyboardInterrupt) for each in leaves(error)):
                raise
            logger.debug("a replay for undos ended early", exc_info=error)
        self._note_through(part.path)


def undone_parts(run: "Run") -> list[str]:
    """The paths of the parts that had something undone before their dead letter was retried."""
    if not run._attempt.run.has_entries or run._search is not None:
        return []
    return [each.scope for each in run._journal.entries.values() if each.kind == UNDONE_PART]


async def forget_undone_parts(run: "Run") -> None:
    for path in undone_parts(run):
        run._journal.put(Entry(f"undone {path}", UNDO, status=FORGOTTEN))
    await run._journal.commit()()


async def _note_undone_part(run: "Run", path: str) -> None:
    if path:
        await _tell_session(run, path, True)
        run._journal.put(Entry(f"undone {path}", UNDONE_PART, status=DONE, scope=path))


async def _tell_session(run: "Run", path: str, is_undone: bool) -> None:
    for listener in run._search.listeners if run._search else ():
        await listener(path, is_undone)


def _current_path() -> str:
    return part.path if (part := current_part()) else ""


async def undo_steps(run: "Run", work: Callable[["Run"], Awaitable[object]]) -> Ending:
    journal = run._journal
    children = [child for each in journal.children.values() for child in each.by_index.values()]
    entries = [entry for entry in (*journal.entries.values(), *children) if entry.needs_undo]
    entries.sort(key=partial(_place_of, run), reverse=True)
    wanted = {
        entry.key: entry
        for entry in entries
        if entry.kind != CHILD and entry.status == DONE and _earlier_failure(run, entry) is None
    }
    not_undone = []
    async with open_plain_nursery() as nursery:
        search = run._search = UndoSearch(wanted, nursery)
        # A part whose child is undone has no undo to name, but its session must hear of that.
        if wanted or any(_scope_of(run, entry) for entry in entries if entry.kind == CHILD):
            # Its tasks stand still without being idle, so they must have no say over the slot.
            activity = Activity(attrs.evolve(run._attempt, slot=None), None)
            search.start(Part(activity, None, "", None), partial(work, run))
            await _wait_for_search(run, search)
        for entry in entries:
            if entry.kind == CHILD:
                await _undo_child(run, entry)
            elif (why := await _undo_step(run, entry, search.found.get(entry.key))) is not None:
                logger.error("step %r of run %s was not undone: %s", entry.name, run.id, why)
                not_undone.append(f"step {entry.name!r}: {why}"[:1000])
                await _tell_session(run, entry.scope, False)
        nursery.cancel_scope.cancel()
    return Ending(Outcome.COMPLETED, not_undone=not_undone)


def _scope_of(run: "Run", child: Entry) -> str:
    return run._journal.entries[call_of(child.key)[0]].scope


def _place_of(run: "Run", entry: Entry) -> tuple[float, int]:
    if entry.kind != CHILD:
        return entry.order, 0
    call = run._journal.entries.get(call_of(entry.key)[0])
    has_ended = call is not None and (call.has_outcome or call.cancelled)
    return call.order if call and has_ended else math.inf, entry.revision


async def _wait_for_search(run: "Run", search: UndoSearch) -> None:
    quiet, seen = 0, run._replay.progress
    while quiet < (_SETTLE_SECONDS if search.has_stopped_a_task else STALL_SECONDS):
        with trio.move_on_after(1):
            await search.is_over.wait()
            return
        quiet = quiet + 1 if seen == run._replay.progress else 0
        seen = run._replay.progress


def _earlier_failure(run: "Run", step: Entry) -> str | None:
    undo = run._journal.entries.get(f"undo {step.key}")
    if undo is None or undo.status != FAILED:
        return None
    return f"its undo raised {undo.error_type}: {undo.error}"


async def _undo_step(run: "Run", step: Entry, options: StepOptions | None) -> str | None:
    """Gives the reason if it could not be undone."""
    if step.status != DONE:
        return step.error or "it was interrupted, and may or may not have taken effect"
    if options is None:
        why = "the run's code no longer comes to it with the same arguments and an undo"
        return _earlier_failure(run, step) or why
    undo, journal, now = options.undo, run._journal, run._attempt.consumer.now
    assert undo is not None
    entry = Entry(f"undo {step.key}", UNDO, step.name, started_at=now(), scope=step.scope)

    async def once() -> None:
        timeout = UNDO_SECONDS if options.timeout == math.inf else options.timeout
        with new_part(f"{entry.key} {step.generation}", step_id=f"{id_of(run, step)}-undo"):
            await run._activity.take_slot()
            await in_time(timeout, undo, value_of(run, step, options))

    error = await with_retries(once, options.retry)
    entry = entry._replace(status=DONE, order=journal.next_order(), finished_at=now())
    if error is None:
        await _note_undone_part(run, step.scope)
        journal.put(step._replace(undone=True))
    else:
        kind, _, message = describe_error(error).partition(": ")
        entry = entry._replace(status=FAILED, error_type=kind, error=message[:8000])
    journal.put(entry)
    await journal.commit()()
    return _earlier_failure(run, step)


async def _undo_child(run: "Run", child: Entry) -> None:
    key, index = call_of(child.key)
    children, waits = run._journal.children[key], run._waits
    await _note_undone_part(run, _scope_of(run, child))
    await run._journal.commit(Changes(undo=[child.key]))()
    await waits.wait(
        Wait("undo", came_at=lambda _: None if children.open else 0.0, children_of=key)
    )
    if children.by_index[index].error is not None:
        await _tell_session(run, _scope_of(run, child), False)
