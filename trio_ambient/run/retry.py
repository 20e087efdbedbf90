"""Whether a failed run gets another attempt, and when."""

import random
from collections.abc import Callable

import attrs
from attrs.validators import ge, instance_of

from .._callbacks import check_not_async, plain_result
from .._nursery import leaves
from ..errors import StepFailed, retry_advice
from ..values import in_seconds

ErrorTypes = type[Exception] | tuple[type[Exception], ...]


@attrs.frozen
class Retry:
    """Further attempts after a failure, with exponential backoff.

    An error that no retry can cure, such as a model's 401, is final. One that says how long to
    wait, such as a 429 with ``Retry-After``, waits that long, even past ``max_delay``.

    Args:
        attempts: How many tries there are in all, the first included.
        initial_delay: Seconds before the second attempt.
        multiplier: Each delay is this many times the one before.
        max_delay: No delay is longer. The default is 300 s, or ``initial_delay`` if that is more.
        jitter: Each delay is stretched by a random fraction of up to this.
        on: The errors to retry: a type, a tuple of types, or a predicate. Of an exception group,
            one chosen member is enough.
    """

    attempts: int = attrs.field(validator=[instance_of(int), ge(1)])
    initial_delay: float = attrs.field(default=1.0, converter=in_seconds, validator=ge(0))
    multiplier: float = attrs.field(default=2.0, validator=ge(1), kw_only=True)
    max_delay: float = attrs.field(converter=in_seconds, validator=ge(0), kw_only=True)
    jitter: float = attrs.field(default=0.1, validator=ge(0), kw_only=True)
    on: ErrorTypes | Callable[[BaseException], bool] = attrs.field(default=Exception, kw_only=True)

    @on.validator
    def _check_on(self, _: object, on: object) -> None:
        if not all(isinstance(e, type) for e in on) if isinstance(on, tuple) else not callable(on):
            raise TypeError(f"on must be an exception type, a tuple of them or a predicate: {on!r}")
        check_not_async(on, "on")

    @max_delay.default
    def _five_minutes_or_the_first_delay(self) -> float:
        return max(300.0, self.initial_delay)

    def delay_after(self, attempt: int, error: BaseException) -> float | None:
        """Seconds until the next attempt, or ``None`` if there is to be none."""
        advice = [retry_advice(leaf) for leaf in leaves(error)]
        if attempt >= self.attempts or any(each.permanent for each in advice):
            return None
        if not any(map(self._chooses, leaves(error))):
            return None
        try:
            delay = self.initial_delay * float(self.multiplier) ** (attempt - 1)
        except OverflowError:
            delay = self.max_delay
        stretch = 1 + random.uniform(0, self.jitter)
        return max(min(delay * stretch, self.max_delay), *(each.after * stretch for each in advice))

    def _chooses(self, error: BaseException) -> bool:
        if self.on is Exception:
            # The default retries all but SystemExit, even a stray asyncio.CancelledError.
            return not isinstance(error, SystemExit)
        if isinstance(error, StepFailed) and error.__cause__ is not None:
            if any(map(self._chooses, leaves(error.__cause__))):
                return True
            if not isinstance(self.on, type | tuple):
                return False  # a predicate is shown only the cause
        if isinstance(self.on, type | tuple):
            return isinstance(error, self.on)
        return plain_result(self.on(error), "on")
