"""Gives a replay the ``ctx.state`` that its code found the first time.

An agent's function or a tool starts from the top after a wait, while its session has kept what it
assigned. So ``state["n"] += 1`` would count twice, and a step's arguments would change. To prevent
that, each step and wait first stores a record of its part's uses of the state, in the same event as
the changes. A replay reads from those records, and does not store their assignments again.
"""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, MutableMapping
from typing import Any, TypedDict

import attrs

from ..events import Event
from ..events.ids import random_uuid
from ..run.events import STATE_RECORDS
from ..run.parts import Moment, Part, active_part, paths_down_to
from ..run.run import Run
from ..sessions.session import TEMP
from ..sessions.state import State
from ..values import copied

Key = str | None  # `None` stands for the list of keys
Found = list[Any]  # a value in a list, which is empty if the key is missing
Use = tuple[Key, int]  # a key, and how often its part has read or assigned it, this use included


@attrs.frozen
class _Copy:
    """A value as it was read. It is stored once, however many tool calls read it."""

    id: str
    found: Found


class Record(TypedDict):
    """What one part has done with the state since its last record."""

    path: str
    run: str | None  # `None` ends the part's earlier records
    times_retried: int  # as a dead letter
    calls: int  # how many steps and waits it had begun
    uses: list[Use]  # the latest of each key
    assigned: list[Key]
    found: list[tuple[Key, int, str]]  # the reads whose result it could not have known, by copy


@attrs.define
class _PartState:
    """One part's uses of the state. They are counted by key, as its tasks may run in any order."""

    times_retried: int = 0
    recorded_calls: int = 0
    recorded_uses: dict[Key, int] = attrs.Factory(dict)
    recorded_finds: dict[Use, Found] = attrs.Factory(dict)
    assigned: set[Key] = attrs.Factory(set)
    calls: int = 0
    uses: Counter[Key] = attrs.Factory(Counter)
    known: dict[Key, Found] = attrs.Factory(dict)  # a copy of what it last read or assigned
    new_finds: dict[Use, _Copy] = attrs.Factory(dict)

    def absorb(self, record: Record, copies: dict[str, Found]) -> None:
        self.move_to_retry(record["times_retried"])
        self.recorded_calls = record["calls"]
        self.recorded_uses.update(record["uses"])
        self.assigned.update(record["assigned"])
        for key, use, copy_id in record["found"]:
            self.recorded_finds[key, use] = copies[copy_id]
            self.new_finds.pop((key, use), None)

    def move_to_retry(self, times_retried: int) -> None:
        """A retried dead letter reads afresh what someone may have mended: all but its own keys."""
        if times_retried != self.times_retried:
            self.times_retried, own = times_retried, self.assigned
            self.recorded_uses = {k: n for k, n in self.recorded_uses.items() if k in own}
            self.recorded_finds = {u: f for u, f in self.recorded_finds.items() if u[0] in own}

    def count_use(self, key: Key) -> bool:
        """Says whether an earlier attempt made this use."""
        self.uses[key] += 1
        return self.uses[key] <= self.recorded_uses.get(key, 0)

    def read(self, key: Key, current: Found, copy_of: Callable[[Key, Found], _Copy]) -> Found:
        is_replayed, use = self.count_use(key), (key, self.uses[key])
        if is_replayed and use in self.recorded_finds:
            self.known[key] = self.recorded_finds[use]
        if is_replayed and key in self.known:
            return list(map(copied, self.known[key]))
        if key not in self.known or not _is_same(self.known[key], current):
            copy = self.new_finds[use] = copy_of(key, current)
            self.known[key] = copy.found
        return current

    def begin_call(self, is_alone: bool) -> None:
        self.calls += 1
        if is_alone and self.calls > self.recorded_calls:
            # The replay is through, even if a deploy has changed how often the code uses a key.
            for key, recorded in self.recorded_uses.items():
                self.uses[key] = max(self.uses[key], recorded)

    def new_record(self, path: str, run_id: str | None) -> Record:
        uses = [(key, n) for key, n in self.uses.items() if n > self.recorded_uses.get(key, 0)]
        return Record(
            path=path,
            run=run_id,
            times_retried=self.times_retried,
            calls=self.calls,
            uses=uses,
            assigned=[key for key, _ in uses if key in self.assigned],
            found=[(key, use, copy.id) for (key, use), copy in self.new_finds.items()],
        )


class ReplayedState(MutableMapping[str, Any]):
    """``state``, for code that a replay runs again. Inside a step it adds nothing."""

    def __init__(self, state: State, run: Run, earlier_events: Iterable[Event]) -> None:
        self._state = state
        self._run = run
        self._stored_copies: dict[str, Found] = {}
        self._latest_copies: dict[Key, _Copy] = {}
        times_retried = run._attempt.run.times_retried
        self._parts = defaultdict[str, _PartState](lambda: _PartState(times_retried))
        for event in earlier_events:
            self._absorb(event)
        if run._search is None:  # steps are undone as they were first made
            for part in self._parts.values():
                part.move_to_retry(times_retried)

    def __getitem__(self, key: str) -> Any:
        found = [self._state[key]] if key in self._state else []
        if (part := self._part_for(key)) is not None:
            found = part.read(key, found, self._copy_of)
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
            stored = part.read(None, stored, self._copy_of)
        return iter([*stored, *temporary])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self._state)

    async def hear(self, moment: Moment, publish: Callable[[Event], Awaitable[None]]) -> None:
        """If cancelled, the records are stored next time, which does no harm twice."""
        if moment is Moment.GOES_ON:
            return
        caller = self._calling_part()
        # The parts above the caller start from the top too.
        parts = {path: self._parts[path] for path in paths_down_to(caller.path)}
        records = [part.new_record(path, self._run.id) for path, part in parts.items()]
        records = [record for record in records if record["uses"]]
        if moment in (Moment.USES_JOURNAL, Moment.ASKS):
            parts[caller.path].begin_call(caller.is_alone())
        if self._run._search is None and (records or self._state.has_unsaved):
            copies = (copy for part in parts.values() for copy in part.new_finds.values())
            new = {copy.id: copy.found for copy in copies if copy.id not in self._stored_copies}
            await publish(event := _event_with(records, new))
            self._absorb(event)

    def start_over(self) -> Event | None:
        """After a ``Defer`` from the caller's own code. Gives the event that says so, if needed."""
        path = self._calling_part().path
        if not self._parts.pop(path, _PartState()).recorded_uses:
            return None
        return _event_with([_PartState().new_record(path, None)], {})

    def _absorb(self, event: Event) -> None:
        if stored := (event.custom_metadata or {}).get(STATE_RECORDS):
            self._stored_copies |= stored["copies"]
            for record in stored["records"]:
                if record["run"] == self._run.id:
                    self._parts[record["path"]].absorb(record, self._stored_copies)
                else:
                    self._parts.pop(record["path"], None)

    def _copy_of(self, key: Key, current: Found) -> _Copy:
        latest = self._latest_copies.get(key)
        if latest is None or not _is_same(latest.found, current):
            latest = self._latest_copies[key] = _Copy(random_uuid(), copied(current))
        return latest

    def _calling_part(self) -> Part:
        return active_part.get() or self._run._root

    def _part_for(self, key: Key) -> _PartState | None:
        """``temp:`` keys are never stored, so a replay must assign them again."""
        caller = self._calling_part()
        is_stored = key is None or (isinstance(key, str) and not key.startswith(TEMP))
        return self._parts[caller.path] if is_stored and caller.step_id is None else None

    def _is_new_assignment(self, key: str, value: Found) -> bool:
        if (part := self._part_for(key)) is None or key is None:
            return True
        part.known[key] = copied(value)
        part.assigned.add(key)
        return not part.count_use(key)


def _is_same(known: Found, current: Found) -> bool:
    try:
        return known == current and [*map(type, known)] == [*map(type, current)]  # as 1 == True
    except Exception:  # in memory a value may be anything, such as an array
        return False


def _event_with(records: list[Record], copies: dict[str, Found]) -> Event:
    stored = {"records": records, "copies": copies}
    return Event(custom_metadata={STATE_RECORDS: stored} if records else None)
