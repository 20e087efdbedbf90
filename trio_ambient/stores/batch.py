"""Group commit: many requests, one transaction, one sync."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import trio

from ..errors import AmbientError
from .drivers.driver import Driver, Transaction

Step = Callable[[Transaction, list[Any]], Sequence[Any]]
"""Handles all of a batch's items that name it, and gives one result for each.

It may be run again after a rollback, so it changes nothing but the database. It may refuse by
raising ``AmbientError``, but only before its first write. It is brief: all others wait for it.
"""


@attrs.define(eq=False)
class Request:
    step: Step
    item: object
    lock: int | None
    writes: bool = True
    give_up_at: float = math.inf  # on the monotonic clock; matters only during an outage
    result: Any = None
    error: Exception | None = None
    done: trio.Event = attrs.Factory(trio.Event)


def commit(driver: Driver, batch: Sequence[Request]) -> set[int]:
    """Fill in each request's result or error, and return the topics that have new work."""
    groups: dict[Step, list[Request]] = {}
    for request in batch:
        groups.setdefault(request.step, []).append(request)
    locks = {request.lock for request in batch if request.lock is not None}
    with driver.transaction(locks, any(request.writes for request in batch)) as tx:
        for step, requests in groups.items():
            try:
                results, error = step(tx, [request.item for request in requests]), None
            except AmbientError as refusal:
                results, error = [None] * len(requests), refusal
            for request, result in zip(requests, results, strict=True):
                request.result, request.error = result, error
    return tx.woken


def alone(fn: Callable[[Transaction], object]) -> Step:
    """A step that shares its transaction with others, but not its statements."""
    return lambda tx, items: [fn(tx)]
