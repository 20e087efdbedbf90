"""Keeps one run's misuse of cancel scopes from reaching its siblings.

A generator that yields inside a timeout or a nursery leaves that scope open around its reader.
Trio notices twice: when the next scope further out is closed, and, for a nursery, when the task
ends. Both of those places must therefore be ours.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import TracebackType
from typing import TypeVarTuple

import trio

from .errors import AmbientError, fit_for_nursery

Args = TypeVarTuple("Args")

_ORPHAN_SECONDS = 1.0


class Contained:
    """``with Contained(scope):`` is ``with scope:``, but an inner scope that was left open becomes
    an error that names the cure."""

    __slots__ = ("_scope",)

    def __init__(self, scope: trio.CancelScope) -> None:
        self._scope = scope

    def __enter__(self) -> trio.CancelScope:
        return self._scope.__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        try:
            return self._scope.__exit__(kind, error, traceback)
        except RuntimeError as report:  # the body's own errors are not raised by `__exit__`
            raise AmbientError(
                "agent.yield_in_cancel_scope",
                "a helper generator yielded inside a timeout or a nursery: move the yield out of "
                "the timeout, or for a nursery decorate the helper with @trio.as_safe_channel",
            ) from report


async def in_own_task(
    fn: Callable[[*Args], Awaitable[object]], *args: *Args, name: str | None = None
) -> None:
    """``await fn(*args)``, in a task that can end with a nursery left open and harm nobody."""
    left_open = False
    errors: list[BaseException] = []

    async def child() -> None:
        nonlocal left_open
        try:
            await fn(*args)
        except BaseException as error:
            errors.append(stand_in := fit_for_nursery(error))
            if stand_in is not error:
                raise stand_in from error
            raise
        finally:
            left_open = await end_abandoned_nurseries()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child, name=name or fn)
    except BaseExceptionGroup as group:
        # Trio reports an open nursery as a RuntimeError, in place of the task's own outcome.
        errors += [e for e in group.exceptions if not (left_open and isinstance(e, RuntimeError))]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, trio.Cancelled))


async def run_contained(
    scope: trio.CancelScope, fn: Callable[[*Args], Awaitable[object]], *args: *Args
) -> None:
    """``with scope: await fn(*args)``, with both protections."""

    async def in_scope() -> None:
        with Contained(scope):
            await fn(*args)

    await in_own_task(in_scope, name=trio.lowlevel.current_task().name)


async def end_abandoned_nurseries() -> bool:
    """Wait for the tasks of any nursery that this task has left open. True if there was one."""
    if not (abandoned := trio.lowlevel.current_task().child_nurseries):
        return False
    # Shielded: the orphans are cancelled, and must end before their run is said to have.
    with trio.move_on_after(_ORPHAN_SECONDS, shield=True):
        for nursery in abandoned:
            nursery.cancel_scope.cancel()
            while nursery.child_tasks:
                await _wait_for_exit(next(iter(nursery.child_tasks)))
    return True


async def _wait_for_exit(task: trio.lowlevel.Task) -> None:
    lot = trio.lowlevel.ParkingLot()
    with suppress(trio.BrokenResourceError):
        trio.lowlevel.add_parking_lot_breaker(task, lot)
        await lot.park()
