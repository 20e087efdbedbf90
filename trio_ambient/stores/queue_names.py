"""Notices two ambient agents of one process that would take each other's runs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import attrs
import trio

from ..errors import AmbientError
from .store import Store

logger = logging.getLogger("trio_ambient.runtime")


@attrs.frozen(eq=False)
class _Worker:
    store: Store
    queue: str
    code: object


_workers = trio.lowlevel.RunVar[tuple[_Worker, ...]]("workers on durable queues", ())


def code_of(work: object) -> object:
    """Equal for two handlers or agents that one factory has made."""
    work = getattr(work, "__wrapped__", work)
    if isinstance(work, partial):
        return code_of(work.func)
    if hasattr(work, "sub_agents"):
        inner = getattr(work, "_fn", None) or getattr(work, "instruction", None)
        return (
            type(work),
            getattr(work, "name", None),
            inner if isinstance(inner, str) else code_of(inner),
        )
    return getattr(work, "__code__", type(work))


@contextmanager
def working_on(store: Store, queue: str, code: object) -> Iterator[None]:
    """A store that is opened twice only gets a warning, since tests make replicas that way."""
    for other in _workers.get():
        if (repr(other.store), other.queue) == (repr(store), queue) and other.code != code:
            problem = (
                f"another ambient agent of this process works on the queue {queue!r} with a "
                "different handler, and each would take the other's runs: give each its own name"
            )
            if other.store is store:
                raise AmbientError("agent.ambient.queue_in_use", problem)
            logger.warning("%s", problem)
    worker = _Worker(store, queue, code)
    _workers.set((*_workers.get(), worker))
    try:
        yield
    finally:
        _workers.set(tuple(each for each in _workers.get() if each is not worker))
