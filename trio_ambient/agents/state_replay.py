"""Gives a replay the ``ctx.state`` that its code found the first time.

An agent's function or a tool starts from the top after a wait, while its session has kept what it
assigned. So ``state["n"] += 1`` would count twice, and a step's arguments would change. To prevent
that, each step and wait first stores a record of its part's uses of the state, in the same event as
the changes. A replay reads from those records, and does not store their assignments again.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, MutableMapping
from copy import deepcopy
from typing import Any, TypedDict

import attrs

from ..events import Event
from ..run.parts import Moment, active_part, paths_down_to
from ..run.run import Run
from ..sessions.session import TEMP
from ..sessions.state import State

_METADATA_KEY = "trio_ambient_state"

Key = str | None  # `None` stands for the list of keys
Found = list[Any]  # a value in a list, which is empty if the key is missing


class Record(TypedDict):
    """What one part has done with the state since its last record."""

    path: str
    round: str | None  # records of another round no longer apply
    calls: int  # how many steps and waits it had begun
    uses: list[tuple[Key, int]]  # how often it has read or assigned each key, in all
    found: list[tuple[Key, int, Found]]  # the reads whose result it could not have known, by use


@attrs.define
class _PartState:
    """One part's uses of the state. They are counted by key, as its tasks may run in any order."""

    round: str | None = None
    recorded_calls: int = 0
    recorded_uses: dict[Key, int] = attrs.Factory(dict)
    recorded_finds: dict[tuple[Key, int], Found] = attrs.Factory(dict)
    calls: int = 0
    uses: Counter[Key] = attrs.Factory(Counter)
    known: dict[Key, Found] = attrs.Factory(dict)  # what it last read or assigned
    new_finds: list[tuple[Key, int, Found]] = attrs.Factory(list)

    def absorb(self, record: Record) -> None:
        self.round, self.recorded_calls = record["round"], record["calls"]
        self.recorded_uses.update(record["uses"])
        self.recorded_finds.update(((key, use), found) for key, use, found in record["found"])

    def count_use(self, key: Key) -> bool:
        """Says whether an earlier attempt made this use."""
        self.uses[key] += 1
        return self.uses[key] <= self.recorded_uses.get(key, 0)

    def read(self, key: Key, current: Found) -> Found:
        is_replayed, use = self.count_use(key), self.uses[key]
        if is_replayed and (key, use) in self.recorded_finds:
            self.known[key] = deepcopy(self.recorded_finds[key, use])
        if is_replayed and key in self.known:
            return self.known[key]
        if not _is_same(self.known.get(key), current):
            self.new_finds.append((key, use, deepcopy(current)))
        self.known[key] = current
        return current

    def begin_call(self, is_alone: bool) -> None:
        self.calls += 1
        if is_alone and self.calls > self.recorded_calls:
            # The replay is through, even if a deploy has changed how often the code uses a key.
            for key, recorded in self.recorded_uses.items():
                self.uses[key] = max(self.uses[key], recorded)

    def new_uses(self) -> list[tuple[Key, int]]:
        return [(key, n) for key, n in self.uses.items() if n > self.recorded_uses.get(key, 0)]


class ReplayedState(MutableMapping[str, Any]):
    """``state``, for code that a replay runs again. Inside a step it adds nothing."""

    def __init__(self, state: State, run: Run, earlier_events: Iterable[Event]) -> None:
        self._state = state
        self._run = run
        self._round = f"{run.id}/{run._attempt.run.times_retried}"
        self._parts: defaultdict[str, _PartState] = defaultdict(_PartState)
        for event in earlier_events:
            for record in (event.custom_metadata or {}).get(_METADATA_KEY, ()):
                if record["round"] != self._parts[record["path"]].round:
                    del self._parts[record["path"]]
                # A retried dead letter reads afresh, but undoes steps as they were first made.
                if record["round"] == self._round or run._search is not None:
                    self._parts[record["path"]].absorb(record)

    def __getitem__(self, key: str) -> Any:
        found = [self._state[key]] if key in self._state else []
        if (part := self._part_for(key)) is not None:
            found = part.read(key, found)
        if not found:
            raise KeyError(key)
        return found[0]

    def __setitem__(self, key: str, value: Any) -> None:
        if self._is_new_assignment(key, [value]):
            self._state[key] = value

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        if self._is_new_assignment(key, []):
            self._state.pop(key, None)

    def __iter__(self) -> Iterator[str]:
        temporary = [key for key in self._state if key.startswith(TEMP)]
        stored = [key for key in self._state if not key.startswith(TEMP)]
        if (part := self._part_for(None)) is not None:
            stored = part.read(None, stored)
        return iter([*stored, *temporary])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self._state)

    async def hear(self, moment: Moment, publish: Callable[[Event], Awaitable[None]]) -> None:
        """If cancelled, the records are stored next time, which does no harm twice."""
        if moment is Moment.GOES_ON:
            return
        caller = active_part.get() or self._run._root
        # The parts above the caller start from the top too.
        parts = {path: self._parts[path] for path in paths_down_to(caller.path)}
        records = [
            Record(path=path, round=self._round, calls=part.calls, uses=uses, found=found)
            for path, part in parts.items()
            for uses, found in [(part.new_uses(), part.new_finds.copy())]
            if uses
        ]
        if moment in (Moment.USES_JOURNAL, Moment.ASKS):
            parts[caller.path].begin_call(caller.is_alone())
        if self._run._search is None and (records or self._state.has_unsaved):
            await publish(_event_with(records))
        for record in records:
            part = parts[record["path"]]
            part.absorb(record)
            part.new_finds = [e for e in part.new_finds if e[:2] not in part.recorded_finds]

    def start_over(self) -> Event | None:
        """After a ``Defer`` from the caller's own code. Gives the event that says so, if needed."""
        path = (active_part.get() or self._run._root).path
        if self._parts.pop(path, _PartState()).round is None:
            return None
        return _event_with([Record(path=path, round=None, calls=0, uses=[], found=[])])

    def _part_for(self, key: Key) -> _PartState | None:
        """``temp:`` keys are never stored, so a replay must assign them again."""
        caller = active_part.get() or self._run._root
        is_stored = key is None or (isinstance(key, str) and not key.startswith(TEMP))
        return self._parts[caller.path] if is_stored and caller.step_id is None else None

    def _is_new_assignment(self, key: str, value: Found) -> bool:
        if (part := self._part_for(key)) is None or key is None:
            return True
        part.known[key] = value
        return not part.count_use(key)


def _is_same(known: Found | None, current: Found) -> bool:
    try:
        return known == current
    except Exception:  # in memory a value may be anything, such as an array
        return False


def _event_with(records: list[Record]) -> Event:
    return Event(custom_metadata={_METADATA_KEY: records} if records else None)
