"""Who shares a state key, as its prefix says, and what that means for storing an event."""

from copy import deepcopy

import attrs

from ..events import Event, EventActions
from .session import Session

APP = "app:"
USER = "user:"
TEMP = "temp:"

Owner = tuple[str, ...]
"""``(app,)``, ``(app, user)`` or ``(app, user, session)``."""


def owner_of(key: str, session: Session) -> Owner:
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
