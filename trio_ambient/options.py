"""The options of an ambient agent, and their checks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypedDict

import trio

from .errors import AmbientError
from .events import TriggerEvent
from .queue.flow import Batch, Tenants, Throttle, WhenBusy
from .run.asking import OnApproval
from .run.retry import Retry
from .sources.source import EventSource
from .stores import StoreQueue
from .usage import Budget
from .worker.dead_letters import OnDead
from .worker.turns import KeyFunction

MAX_PENDING = 256
MAX_PENDING_BYTES = 128 * 2**20
MAX_REMEMBERED = 10_000

Sources = EventSource | Sequence[EventSource]


class Options(TypedDict, total=False):
    """What every way of making an ambient agent takes. ``AmbientAgent`` describes each."""

    max_concurrent_triggers: int | trio.CapacityLimiter
    max_pending: int | None
    max_pending_bytes: int | None
    max_remembered: int
    timeout: float | timedelta | None
    retry: Retry | None
    queue: StoreQueue | None
    accept: Callable[[TriggerEvent], object] | None
    key: KeyFunction | None
    when_busy: WhenBusy
    debounce: float | timedelta | None
    max_debounce: float | timedelta | None
    version: Callable[[TriggerEvent], Any] | None
    throttle: Throttle | None
    batch: Batch | None
    priority: Callable[[TriggerEvent], float | timedelta] | None
    tenants: Tenants | None
    budget: Budget | None
    on_approval: OnApproval | None
    on_dead: OnDead | None
    signal: Callable[[TriggerEvent], str | None] | None
    intake_only: bool


def check_names(options: Mapping[str, object], constructor: str) -> None:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise TypeError(f"{constructor}() got an unexpected keyword argument {unknown[0]!r}")


def check_bounds(
    slots: object,
    timeout: float | None,
    max_pending: int | None,
    max_remembered: int,
    max_bytes: int | None,
) -> None:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be positive, not {timeout!r}")
    if not isinstance(slots, trio.CapacityLimiter) and (not isinstance(slots, int) or slots < 0):
        raise ValueError(f"max_concurrent_triggers is a count or a CapacityLimiter: {slots!r}")
    if (max_pending or 0) < 0 or max_remembered < 0:
        raise ValueError("max_pending and max_remembered cannot be negative")
    if max_bytes is not None and not max_bytes > 0:
        raise ValueError(f"max_pending_bytes must be positive, not {max_bytes!r}")


def check_types(**given: tuple[object, type]) -> None:
    for name, (value, kind) in given.items():
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {value!r}")


def check_callbacks(**given: object) -> None:
    for name, fn in given.items():
        if fn is not None and not callable(fn):
            raise TypeError(f"{name} must be an async function, not {fn!r}")


def refuse_what_has_no_effect(reasons: Mapping[str, object]) -> None:
    """``reasons`` maps each message to whether it applies."""
    for message, applies in reasons.items():
        if applies:
            raise ValueError(message)


def checked_sources(source: Sources) -> tuple[EventSource, ...]:
    sources = tuple(source) if isinstance(source, Sequence) else (source,)
    for candidate in sources:
        if not isinstance(candidate, EventSource) or not hasattr(candidate, "name"):
            raise TypeError(f"a source is an EventSource with a name, not {candidate!r}")
    for name, count in Counter(each.name for each in sources).items():
        if count > 1:
            raise AmbientError(
                "agent.ambient.duplicate_source",
                f"{count} sources are named {name!r}: give each its own `name=`",
            )
    return sources
