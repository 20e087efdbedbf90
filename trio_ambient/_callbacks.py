"""Refuses an async function where nothing will await it.

Its coroutine would otherwise pass for the answer: it is true, and it has a ``str``.
"""

import inspect
from types import CoroutineType
from typing import TypeVar

T = TypeVar("T")


def check_not_async(fn: object, name: str) -> None:
    if callable(fn) and (
        inspect.iscoroutinefunction(fn)
        or inspect.iscoroutinefunction(type(fn).__call__)
        or inspect.isasyncgenfunction(inspect.unwrap(fn))
    ):
        raise TypeError(f"{name} must be a plain function, not an async one: {fn!r}")


def plain_result(result: T, name: str) -> T:
    """A lambda that calls an async function shows it only by what it returns."""
    if isinstance(result, CoroutineType):
        result.close()
        raise TypeError(f"{name} must be a plain function, but it returned a coroutine")
    return result
