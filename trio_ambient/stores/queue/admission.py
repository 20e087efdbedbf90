"""Putting triggers in: duplicates, the backlog's cap, and flow control's decisions."""

import attrs

from ...runtime.flow import Admission, Burst, Drop, Flow, KeyState
from ..drivers.driver import Transaction
from .rows import NewRow, Queue, close, insert

_OPEN = "FROM ambient_triggers WHERE queue = ? AND is_open = 1"
_LINE = "FROM ambient_triggers WHERE key_name = ? AND queue = ? AND is_open = 1"


@attrs.frozen
class Verdict:
    duplicate: bool = False
    full: bool = False
    skipped: bool = False
    merged: tuple[str, ...] = ()  # ids of the waiting triggers that gave way
    replaced: int | None = None  # the running row that is to stop


_ACCEPTED, _DUPLICATE = Verdict(), Verdict(duplicate=True)


@attrs.frozen(eq=False)
class Admissions:
    queue: Queue
    flow: Flow
    max_backlog: int

    def put_all(self, tx: Transaction, rows: list[NewRow]) -> list[Verdict]:
        room = self._room(tx, len(rows))
        if room >= len(rows) and all(row.key is None and row.session is None for row in rows):
            return self._put_unordered(tx, rows)
        verdicts = []
        for row in rows:
            verdicts.append(verdict := self._put(tx, row, room))
            room += len(verdict.merged) - (
                not (verdict.duplicate or verdict.full or verdict.skipped)
            )
        return verdicts

    def _room(self, tx: Transaction, wanted: int) -> int:
        # Counting reads every open row. The span of their numbers is an upper bound that reads two.
        first, last = f"SELECT seq {_OPEN} ORDER BY seq", f"SELECT seq {_OPEN} ORDER BY seq DESC"
        span = tx.value(f"SELECT ({last} LIMIT 1) - ({first} LIMIT 1) + 1", *[self.queue.name] * 2)
        taken: int = span or 0
        if taken + wanted > self.max_backlog:
            taken = tx.value(f"SELECT count(*) {_OPEN}", self.queue.name)
        return self.max_backlog - taken

    def _put_unordered(self, tx: Transaction, rows: list[NewRow]) -> list[Verdict]:
        # Sorted, or two replicas that insert the same ticks could each wait for the other.
        values = [
            value
            for row in sorted(rows, key=lambda row: (row.id, row.source))
            for value in (self.queue.name, row.source, row.id, tx.now, tx.now, row.body)
        ]
        inserted = set(
            tx.all(
                "INSERT INTO ambient_triggers (queue, source, id, state, due, accepted_at, body)"
                " VALUES " + ", ".join(["(?, ?, ?, 'ready', ?, ?, ?)"] * len(rows)) + " "
                "ON CONFLICT DO NOTHING RETURNING source, id",
                *values,
            )
        )
        if inserted:
            tx.woken.add(self.queue.lock)
        verdicts = []
        for row in rows:
            verdicts.append(_ACCEPTED if (row.source, row.id) in inserted else _DUPLICATE)
            inserted.discard((row.source, row.id))
        return verdicts

    def _put(self, tx: Transaction, row: NewRow, room: int) -> Verdict:
        compared = row.key is not None and self.flow.compares_triggers
        if (compared or room <= 0) and self._is_duplicate(tx, row):
            return _DUPLICATE
        state, running = self._state_of(tx, row) if compared else (KeyState(), None)
        admission = self.flow.admit(state, tx.now) if compared else Admission()
        if room <= 0 and not admission.skip and admission.drop is Drop.NONE:
            return Verdict(full=True)
        merged = self._drop(tx, row, admission.drop)
        burst = admission.burst
        due, began = (burst.due, burst.began) if burst else (tx.now, None)
        seq = insert(tx, self.queue, row, due, began)
        if seq is None:
            return _DUPLICATE
        if admission.skip:  # kept, so that it can be seen and its id is remembered
            close(tx, self.queue, seq, "skipped")
            return Verdict(skipped=True)
        if not admission.cancel_running:
            return Verdict(merged=merged)
        tx.all("UPDATE ambient_triggers SET replaced = 1 WHERE seq = ?", running)
        return Verdict(merged=merged, replaced=running)

    def _is_duplicate(self, tx: Transaction, row: NewRow) -> bool:
        known = "id = ? AND source = ? AND queue = ? AND forgotten = 0"
        found = tx.one(
            f"SELECT 1 FROM ambient_triggers WHERE {known}", row.id, row.source, self.queue.name
        )
        return found is not None

    def _state_of(self, tx: Transaction, row: NewRow) -> tuple[KeyState, int | None]:
        # Locked, so that no worker claims the head while we decide that it is not running.
        select = f"SELECT seq, state, burst_began, due {_LINE} ORDER BY seq"
        head = tx.one(f"{select} LIMIT 1 FOR UPDATE", row.key, self.queue.name)
        if head is None:
            return KeyState(), None
        [(_, state, began, due)] = tx.all(f"{select} DESC LIMIT 1", row.key, self.queue.name)
        running = head[1] == "running"
        burst = None if began is None else Burst(began, due)
        return KeyState(running, state != "running", burst), head[0] if running else None

    def _drop(self, tx: Transaction, row: NewRow, drop: Drop) -> tuple[str, ...]:
        if drop is Drop.NONE:
            return ()
        dropped = tx.all(
            f"SELECT seq, id {_LINE} AND state <> 'running' ORDER BY seq DESC"
            + (" LIMIT 1" if drop is Drop.NEWEST else ""),
            *(row.key, self.queue.name),
        )
        for seq, _ in dropped:
            close(tx, self.queue, seq, "skipped")
        return tuple(trigger_id for _, trigger_id in dropped)
