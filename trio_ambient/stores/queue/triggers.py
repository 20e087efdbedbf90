"""One transaction's view of a queue's triggers: which ids are known, and which run has each."""

from collections.abc import Callable, Iterable

from ...queue.states import RunState
from ..drivers.driver import Transaction
from ..text import name
from .rows import SAVE_TRIGGER

Identity = tuple[str, str]  # the stored names of a trigger's id and its source

_ORIGINAL = """
SELECT id, source, (SELECT id FROM ambient_runs WHERE number = run)
FROM ambient_run_triggers INDEXED BY ambient_run_triggers_id
WHERE id = ? AND source = ? AND queue = ? AND remembered
"""
_MOVE = "UPDATE ambient_run_triggers SET run = ?, position = ?, former_run = ? WHERE run = ?"
_SET_REMEMBERED = "UPDATE ambient_run_triggers SET remembered = ? WHERE run = ?"


class TriggerRows:
    def __init__(self, tx: Transaction, queue: str) -> None:
        self._tx = tx
        self._queue = queue
        self._offered: dict[RunState, tuple[Identity, str]] = {}  # new runs, with their bodies
        self._originals: dict[Identity, str | None] = {}
        self._added: list[tuple[RunState, int, Identity, str]] = []
        self._moved: list[tuple[RunState, int, RunState]] = []

    def offer(self, runs: Iterable[tuple[RunState, str]]) -> Callable[[], None]:
        """Name the new runs that may be taken in. Call the result before asking about them."""
        for run, body in runs:
            trigger = run.triggers[0]
            self._offered[run] = ((name(str(trigger.id)), name(trigger.source)), body)
        return self._look_up({identity for identity, _ in self._offered.values()})

    def original_of(self, run: RunState) -> str | None:
        return self._originals[self._offered[run][0]]

    def add(self, run: RunState, position: int, new: RunState) -> None:
        """Give ``run`` the trigger of ``new``, which is itself or has joined it."""
        if new in self._offered:
            identity, body = self._offered[new]
            self._originals[identity] = run.id
            self._added.append((run, position, identity, body))
        else:
            self._moved.append((run, position, new))

    def forget(self, run: RunState) -> None:
        self._tx.run(_SET_REMEMBERED, False, run.number)
        self._originals = {key: None if id == run.id else id for key, id in self._originals.items()}

    def recall(self, run: RunState) -> bool:
        select = "SELECT id, source FROM ambient_run_triggers WHERE run = ?"
        self._look_up(identities := set(self._tx.all(select, run.number)))()
        if any(self._originals[identity] not in (None, run.id) for identity in identities):
            return False
        self._tx.run(_SET_REMEMBERED, True, run.number)
        self._originals.update(dict.fromkeys(identities, run.id))
        return True

    def save(self) -> None:
        """Once the new runs have their numbers."""
        added = [
            (run.number, position, self._queue, source, id, body)
            for run, position, (id, source), body in self._added
        ]
        self._tx.run_each(SAVE_TRIGGER, added)
        if self._moved:
            moves = [
                (run.number, position, old.id, old.number) for run, position, old in self._moved
            ]
            self._tx.run_each(_MOVE, moves)
            emptied = [old.number for _, _, old in self._moved]
            self._tx.run("DELETE FROM ambient_runs WHERE number = ANY(?)", emptied)

    def _look_up(self, identities: set[Identity]) -> Callable[[], None]:
        wanted = identities - self._originals.keys()
        self._originals.update(dict.fromkeys(wanted))
        answer = self._tx.ask_each(_ORIGINAL, [(*identity, self._queue) for identity in wanted])
        return lambda: self._originals.update({(id, source): run for id, source, run in answer()})
