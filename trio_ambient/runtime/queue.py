"""What stands between intake and the dispatcher: memory, SQLite or PostgreSQL."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from ..triggers.delivery import Commit
from .flow import Flow
from .job import Ending, Job
from .retry import Retry
from .sorter import Sorter
from .statistics import Tally


class Backlog(Protocol):
    """One ``AmbientAgent.run``'s view of a queue. It keeps the run's ``Tally``.

    A job is ready when it is the oldest open one of both its key and its session, its debounce
    or retry delay is over, and the throttle allows. Only ready jobs are claimed, so no other
    kind of wait holds a slot.
    """

    durable: bool

    def serving(self) -> AbstractAsyncContextManager[None]:
        """Surrounds all other calls. On exit, accounts for every job that did not finish."""

    async def put(self, job: Job, commit: Commit | None) -> None:
        """The queue's half of ``Deliver``."""

    async def wait_for_work(self) -> int:
        """How many jobs are worth claiming, once there are any; 0 when there never will be."""

    async def claim(self, limit: int) -> Sequence[Job]:
        """Take up to ``limit`` ready jobs, each with its next ``attempt``."""

    def claim_nowait(self) -> Job | None:
        """Take a ready job, if that needs no waiting."""

    def settle(self, job: Job, ending: Ending) -> None:
        """Give back a claimed job. Not async, so that a cancelled run needs no shield for it."""

    def drain(self) -> None:
        """Refuse further jobs, those that wait for room included."""

    def finish(self) -> None:
        """No further job will be put: let ``wait_for_work`` end once all have finished."""


class TriggerQueue(Protocol):
    def backlog(self, flow: Flow, retry: Retry | None, sorter: Sorter, tally: Tally) -> Backlog: ...
