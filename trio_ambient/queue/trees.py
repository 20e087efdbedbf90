"""The rules of trees of runs: Trio's nurseries, for runs that may be on other machines.

- A child belongs to its parent, whose journal has an entry for it.
- A run has not ended until all its children have. If it did not complete, they are cancelled.
- A run that did not complete then undoes its steps, in one last attempt.

Between its own end and that of all this, a run is *closing*: ``ending`` says how it will end.
"""

import math
from typing import Any

from ..usage import Usage
from .journal import CHILD, DONE, FAILED, STARTED, Changes, Entry, NewChild, call_of
from .messages import Cancel, Ended, Probe, Start, Undo
from .states import (
    BLOCKED,
    CANCELLED,
    COMPLETED,
    DEADLOCK,
    FINAL,
    PARENT_CANCELLED,
    PARENT_UNDONE,
    RESUMED,
    RUNNING,
    SUSPENDED,
    Parent,
    RunState,
)
from .table import RunTable
from .transitions import Transitions

_MAX_PROBE_LENGTH = 100
_MAX_NOT_UNDONE = 100


class Trees:
    def __init__(self, table: RunTable, transitions: Transitions) -> None:
        self._table = table
        self._transitions = transitions

    def close(self, run: RunState, state: str, now: float, note: str | None = None) -> None:
        """End a run, or start to if it has children or steps to undo."""
        if run.open_children or (run.has_undo and state != COMPLETED):
            run.ending, run.note, run.stop = state, note, None
            self._transitions.withdraw_approvals(run, now)
            for entry in self._table.entries_of(run) if run.open_children else ():
                if entry.kind == CHILD:
                    self._cancel_child(run, entry)
            self.go_on_closing(run, now)
        else:
            self._transitions.end(run, state, now, note)

    def go_on_closing(self, run: RunState, now: float) -> None:
        assert run.ending is not None
        if run.open_children:
            run.not_before, run.reason = math.inf, "undo" if run.has_undo else "children"
            self._transitions.move(run, SUSPENDED, now)
        elif run.has_undo and run.ending != COMPLETED:
            run.not_before, run.reason = None, "undo"
            self._transitions.move(run, RESUMED, now)
        else:
            state, run.ending, run.not_before = run.ending, None, None
            self._transitions.end(run, state, now, run.note)

    def wake(self, run: RunState, now: float) -> None:
        """Something has come that the run's code may be waiting for."""
        run.woken_at_revision = run.revision = run.revision + 1
        if run.state == RUNNING:
            self._table.woken(run)
        elif run.state == SUSPENDED and run.ending is None:
            run.not_before = None
            self._transitions.move(run, RESUMED, now)

    def change_children(self, run: RunState, changes: Changes, now: float) -> None:
        table = self._table
        table.prefetch_entries(run, [*changes.cancel, *changes.undo])
        for child in changes.start:
            self._start_child(run, child, now)
        for key in changes.cancel:
            if entry := table.entry(run, key):
                self._cancel_child(run, entry)
        for key in changes.undo:
            if (entry := table.entry(run, key)) and entry.needs_undo and entry.run_id:
                self._write(run, entry._replace(status=STARTED, undone=True))
                self._count(run, key, +1)
                table.send(entry.queue, Undo(entry.run_id, Parent(table.address, run.id, key)))

    def child_ended(self, message: Ended, now: float) -> None:
        run = self._table.run_by_id(message.run_id)
        entry = run and self._table.entry(run, message.key)
        if not (run and entry and entry.run_id == message.child_id and entry.status == STARTED):
            return
        _add_usage(run, message.usage, entry.usage)
        note_not_undone(run, *message.not_undone)
        entry = entry._replace(usage=message.usage, has_undo=message.has_undo)
        if entry.undone:
            entry = entry._replace(status=DONE, error=next(iter(message.not_undone), None))
        else:
            entry = entry._replace(
                status=FAILED if message.error_code else DONE,
                value=message.result,
                error_type=message.error_code,
                error=message.error,
                finished_at=now,
            )
        run.has_undo |= entry.needs_undo
        self._write(run, entry)
        is_last_of_its_call = self._count(run, entry.key, -1)
        if run.ending is not None and run.state == SUSPENDED:
            if not run.open_children:
                self.go_on_closing(run, now)
        elif is_last_of_its_call or (entry.status == FAILED and not entry.cancelled):
            self.wake(run, now)

    def undo_child(self, message: Undo, now: float) -> None:
        run = self._table.run_by_id(message.run_id)
        if run is None or run.state != COMPLETED:
            queue, parent_id, key = message.parent
            lost = [f"child {message.run_id}: it is gone"]
            self._table.send(
                queue, Ended(parent_id, key, message.run_id, None, None, not_undone=lost)
            )
            return
        self._table.reopen(run)
        run.ending, run.note, run.finished_at = CANCELLED, PARENT_UNDONE, None
        self._transitions.join_key_queues(run, now)

    def probe(self, probe: Probe) -> None:
        run = self._table.run_by_id(probe.run_id)
        if run is None or run.state in FINAL or run.id in probe.visited:
            return
        if run.id in probe.ancestors:
            self._table.send(probe.child_queue, Cancel(probe.child_id, DEADLOCK))
            return
        if len(probe.visited) == _MAX_PROBE_LENGTH:
            return
        awaited: list[tuple[Any, str]] = []
        if run.state == BLOCKED and (blocker := self._transitions.blocker_of(run)):
            awaited.append((self._table.address, blocker.id))
        for entry in self._table.entries_of(run) if run.open_children else ():
            if entry.kind == CHILD and entry.status == STARTED and entry.run_id:
                awaited.append((entry.queue, entry.run_id))
        visited = [*probe.visited, run.id]
        for queue, run_id in awaited:
            self._table.send(queue, probe._replace(run_id=run_id, visited=visited))

    def _start_child(self, run: RunState, child: NewChild, now: float) -> None:
        if run.is_mislabelled and child.queue == self._table.address and child.run.parent:
            # Its attempt knows only the key that it had before a deploy.
            lent = {**(child.run.parent.lent or {}), f"key:{run.key}": run.id}
            child.run.parent = child.run.parent._replace(lent=lent)
        entry = Entry(child.key, CHILD, digest=child.digest, started_at=now)
        self._write(run, entry._replace(run_id=child.run.id, queue=child.queue))
        self._count(run, child.key, +1)
        self._table.send(child.queue, Start(child.run, child.body))

    def _cancel_child(self, run: RunState, entry: Entry) -> None:
        """A child that has failed is marked too: its failure is forgotten."""
        if entry.cancelled or entry.undone or entry.status == DONE or entry.run_id is None:
            return
        self._write(run, entry._replace(cancelled=True))
        if entry.status == STARTED:
            self._table.send(entry.queue, Cancel(entry.run_id, PARENT_CANCELLED))

    def _write(self, run: RunState, entry: Entry) -> None:
        run.revision += 1
        self._table.put_entry(run, entry._replace(revision=run.revision))

    def _count(self, run: RunState, key: str, change: int) -> bool:
        """Count a child in or out. True if its call now has none that is open."""
        run.open_children += change
        call, index = call_of(key)
        if index < 0:  # the one child of a `call`
            return True
        # A new dict, because a store compares it with the old one to see that it has changed.
        counts = dict(run.open_in_maps or {})
        if left := counts.pop(call, 0) + change:
            counts[call] = left
        run.open_in_maps = counts or None
        return not left


def note_not_undone(run: RunState, *notes: str) -> None:
    if notes:
        run.not_undone = [*run.not_undone, *notes][:_MAX_NOT_UNDONE]


def _add_usage(run: RunState, total: Any, counted: Any) -> None:
    """A child that is undone reports twice, each time with its total."""
    now, before = Usage(*total), Usage(*counted)
    run.input_tokens += now.input_tokens - before.input_tokens
    run.output_tokens += now.output_tokens - before.output_tokens
    if now.usd is not None:
        run.usd = (run.usd or 0.0) + now.usd - (before.usd or 0.0)
