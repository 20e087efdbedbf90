"""How a commit reaches the tasks that wait for it, in this process and in others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import attrs
import trio

from ..queue.states import RunState
from ..queue.table import Totals


@attrs.frozen
class QueueNotice:
    """A queue as a transaction of this process left it, and what happened in that transaction."""

    topic: str
    totals: Totals
    now: float
    origin: object = None
    ended: Sequence[RunState] = ()
    stopping: Sequence[RunState] = ()


OnNotice = Callable[[QueueNotice | None], None]
"""``None`` means that another process has changed the queue."""


class Notices:
    """Used only on Trio's thread. A broadcast is a queue's topic, or the id of a run that ended."""

    def __init__(self) -> None:
        self._listeners: dict[OnNotice, str] = {}
        self._awaited: dict[str, set[trio.Event]] = {}

    @property
    def runs_awaited(self) -> int:
        return len(self._awaited)

    @contextmanager
    def listening(self, topic: str, listener: OnNotice) -> Iterator[None]:
        self._listeners[listener] = topic
        try:
            yield
        finally:
            del self._listeners[listener]

    @contextmanager
    def awaiting(self, run_id: str) -> Iterator[trio.Event]:
        """The event is set when the run may have ended."""
        self._awaited.setdefault(run_id, set()).add(event := trio.Event())
        try:
            yield event
        finally:
            self._awaited[run_id].remove(event)
            if not self._awaited[run_id]:
                del self._awaited[run_id]

    def publish(self, notice: QueueNotice) -> None:
        for listener, topic in self._listeners.items():
            if topic == notice.topic:
                listener(notice)
        for run in notice.ended if self._awaited else ():
            self._wake(run.id)

    def hear(self, broadcast: str | None) -> None:
        for listener, topic in self._listeners.items():
            if broadcast in (topic, None):
                listener(None)
        for run_id in self._awaited if broadcast is None else [broadcast]:
            self._wake(run_id)

    def _wake(self, run_id: str) -> None:
        for event in self._awaited.get(run_id, ()):
            event.set()
