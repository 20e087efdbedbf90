"""What stands between intake and the dispatcher: memory, SQLite or PostgreSQL."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from datetime import datetime
from typing import NamedTuple, Protocol

import attrs
import trio

from ..errors import AmbientError, IntakeClosed, TenantFull
from ..run.approval import Approval
from ..run.handle import RunHandle
from ..sources.delivery import Commit
from ..usage import Usage
from ..worker.job import Job
from .admission import Refusal
from .approvals import ApprovalState
from .states import Ending, RunState


@attrs.define(eq=False)
class Sender:
    """Who puts a run in. That decides what happens when there is no room."""

    can_refuse: bool = False
    is_own_run: bool = False  # were it to wait for room, it might be waiting for itself
    closed: bool = False
    until_yield: int = 0  # deliveries left before it lets other tasks run
    patience: float | None = None  # how long it waits before it gets `trio.TooSlowError`

    def waiting(self) -> AbstractContextManager[object]:
        return nullcontext() if self.patience is None else trio.fail_after(self.patience)

    def raise_unless_it_may_wait(self, refusal: Refusal) -> None:
        if self.closed:
            raise IntakeClosed
        if refusal == "tenant" and self.can_refuse:
            raise TenantFull
        if self.is_own_run:
            raise AmbientError(
                "agent.ambient.queue_full",
                "this run's follow-ups have filled its queue to twice `max_pending_bytes`",
            )


def too_many_bytes() -> IntakeClosed:
    return IntakeClosed("agent.ambient.queue_full", "the queue is past `max_pending_bytes`")


class Due(NamedTuple):
    """When a submitted run is due: one of the two, or neither for now."""

    delay: float | None = None
    at: datetime | None = None


NOW = Due()


class Backlog(Protocol):
    """One ``AmbientAgent.run``'s view of a queue. It keeps that run's ``Counters``.

    Only a run that may start is claimed, so no other kind of wait holds a slot.
    """

    durable: bool

    @property
    def depth(self) -> int:
        """How many runs are pending or suspended, as far as this process knows."""

    def serving(self) -> AbstractAsyncContextManager[None]:
        """Surrounds all other calls. On exit, accounts for every run that did not finish."""

    async def pace(self, run: RunState) -> None:
        """Before a request's ``put``: let runs that are about to finish go first."""

    async def put(
        self, run: RunState, sender: Sender, commit: Commit | None = None, due: Due = NOW
    ) -> RunHandle:
        """The queue's half of ``Deliver``."""

    async def wait_for_work(self) -> int:
        """How many runs are worth claiming, once there are any; 0 when there never will be."""

    async def claim(self, limit: int) -> Sequence[Job]:
        """Start the next attempt of up to ``limit`` runs."""

    def claim_nowait(self) -> Job | None:
        """Claim one, if that needs no waiting."""

    def settle(self, job: Job, ending: Ending) -> None:
        """Give back a claimed job. Not async, so that a cancelled run needs no shield for it."""

    def spend(self, job: Job, usage: Usage) -> None:
        """Charge a model request to the run and to its budgets."""

    async def wait_for_budget(self, job: Job) -> float:
        """Seconds until the run's budgets have something left: 0 if they have now."""

    async def request_approval(
        self, job: Job, asked: ApprovalState
    ) -> tuple[Approval, ApprovalState, float]:
        """The run's approval of exactly this, for users and for us; and the queue's time."""

    async def withdraw_approval(self, job: Job, place: str) -> None: ...

    def has_work_in_hand(self) -> bool:
        """Whether a drain would still wait for a run."""

    def drain(self, deadline: float) -> None:
        """Senders have been closed: refuse those that wait. Work ends by ``deadline``."""

    def finish(self) -> None:
        """The sources have ended: let ``wait_for_work`` end once every run has."""
