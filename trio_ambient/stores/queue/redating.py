"""Dating signals and waits anew, once a clock that ran ahead is right again: see ``clock.py``.

A signal is known by its time, and a run hears those since a time of its own. So all these times
move together, and keep their order.
"""

import json
import math
from bisect import bisect_left
from typing import TYPE_CHECKING

from ...queue.journal import ASK, SIGNAL, SLEEP, STARTED, Entry
from ...queue.signals import SignalState
from ...queue.states import OPEN, RUNNING, Ending, Outcome, RunState
from ..drivers.driver import Transaction
from .rows import QueueName

if TYPE_CHECKING:
    from .changes import QueueChange

_APART_SECONDS = 1e-6
_AT_ONCE = 500

_SIGNALS = "SELECT sent_at FROM ambient_signals WHERE queue = ? AND sent_at > ? ORDER BY sent_at"
_ONE_SIGNAL = "queue = ? AND sent_at = ?"
_RUNS = """
SELECT number, accepted_at FROM ambient_runs WHERE queue = ? AND state = ?
    AND (accepted_at > ? OR details IS NOT NULL)
"""
_KIND = """'%"kind":"{}"%'"""
_WAITS = f"""
SELECT run, body FROM ambient_journal WHERE run $in_list
    AND ({" OR ".join(f"body LIKE {_KIND.format(kind)}" for kind in (SLEEP, SIGNAL, ASK))})
"""


class Redating:
    """Make it before the runs' own rows are mended, and ``apply`` it after."""

    def __init__(self, tx: Transaction, queue: QueueName) -> None:
        self._tx, self._queue, self._now = tx, queue.stored, tx.now
        self._sent_at = [time for (time,) in tx.all(_SIGNALS, queue.stored, tx.now)]
        runs = (row for state in OPEN for row in tx.all(_RUNS, queue.stored, state, tx.now))
        self._accepted_at: dict[int, float] = {row[0]: row[1] for row in runs}

    def apply(self, change: "QueueChange") -> None:
        for time in self._sent_at:
            self._move_signal(time)
        if change.table.totals.last_signal > self._now:
            change.table.totals.last_signal = self._place(len(self._sent_at))
        numbers = sorted(self._accepted_at)
        for start in range(0, len(numbers), _AT_ONCE):
            page = numbers[start : start + _AT_ONCE]
            waits: dict[int, list[Entry]] = {}
            for number, body in self._tx.all(_WAITS, page):
                waits.setdefault(number, []).append(Entry(**json.loads(body)))
            for run in change.table.load(page):
                self._move_run(change, run, waits.get(run.number, []))

    def _move_signal(self, time: float) -> None:
        place, moved = (self._queue, time), self._of_signal(time)
        body = self._tx.value(f"SELECT body FROM ambient_signals WHERE {_ONE_SIGNAL}", *place)
        body = json.dumps(SignalState(*json.loads(body))._replace(sent_at=moved))
        update = f"UPDATE ambient_signals SET sent_at = ?, body = ? WHERE {_ONE_SIGNAL}"
        self._tx.run(update, moved, body, *place)

    def _move_run(self, change: "QueueChange", run: RunState, waits: list[Entry]) -> None:
        since = self._accepted_at[run.number] if run.signals_since is None else run.signals_since
        if since > self._now:
            run.signals_since = self._of_start(since)
        moved = [new for old in waits if (new := self._moved(old)) != old]
        for entry in moved:
            change.table.put_entry(run, entry)
        asked = change.table.approvals_of(run) if run.asked else []
        for approval in (early := [each for each in asked if each.asked_at > self._now]):
            approval.asked_at = self._now
            approval.decided_at = approval.decided_at and self._now
        if not (moved or early):
            return
        if run.state == RUNNING:  # its attempt has the old times: as after a shutdown
            change.scheduler.finish_attempt(run, Ending(Outcome.CANCELLED), self._now)
        else:
            change.scheduler.wake(run, self._now)

    def _moved(self, entry: Entry) -> Entry:
        if entry.kind == ASK and entry.until is not None and entry.started_at > self._now:
            entry = entry._replace(until=self._now)  # it then looks at its approval again
        is_signal = entry.kind == SIGNAL
        if is_signal and entry.value and (had := json.loads(entry.value))["sent_at"] > self._now:
            had["sent_at"] = self._of_signal(had["sent_at"])
            entry = entry._replace(value=json.dumps(had))
        if entry.started_at > self._now:
            entry = entry._replace(started_at=self._now, since=self._of_start(entry.since))
            if entry.status == STARTED and entry.seconds is not None:  # not a set time
                entry = entry._replace(until=self._now + entry.seconds)
        if (entry.finished_at or 0.0) > self._now:
            entry = entry._replace(finished_at=self._now)
        return entry

    def _of_signal(self, time: float) -> float:
        return self._place(bisect_left(self._sent_at, time) + 1)

    def _of_start(self, time: float) -> float:
        """Just after the signals that came before it."""
        if time <= self._now:
            return time
        earlier = bisect_left(self._sent_at, time)
        return math.nextafter(self._place(earlier), math.inf) if earlier else self._now

    def _place(self, count: int) -> float:
        return self._now + count * _APART_SECONDS
