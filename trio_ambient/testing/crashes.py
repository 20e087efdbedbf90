"""Make an attempt lose its worker at a chosen commit, while the process lives on."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal

import trio

from ..queue.approvals import attempt_has_ended
from ..queue.interface import Attempt
from ..queue.journal import Changes
from ..queue.states import LEASE_LOST, Ending, Outcome

ChooseCrash = Callable[[Attempt, Changes | None], Literal["before", "after"] | None]
"""Asked at each commit to the journal, and with ``None`` at the attempt's ending."""


class CrashingConsumer:
    """Stands between one attempt and its consumer. After a crash, it lets no write through."""

    def __init__(self, attempt: Attempt, choose: ChooseCrash) -> None:
        self._consumer = attempt.consumer
        self._choose = choose
        self._has_crashed = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._consumer, name)

    def record(self, attempt: Attempt, changes: Changes) -> Callable[[], Awaitable[float]]:
        if self._has_crashed:
            return _never_committed
        if (moment := self._choose(attempt, changes)) is None:
            return self._consumer.record(attempt, changes)
        if moment == "after":
            self._consumer.record(attempt, changes)
        self._has_crashed, attempt.stopped = True, LEASE_LOST
        attempt.scope.cancel()
        return _never_committed

    def settle(self, attempt: Attempt, ending: Ending) -> None:
        if self._has_crashed or self._choose(attempt, None) == "before":
            ending = Ending(Outcome.DEFERRED, wait=0)  # queued again, with no attempt spent
        self._consumer.settle(attempt, ending)


async def _never_committed() -> float:
    await trio.lowlevel.checkpoint()
    raise attempt_has_ended()
