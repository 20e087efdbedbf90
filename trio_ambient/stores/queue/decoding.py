"""Parses stored triggers on Trio's thread, outside the transaction that others wait for."""

from collections.abc import Mapping, Sequence

import trio

from ...errors import AmbientError, describe_error
from ...events import TriggerEvent
from ...queue.states import RunState
from .rows import trigger_of

_BYTES_PER_TURN = 256 * 1024
UNREADABLE = "unreadable"


async def decode_triggers(runs: Sequence[RunState], bodies: Mapping[int, Sequence[str]]) -> None:
    """Fill in each run's ``triggers``, letting other tasks run between large ones."""
    size = 0
    for run in runs:
        triggers = []
        for body in bodies[run.number]:
            if size > _BYTES_PER_TURN:
                size = 0
                await trio.lowlevel.checkpoint()
            size += len(body) + 1000
            triggers.append(_decode(body))
        run.triggers = tuple(triggers)


def error_in(run: RunState) -> AmbientError | None:
    for trigger in run.triggers:
        if type(trigger) is _Unreadable:
            return AmbientError(
                "store.unreadable", f"its trigger cannot be read: {trigger.payload}"
            )
    return None


class _Unreadable(TriggerEvent):
    """Stands in for a body that cannot be parsed, so that only its own run fails."""


def _decode(body: str) -> TriggerEvent:
    try:
        return trigger_of(body)
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        return _Unreadable(UNREADABLE, describe_error(error))
