"""The last attempt of a run that was cancelled, or is dead: it undoes the steps, newest first.

A journal cannot hold a function. So the run's code is replayed until it has named each step's undo,
and is kept standing there, with whatever it has open, while they are called.
"""

import logging
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import attrs
import trio

from .._containment import run_contained
from .._nursery import leaves, open_plain_nursery
from ..errors import describe_error
from ..queue.journal import CHILD, DONE, FAILED, UNDO, Changes, Entry, call_of
from ..queue.states import Ending, Outcome
from .calls import STALL_SECONDS
from .parts import Activity, Part, new_part
from .steps import StepOptions, id_of, in_time, value_of, with_retries
from .waits import Wait

if TYPE_CHECKING:
    from .run import Run

logger = logging.getLogger("trio_ambient.runtime")

UNDO_SECONDS = 60.0
"""The deadline of an undo whose step has no ``timeout``."""

_SETTLE_SECONDS = 3  # once a task has come to the journal's end, the others get this long


class UndoSearch:
    """The replay that finds the undos. It starts nothing new."""

    def __init__(self, wanted: dict[str, Entry]) -> None:
        self.found: dict[str, StepOptions] = {}
        self.is_over = trio.Event()
        self.has_stopped_a_task = False
        self._wanted = wanted

    def wants_any_in(self, path: str) -> bool:
        return any(f"{entry.scope}>".startswith(f"{path}>") for entry in self._wanted.values())

    async def came_to(self, entry: Entry, options: StepOptions) -> None:
        is_wanted = self._wanted.pop(entry.key, None) is not None
        if is_wanted and options.undo is not None:
            self.found[entry.key] = options
        if not self._wanted:
            self.is_over.set()
            await trio.sleep_forever()

    async def stop_here(self) -> NoReturn:
        self.has_stopped_a_task = True
        await trio.sleep_forever()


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
    search = run._search = UndoSearch(wanted)
    not_undone = []
    async with open_plain_nursery() as nursery:
        if wanted:
            nursery.start_soon(_replay, run, work, search, name="ambient replay")
            await _wait_for_search(run, search)
        for entry in entries:
            if entry.kind == CHILD:
                await _undo_child(run, entry)
            elif (why := await _undo_step(run, entry, search.found.get(entry.key))) is not None:
                logger.error("step %r of run %s was not undone: %s", entry.name, run.id, why)
                not_undone.append(f"step {entry.name!r}: {why}"[:1000])
        nursery.cancel_scope.cancel()
    return Ending(Outcome.COMPLETED, not_undone=not_undone)


def _place_of(run: "Run", entry: Entry) -> tuple[float, int]:
    if entry.kind != CHILD:
        return entry.order, 0
    call = run._journal.entries.get(call_of(entry.key)[0])
    has_ended = call is not None and (call.has_outcome or call.cancelled)
    return call.order if call and has_ended else math.inf, entry.revision


async def _replay(
    run: "Run", work: Callable[["Run"], Awaitable[object]], search: UndoSearch
) -> None:
    async def in_own_task() -> None:
        # Its tasks stand still without being idle, so they must have no say over the slot.
        activity = Activity(attrs.evolve(run._attempt, slot=None), None)
        with Part(activity, None, "", None):
            await work(run)

    try:
        await run_contained(trio.CancelScope(), in_own_task)
    except BaseException as error:
        if any(isinstance(each, trio.Cancelled | KeyboardInterrupt) for each in leaves(error)):
            raise
        logger.debug("the replay of run %s ended early", run.id, exc_info=error)
    search.is_over.set()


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
        return _earlier_failure(run, step) or "the run's code no longer comes to it with an undo"
    undo, journal, now = options.undo, run._journal, run._attempt.consumer.now
    assert undo is not None
    entry = Entry(f"undo {step.key}", UNDO, step.name, started_at=now(), scope=step.scope)

    async def once() -> None:
        timeout = UNDO_SECONDS if options.timeout == math.inf else options.timeout
        with new_part(f"{entry.key} {step.generation}", step_id=f"{id_of(run, step)}-undo"):
            await run._activity.take_slot()
            await in_time(timeout, undo, value_of(step, options))

    error = await with_retries(once, options.retry)
    entry = entry._replace(status=DONE, order=journal.next_order(), finished_at=now())
    if error is None:
        journal.put(step._replace(undone=True))
    else:
        kind, _, message = describe_error(error).partition(": ")
        entry = entry._replace(status=FAILED, error_type=kind, error=message[:8000])
    journal.put(entry)
    await journal.commit()()
    return _earlier_failure(run, step)


async def _undo_child(run: "Run", child: Entry) -> None:
    key = call_of(child.key)[0]
    children, waits = run._journal.children[key], run._waits
    await run._journal.commit(Changes(undo=[child.key]))()
    await waits.wait(
        Wait("undo", came_at=lambda _: None if children.open else 0.0, children_of=key)
    )
