"""A nursery for public entry points, whose callers should not need ``except*`` for one error."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

import trio


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    else:
        yield error


def unwrap(error: BaseException) -> BaseException:
    """The one error inside nested groups, or the whole group if there are several.

    An error outranks ``Cancelled``, as one raised by a ``finally`` block does. The scope stays
    cancelled, so whoever handles the error meets ``Cancelled`` again at their next checkpoint.
    """
    found = list(leaves(error))
    errors = [leaf for leaf in found if not isinstance(leaf, trio.Cancelled)] or found[:1]
    return errors[0] if len(errors) == 1 else error


@asynccontextmanager
async def open_plain_nursery() -> AsyncIterator[trio.Nursery]:
    """Like ``trio.open_nursery``, but a lone error leaves unwrapped."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        error = unwrap(group)
    else:
        return
    # Raised outside the handler, so that the error keeps its own cause and context.
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context
