"""What errors that were raised together, by parallel tasks, mean for a run."""

from collections.abc import Iterable

import trio

from .._nursery import leaves
from ..errors import Defer, FailRun

Steering = Defer | FailRun


def steering_error(errors: Iterable[BaseException]) -> Steering | None:
    """The one that decides, or ``None`` if that is an ordinary error.

    The order is: a final ``FailRun``, any ``FailRun``, an ordinary error, and the longest deferral.
    """
    found = [leaf for e in errors for leaf in leaves(e) if not isinstance(leaf, trio.Cancelled)]
    if failures := [error for error in found if isinstance(error, FailRun)]:
        return min(failures, key=lambda failure: failure.retry)
    deferrals = [error for error in found if isinstance(error, Defer)]
    if len(deferrals) < len(found):
        return None
    return max(deferrals, key=lambda deferral: deferral.seconds, default=None)
