"""The user's functions that are asked about each trigger as it arrives."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from ..events import TriggerEvent
from .job import Job
from .policy import KeyFunction


def _plain_function(_: object, field: "attrs.Attribute[Any]", fn: Any) -> None:
    if fn is not None and (not callable(fn) or inspect.iscoroutinefunction(fn)):
        raise TypeError(f"{field.name} must be a plain function of the trigger, not {fn!r}")


def _name(key: Hashable) -> str | None:
    return None if key is None else str(key)


@attrs.frozen
class Sorter:
    """Decides whether a trigger runs, and under which key and session."""

    accept: Callable[[TriggerEvent], object] | None = attrs.field(validator=_plain_function)
    key: KeyFunction | None = attrs.field(validator=_plain_function)
    session: KeyFunction | None = attrs.field(validator=_plain_function)
    key_by_source: bool

    def sort(self, job: Job) -> bool:
        """Fill in the key and the session. False if the trigger is filtered out."""
        trigger = job.trigger
        if self.accept is not None and not self.accept(trigger):
            return False
        session = None if self.session is None else _name(self.session(trigger))
        if self.key is not None:
            job.key = _name(self.key(trigger))
        elif self.session is not None:
            job.key = session
        elif self.key_by_source:
            job.key = trigger.source
        job.session = session
        return True
