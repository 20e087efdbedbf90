"""Sessions that last as long as the process."""

import builtins
from copy import deepcopy
from typing import Any

from trio.lowlevel import checkpoint_if_cancelled

from ..events import Event
from .scopes import Owner, owner_of, record, storable
from .session import Session, session_exists, session_not_found


class InMemorySessionService:
    """A ``SessionService`` on dictionaries. Each call checks for cancellation, then acts whole."""

    def __init__(self) -> None:
        self._events: dict[Owner, builtins.list[Event]] = {}
        self._states: dict[Owner, dict[str, Any]] = {}

    async def create(self, app_name: str, user_id: str, session_id: str) -> Session:
        await checkpoint_if_cancelled()
        address = (app_name, user_id, session_id)
        if address in self._events:
            raise session_exists(*address)
        self._events[address] = []
        return self._snapshot(address)

    async def get(self, app_name: str, user_id: str, session_id: str) -> Session | None:
        await checkpoint_if_cancelled()
        address = (app_name, user_id, session_id)
        return self._snapshot(address) if address in self._events else None

    async def append(self, session: Session, event: Event) -> Event:
        await checkpoint_if_cancelled()
        if event.partial:
            return event
        address = (session.app_name, session.user_id, session.id)
        if address not in self._events:
            raise session_not_found(*address)
        stored = storable(event)
        self._events[address].append(stored)
        if stored.actions.state_delta:
            values, removed = stored.actions.state_changes()
            for key, value in values.items():
                self._states.setdefault(owner_of(key, session), {})[key] = value
            for key in removed:
                self._states.get(owner_of(key, session), {}).pop(key, None)
        record(session, stored)
        return stored

    async def list(self, app_name: str, user_id: str) -> builtins.list[Session]:
        await checkpoint_if_cancelled()
        user = (app_name, user_id)
        return [self._snapshot(address) for address in self._events if address[:2] == user]

    async def delete(self, app_name: str, user_id: str, session_id: str) -> None:
        await checkpoint_if_cancelled()
        self._events.pop((app_name, user_id, session_id), None)
        self._states.pop((app_name, user_id, session_id), None)

    def _snapshot(self, address: Owner) -> Session:
        state: dict[str, Any] = {}
        for owner in (address[:1], address[:2], address):
            if owned := self._states.get(owner):
                state.update(deepcopy(owned))
        app_name, user_id, session_id = address
        return Session(app_name, user_id, session_id, state, self._events[address].copy())
