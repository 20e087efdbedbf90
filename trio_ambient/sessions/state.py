"""``ctx.state``: a session's state, plus the changes that have not been stored yet."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import attrs

from ..events import Event, EventActions
from .session import TEMP, Session

_REMOVED: Any = object()


class State(MutableMapping[str, Any]):
    """Assignments and deletions ride on the next stored event. A change in place is not seen."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._unsaved: dict[str, Any] = {}
        self._being_saved: set[str] = set()  # keys whose latest value is on its way to storage
        self._temporary: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        for layer in (self._unsaved, self._temporary, self._session.state):
            if key in layer:
                if layer[key] is _REMOVED:
                    break
                return layer[key]
        raise KeyError(key)

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise TypeError(f"state keys are strings, not {key!r}")
        (self._temporary if key.startswith(TEMP) else self._unsaved)[key] = value
        self._being_saved.discard(key)

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        self[key] = _REMOVED

    def __iter__(self) -> Iterator[str]:
        merged = self._session.state | self._temporary | self._unsaved
        return (key for key, value in merged.items() if value is not _REMOVED)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<State with keys {list(self)!r}>"

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def load_onto(self, event: Event) -> Event:
        """``event`` with the unsaved changes added to its own, which win."""
        self._being_saved = set(self._unsaved)
        if not self._unsaved and not event.actions.state_delta:
            return event
        values, removed = event.actions.state_changes()
        own = values | dict.fromkeys(removed, _REMOVED)
        self._temporary.update((k, v) for k, v in own.items() if k.startswith(TEMP))
        if not self._unsaved:
            return event
        merged = self._unsaved | own
        change = EventActions.state_change(
            {key: value for key, value in merged.items() if value is not _REMOVED},
            [key for key, value in merged.items() if value is _REMOVED],
        )
        actions = attrs.evolve(event.actions, state_delta=change.state_delta)
        return attrs.evolve(event, actions=actions)

    def mark_saved(self) -> None:
        """The event from ``load_onto`` was stored. Keys set again since then stay unsaved."""
        while self._being_saved:
            del self._unsaved[self._being_saved.pop()]
