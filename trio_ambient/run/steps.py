"""Steps: work whose result is recorded, so that a replay does not do it again."""

import math
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import trio

from .._containment import Contained
from .._nursery import leaves, open_plain_nursery, unwrap
from ..errors import (
    AmbientError,
    Defer,
    FailRun,
    StepFailed,
    Suspend,
    advise_retry,
    describe_error,
    retry_advice,
)
from ..queue.journal import DONE, STARTED, STEP, Entry
from ..values import NotAValue, canonical, checked_size, from_json, return_type, seconds, to_json
from .calls import Call, digest_of
from .defaults import generates_defaults, keep_defaults
from .fields import FieldDigests
from .parts import Moment, announce, new_part
from .retry import Retry
from .steering import steering_error

if TYPE_CHECKING:
    from .run import Run

GRACE_SECONDS = 30.0
"""How long a cancel waits for a step that has an undo."""

_STORE_SECONDS = 1.0
_INTERRUPTED = "it was interrupted, and may or may not have taken effect"


class StepOptions(NamedTuple):
    fn: Callable[..., Awaitable[Any]]
    retry: Retry | None
    timeout: float
    undo: Callable[[Any], Awaitable[object]] | None
    repeatable: bool


def checked_options(
    fn: Callable[..., Awaitable[Any]],
    retry: Retry | None,
    timeout: float | timedelta | None,
    undo: Callable[[Any], Awaitable[object]] | None,
    repeatable: bool,
) -> StepOptions:
    if not callable(fn) or not (undo is None or callable(undo)):
        raise TypeError("a step and its undo are async functions: pass them without calling them")
    if not isinstance(retry, Retry | None):
        raise TypeError(f"retry must be a Retry, not {retry!r}")
    if retry is not None and not repeatable:
        raise ValueError("a step that is not `repeatable` takes no `retry`")
    if not (limit := math.inf if timeout is None else seconds(timeout, "timeout")) > 0:
        raise ValueError(f"timeout must be positive, not {timeout!r}")
    return StepOptions(fn, retry, limit, undo, repeatable)


async def step(run: "Run", name: str, options: StepOptions, args: Sequence[object]) -> Any:
    cause = None
    digest = digest_of("\n".join(map(_spelled, args)))
    with Call(run, STEP, name, digest, FieldDigests(*args).result()) as call:
        if run._search is not None:
            await run._search.came_to(call.entry, options)
        if await call.begin():
            cause = await _perform(call, options, args)
        entry = await call.outcome()
    if entry.status != DONE:
        raise call.raising(_error_of(entry, cause))
    return value_of(run, entry, options)


def value_of(run: "Run", entry: Entry, options: StepOptions) -> Any:
    text, kind = entry.value or "null", return_type(options.fn)
    try:
        value = from_json(text, kind)
        if generates_defaults(kind):  # for a field that the class has gained since
            name = f"{entry.key} {entry.generation}"
            keep_defaults(run._journal, name, [value], [from_json(text, kind)])
        return value
    except ValueError as error:
        why = f"its result does not fit its function's return annotation: {error}"
        raise advise_retry(StepFailed(entry.name, "ValueError", why), permanent=True) from None


def id_of(run: "Run", entry: Entry) -> str:
    return f"{run.id}-{digest_of(f'{entry.key} {entry.generation}')}"


async def with_retries(
    once: Callable[[], Awaitable[None]], retry: Retry | None
) -> BaseException | None:
    """Gives the last error. What is no failure of the function's own passes through."""
    tries = 0
    while True:
        tries += 1
        try:
            await once()
        except BaseException as raised:
            if any(
                isinstance(e, trio.Cancelled | KeyboardInterrupt | Suspend) for e in leaves(raised)
            ):
                raise
            error = steering_error([raised]) or unwrap(raised)
        else:
            return None
        if retry is None or isinstance(error, Defer | FailRun):
            return error
        if (delay := retry.delay_after(tries, error)) is None:
            return error
        await trio.sleep(delay)


async def in_time(timeout: float, fn: Callable[..., Awaitable[Any]], *args: object) -> Any:
    if timeout == math.inf:
        return await _called(fn, args)
    with Contained(trio.move_on_after(timeout)):
        return await _called(fn, args)
    raise trio.TooSlowError(f"it outlasted its timeout of {timeout:g} s")


def _called(fn: Callable[..., Awaitable[Any]], args: Sequence[object]) -> Awaitable[Any]:
    if not isinstance(called := fn(*args), Awaitable):
        why = f"{fn!r} is not async: call it from one that is, by `trio.to_thread.run_sync`"
        raise advise_retry(TypeError(why), permanent=True)
    return called


async def _perform(
    call: Call, options: StepOptions, args: Sequence[object]
) -> BaseException | None:
    """Gives the step its outcome, and returns the cause of a failure."""
    run = call.run
    if call.entry.status == STARTED and not call.entry.repeatable:
        call.fail("Interrupted", _INTERRUPTED, permanent=True, has_undo=call.entry.has_undo)
        return None
    await run._activity.take_slot()
    if options.undo is not None or not options.repeatable:
        await call.start(has_undo=options.undo is not None, repeatable=options.repeatable)
    elif call.journal.has_unsaved:
        await call.journal.commit()()  # this step may be the answer to a failure or a cancel

    async def once() -> None:
        with new_part(f"{call.key} {call.entry.generation}", step_id=id_of(run, call.entry)):
            with call.not_at_work():  # the part is, and it may wait for a follow-up's result
                result = await in_time(options.timeout, options.fn, *args)
        try:
            text = checked_size(to_json(result), "the result")
        except NotAValue as error:
            # The work is done, so to try again would only repeat it.
            raise advise_retry(error, permanent=True) from None
        try:
            await _store_state()
        except trio.Cancelled:
            # Shielded: the work is done, and a replay will skip what it has assigned.
            with trio.move_on_after(_STORE_SECONDS, shield=True):
                await _store_state()
            raise
        finally:
            call.complete(text)

    async def once_despite_cancel() -> None:
        await _finish_despite_cancel(run, once)

    error = await with_retries(once_despite_cancel if options.undo else once, options.retry)
    if isinstance(error, Defer) and options.repeatable:
        call.journal.put(call.entry.forgotten())
        raise error
    if error is not None:
        kind, _, message = describe_error(error).partition(": ")
        message = error.message if isinstance(error, FailRun) else message
        is_final = not options.repeatable or any(retry_advice(e).permanent for e in leaves(error))
        origin = f"{type(error).__module__}:{type(error).__qualname__}"
        may_have_acted = isinstance(error, NotAValue) and options.undo is not None
        call.fail(kind, message, permanent=is_final, origin=origin, has_undo=may_have_acted)
    return error


async def _store_state() -> None:
    # State that cannot be stored fails the turn's next event, and not the work that is done.
    with suppress(Exception):
        await announce(Moment.ENDS_STEP)


async def _finish_despite_cancel(run: "Run", work: Callable[[], Awaitable[None]]) -> None:
    # Shielded, because only a step that has finished can be undone. After a shutdown it runs again.
    shield = trio.CancelScope(shield=True)

    async def limit_the_wait() -> None:
        try:
            await trio.sleep_forever()
        finally:
            shield.deadline = trio.current_time() + (
                0 if run._is_being_put_back() else GRACE_SECONDS
            )

    await trio.lowlevel.checkpoint_if_cancelled()
    async with open_plain_nursery() as nursery:
        nursery.start_soon(limit_the_wait)
        with run._host.cancelled_at_shutdown(shield), shield:
            await work()
        nursery.cancel_scope.cancel()
    await trio.lowlevel.checkpoint_if_cancelled()


def _error_of(entry: Entry, cause: BaseException | None) -> AmbientError:
    if isinstance(cause, FailRun):
        return cause
    cause = cause or _stand_in_for_cause(entry)
    if isinstance(cause, FailRun):
        return FailRun(entry.error or "", retry=not entry.permanent)
    error = StepFailed(entry.name, entry.error_type or "", entry.error or "")
    error.__cause__ = cause
    after = max((retry_advice(each).after for each in leaves(cause or error)), default=0.0)
    return advise_retry(error, permanent=entry.permanent, after=after)


def _stand_in_for_cause(entry: Entry) -> BaseException | None:
    """For a replay: one of the same class, if that is imported, with nothing but the message."""
    module, _, name = entry.origin.partition(":")
    found: Any = sys.modules.get(module)
    with suppress(AttributeError, TypeError):
        for attribute in name.split("."):
            found = getattr(found, attribute)
        if issubclass(found, BaseException):
            error: BaseException = found.__new__(found)
            error.args = (entry.error,)
            return error
    return None


def _spelled(argument: object) -> str:
    try:
        return canonical(argument)
    except NotAValue:
        return "?"  # such as a client, which is not compared
