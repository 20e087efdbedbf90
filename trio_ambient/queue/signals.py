"""Signals as a queue keeps them."""

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import IntakeClosed
from ..values import checked_size, to_json

_MAX_TEXT = 1000

NO_TENANT = object()
"""As a signal's tenant. ``None`` means that the caller left it out, perhaps by mistake."""

SignalName = tuple[str | None, str]
"""A tenant, and a name within it."""


class SignalState(NamedTuple):
    name: str
    payload: str  # as JSON
    id: str | None = None
    tenant: str | None = None
    principal: str | None = None
    sent_at: float = 0.0  # no two of a queue have the same, so this also tells them apart
    labels: Sequence[str | None] = (None, None, None)  # its user, session and key, for an erasure
    is_erased: bool = False  # an erased run waited for it, so it stays only while others may

    @property
    def bytes(self) -> int:
        return 256 + len(self.name) + len(self.payload)


class SignalQuery(NamedTuple):
    """The oldest ``limit`` signals of a name that were sent at ``since`` or later."""

    name: str
    since: float
    limit: int


class SignalLimits(NamedTuple):
    signals: int
    bytes: int


def checked_signal(
    name: object,
    payload: object,
    id: object,
    tenant: object,
    needs_tenant: bool,
    owner: object = None,
) -> SignalState:
    if not isinstance(name, str):
        raise TypeError(f"the name of a signal must be text, not {type(name).__name__}")
    if not 0 < len(name) <= _MAX_TEXT:
        raise ValueError(f"the name of a signal has 1 to {_MAX_TEXT:,} characters")
    if needs_tenant and tenant is None:
        raise ValueError(
            "this queue has `tenants`, so a signal needs a `tenant`: for runs that have none, "
            "that is `Tenants.NONE`, or `--no-tenant` in the command"
        )
    tenant = None if tenant is NO_TENANT else tenant
    text = checked_size(to_json(payload), "a signal's payload")
    return SignalState(name, text, _as_text(id), _as_text(tenant), labels=[_as_text(owner)] * 3)


def _as_text(label: object) -> str | None:
    return None if label is None else str(label)


def too_many_signals() -> IntakeClosed:
    return IntakeClosed(
        "agent.ambient.queue_full", "the queue is full of signals that open runs may still be given"
    )
