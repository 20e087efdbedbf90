"""The senders that wait for room in a full queue."""

from collections.abc import Callable

import attrs
import trio

from ...errors import IntakeClosed
from ..admission import Refusal
from ..interface import Sender
from ..states import RunState


@attrs.define(eq=False)
class _Waiting:
    task: trio.lowlevel.Task
    run: RunState
    sender: Sender
    enter: Callable[[RunState], object]
    result: object = None
    refused: bool = False


class WaitingSenders:
    """Lets senders in by order of arrival, so that a fast one cannot starve the others.

    A sender's run enters at the moment that there is room, before its task wakes. So nobody can
    take the room in between, and a cancelled sender's run has not entered.
    """

    def __init__(
        self, refusal: Callable[[RunState, Sender], Refusal | None], on_leaving: Callable[[], None]
    ) -> None:
        self._on_leaving = on_leaving
        self.waiting: dict[_Waiting, None] = {}
        self.bytes = 0
        self._refusal = refusal

    async def wait(
        self, run: RunState, sender: Sender, enter: Callable[[RunState], object]
    ) -> object:
        """Gives what ``enter(run)`` returned."""
        waiting = _Waiting(trio.lowlevel.current_task(), run, sender, enter)
        self.waiting[waiting] = None
        self.bytes += run.bytes

        def abort(_: object) -> trio.lowlevel.Abort:
            self._remove(waiting)
            return trio.lowlevel.Abort.SUCCEEDED

        try:
            with sender.waiting():
                await trio.lowlevel.wait_task_rescheduled(abort)
        except BaseException:
            self._on_leaving()  # it may have been holding up smaller runs
            raise
        if waiting.refused:
            raise IntakeClosed
        return waiting.result

    def let_in(self) -> None:
        while (waiting := self._next_that_fits()) is not None:
            waiting.result = waiting.enter(waiting.run)
            self._wake(waiting)

    def is_short_of_bytes(self) -> bool:
        """Whether a large run is waiting, which smaller ones must not keep passing."""
        first = next(iter(self.waiting))
        return first.run.not_before is None and self._refusal(first.run, first.sender) == "bytes"

    def refuse_closed(self, *, everyone: bool = False) -> None:
        for waiting in [each for each in self.waiting if everyone or each.sender.closed]:
            waiting.refused = True
            self._wake(waiting)

    def _next_that_fits(self) -> _Waiting | None:
        for waiting in self.waiting:
            refusal = self._refusal(waiting.run, waiting.sender)
            if refusal is None:
                return waiting
            # A full tenant, or a full schedule of delayed runs, holds up nobody else.
            if refusal != "tenant" and waiting.run.not_before is None:
                break
        return None

    def _wake(self, waiting: _Waiting) -> None:
        self._remove(waiting)
        trio.lowlevel.reschedule(waiting.task)

    def _remove(self, waiting: _Waiting) -> None:
        del self.waiting[waiting]
        self.bytes -= waiting.run.bytes
