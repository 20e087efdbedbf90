"""Payloads on their way in, and as users' code is given them.

A queue keeps a payload as it was submitted. Each attempt gets a copy of its own or, with
``payload=``, a new instance of that class.
"""

from typing import Any

import attrs

from ..errors import AmbientError
from ..events import TriggerEvent
from ..values import as_data, copied, name_of, structure


class BadPayload(ValueError):
    """A payload does not fit ``payload=``. The message names each field, and quotes no value."""


class Unreadable(TriggerEvent):
    """Stands in for a trigger that a store cannot hold or parse, so that only its own run fails.

    Its payload says why.
    """

    def error(self) -> AmbientError:
        return AmbientError("store.unreadable", f"its trigger cannot be read: {self.payload}")


def checked_payload(payload: object, kind: Any) -> object:
    """What a queue keeps of a payload that must be a ``kind``: its JSON."""
    if kind is Any:
        return payload
    try:
        structure(data := as_data(payload), kind)
    except ValueError as error:
        raise _misfit(kind, error) from None
    return data


def as_kind(trigger: TriggerEvent, kind: Any) -> TriggerEvent:
    """The trigger, with a ``kind`` as its payload."""
    try:
        return with_payload(trigger, structure(trigger.payload, kind))
    except ValueError:  # it may not be JSON yet, if it came from a channel
        return with_payload(trigger, structure(checked_payload(trigger.payload, kind), kind))


def with_own_payload(trigger: TriggerEvent) -> TriggerEvent:
    payload = copied(trigger.payload)
    return trigger if payload is trigger.payload else with_payload(trigger, payload)


def with_payload(trigger: TriggerEvent, payload: object) -> TriggerEvent:
    if type(trigger) is not TriggerEvent:
        return attrs.evolve(trigger, payload=payload)
    new = object.__new__(TriggerEvent)  # a fifth of the cost of `evolve`
    vars(new).update(vars(trigger), payload=payload)
    return new


def _misfit(kind: Any, error: ValueError) -> BadPayload:
    return BadPayload(f"the payload does not fit {name_of(kind)}: {error}")
