"""``store.queue(name)``."""

import math
from functools import partial

import attrs
import trio

from ...runtime.flow import Flow
from ...runtime.queue import Backlog
from ...runtime.retry import Retry
from ...runtime.sorter import Sorter
from ...runtime.statistics import Tally
from ..database import Database
from ..retention import prune_sessions, prune_triggers
from .admission import Admissions
from .backlog import StoreBacklog
from .claims import Claims
from .records import QueueStatistics, queue_statistics
from .rows import Queue

# Without a Retry a failure is final, but a death is not: the trigger may never have started.
_DEATHS_WITHOUT_RETRY = 5


@attrs.frozen
class StoreQueue:
    """Pass it to ``AmbientAgent`` as ``queue=``. Any number of processes may share one."""

    _database: Database = attrs.field(repr=False)
    _queue: Queue
    _max_backlog: int = attrs.field(validator=attrs.validators.ge(1))
    _lease: float = attrs.field(validator=attrs.validators.gt(0))
    _retention: float

    async def statistics(self) -> QueueStatistics:
        """The durable totals, of all processes. Finished triggers count until they expire."""
        return await self._database.read(partial(queue_statistics, queue=self._queue.name))

    def backlog(self, flow: Flow, retry: Retry | None, sorter: Sorter, tally: Tally) -> Backlog:
        """For ``AmbientAgent``."""
        attempts = retry.attempts if retry else _DEATHS_WITHOUT_RETRY
        admissions = Admissions(self._queue, flow, self._max_backlog)
        claims = Claims(self._queue, flow.throttle, self._lease, attempts)
        return StoreBacklog(self._database, admissions, claims, sorter, tally, self._prune_forever)

    async def _prune_forever(self) -> None:
        while True:
            for prune in (partial(prune_triggers, queue=self._queue.name), prune_sessions):
                step = partial(prune, retention=self._retention)
                while await self._database.run(step, patience=math.inf):
                    pass
            await trio.sleep(min(60.0, self._retention / 2))
