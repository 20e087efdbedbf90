"""Sessions: what a service that keeps them must do, who shares a state key, and one in memory."""

import builtins
from copy import deepcopy
from typing import Any, Protocol

import attrs
from trio.lowlevel import checkpoint, checkpoint_if_cancelled

from ..errors import AmbientError
from ..events import Event, EventActions


@attrs.define
class Session:
    """A snapshot of one conversation. Only ``SessionService.append`` brings it up to date.

    Attributes:
        app_name: The app that it belongs to.
        user_id: The user whom it belongs to.
        id: Unique within that app and user.
        state: Its own keys, and the ``app:`` and ``user:`` keys that it shares.
        events: Oldest first.
    """

    app_name: str
    user_id: str
    id: str
    state: dict[str, Any] = attrs.field(factory=dict, repr=False)
    events: list[Event] = attrs.field(factory=list, repr=False)


class SessionService(Protocol):
    """Keeps sessions. A cancelled call has had its whole effect or none."""

    async def create(self, app_name: str, user_id: str, session_id: str) -> Session:
        """Start an empty session, or raise ``session.exists``."""

    async def get(self, app_name: str, user_id: str, session_id: str) -> Session | None: ...

    async def append(self, session: Session, event: Event) -> Event:
        """Store ``event``, apply its state change, update ``session``, and return what was stored.

        That is the event less its ``temp:`` keys. A partial event is returned and not stored.
        Raises ``session.not_found`` if the session has been deleted.
        """

    async def list(self, app_name: str, user_id: str) -> builtins.list[Session]:
        """The user's sessions, oldest first."""

    async def delete(self, app_name: str, user_id: str, session_id: str) -> None:
        """Remove a session and its events, if it exists. Shared keys stay."""


def session_not_found(app_name: str, user_id: str, session_id: str) -> AmbientError:
    return AmbientError(
        "session.not_found", f"user {user_id!r} of app {app_name!r} has no session {session_id!r}"
    )


def session_exists(app_name: str, user_id: str, session_id: str) -> AmbientError:
    return AmbientError(
        "session.exists", f"user {user_id!r} of app {app_name!r} already has session {session_id!r}"
    )


APP = "app:"
USER = "user:"
TEMP = "temp:"

Owner = tuple[str, ...]
"""``(app,)``, ``(app, user)`` or ``(app, user, session)``."""


def owner_of(key: str, session: Session) -> Owner:
    """Who shares this state key, as its prefix says."""
    if key.startswith(APP):
        return (session.app_name,)
    if key.startswith(USER):
        return (session.app_name, session.user_id)
    return (session.app_name, session.user_id, session.id)


def storable(event: Event) -> Event:
    """``event`` without ``temp:`` keys, and with values that its sender can no longer change."""
    if not event.actions.state_delta:
        return event
    delta = {k: v for k, v in event.actions.state_delta.items() if not k.startswith(TEMP)}
    delta = deepcopy(delta)
    if removed := list(event.actions.removed_keys()):
        delta[EventActions.REMOVED_KEYS] = [key for key in removed if not key.startswith(TEMP)]
    return attrs.evolve(event, actions=attrs.evolve(event.actions, state_delta=delta))


def record(session: Session, stored: Event) -> None:
    """Bring a snapshot up to date with an event that has been stored."""
    session.events.append(stored)
    if stored.actions.state_delta:
        deepcopy(stored.actions).apply_to(session.state)


class InMemorySessionService:
    """A ``SessionService`` on dictionaries. A cancelled call has had no effect."""

    def __init__(self) -> None:
        self._events: dict[Owner, builtins.list[Event]] = {}
        self._states: dict[Owner, dict[str, Any]] = {}

    async def create(self, app_name: str, user_id: str, session_id: str) -> Session:
        await checkpoint()
        address = (app_name, user_id, session_id)
        if address in self._events:
            raise session_exists(*address)
        self._events[address] = []
        return self._snapshot(address)

    async def get(self, app_name: str, user_id: str, session_id: str) -> Session | None:
        await checkpoint()
        address = (app_name, user_id, session_id)
        return self._snapshot(address) if address in self._events else None

    async def append(self, session: Session, event: Event) -> Event:
        await checkpoint()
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
        await checkpoint()
        user = (app_name, user_id)
        return [self._snapshot(address) for address in self._events if address[:2] == user]

    async def delete(self, app_name: str, user_id: str, session_id: str) -> None:
        await checkpoint()
        self._delete_nowait((app_name, user_id, session_id))

    def _delete_nowait(self, address: Owner) -> None:
        self._events.pop(address, None)
        self._states.pop(address, None)

    async def _begin_own_session(self, address: Owner, message: Event) -> Session | None:
        """For ``Runner``: ``create`` and ``append`` as one, if the session is new."""
        await checkpoint_if_cancelled()
        if address in self._events or type(self) is not InMemorySessionService:
            return None
        self._events[address] = [message]
        return self._snapshot(address)

    def _snapshot(self, address: Owner) -> Session:
        state: dict[str, Any] = {}
        for owner in (address[:1], address[:2], address):
            if owned := self._states.get(owner):
                state.update(deepcopy(owned))
        app_name, user_id, session_id = address
        return Session(app_name, user_id, session_id, state, self._events[address].copy())
