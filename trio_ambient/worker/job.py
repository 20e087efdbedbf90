"""A run in the hands of a worker, for one attempt."""

import attrs
import trio

from ..queue.states import RunState
from ..run.follow_ups import FollowUpIds


@attrs.define(eq=False)
class Job:
    run: RunState  # with a store, as it was when claimed
    attempt: int
    scope: trio.CancelScope | None = None  # set while it runs
    stopped: str | None = None  # why that scope was cancelled
    result: object = None
    task: trio.lowlevel.Task | None = None
    follow_up_ids: FollowUpIds | None = None
    error: Exception | None = None  # one that the attempt must raise instead of working

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason
        if self.scope is not None:
            self.scope.cancel(reason)
