"""``RunHandle``: the way to a run, wherever it is kept."""

from typing import Any, NoReturn, Protocol

import trio

from ..queue.approvals import Decision, approval_not_found
from ..queue.records import RunRecord, as_record, not_found, result_of
from ..queue.states import FILTERED, SKIPPED, RunState
from .approval import Approval, ApprovalDirectory


class RunDirectory(Protocol):
    """Finds a handle's run. Each method raises ``run.not_found`` for an unknown one."""

    async def record(self, handle: "RunHandle") -> RunRecord: ...

    async def final_record(self, handle: "RunHandle") -> RunRecord:
        """Wait for the run's end."""

    async def cancel(self, handle: "RunHandle") -> bool: ...


class QueueDirectory(RunDirectory, ApprovalDirectory, Protocol):
    """Finds one queue's runs and approvals."""

    async def approvals(self, limit: int, run_id: str | None = None) -> list[Approval]:
        """The open ones, or all of one run's. Oldest first."""

    async def approval(self, approval_id: str) -> Approval: ...


class RunHandle:
    """What ``submit`` and ``deliver`` give. ``id`` is the run's, for life.

    The handle of a trigger that has joined a batch follows the batch's run.
    """

    __slots__ = ("_directory", "_run", "id")

    def __init__(self, id: str, directory: RunDirectory, run: RunState | None = None) -> None:
        self.id = id
        self._directory = directory
        self._run = run  # in memory, so that a handle outlasts the queue's bounded history

    async def record(self) -> RunRecord:
        """The run as it is now. Cancelling changes nothing."""
        return await self._directory.record(self)

    async def result(self) -> Any:
        """Wait, through retries and suspensions, for what the run gives.

        Raises ``run.dead``, ``run.cancelled`` or ``run.skipped`` if it did not complete.
        Cancelling the wait leaves the run alone.
        """
        return result_of(await self._directory.final_record(self))

    async def cancel(self) -> bool:
        """Cancel the run for good. True if it had not ended; it may still be cleaning up.

        If this call is itself cancelled, it has had its whole effect or none.
        """
        return await self._directory.cancel(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunHandle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<RunHandle {self.id}>"


class NoRuns:
    """The directory of an in-memory ambient agent that has never run."""

    async def record(self, handle: RunHandle) -> NoReturn:
        raise not_found(handle.id)

    final_record = cancel = record

    async def approvals(self, limit: int, run_id: str | None = None) -> list[Approval]:
        await trio.lowlevel.checkpoint()
        return []

    async def approval(self, approval_id: str) -> NoReturn:
        raise approval_not_found(approval_id)

    async def decide(self, approval_id: str, decision: Decision) -> NoReturn:
        raise approval_not_found(approval_id)


class FilteredOut:
    """The directory for triggers that were filtered out, which no queue keeps."""

    def __init__(self, queue: str) -> None:
        self._queue = queue

    async def record(self, handle: RunHandle) -> RunRecord:
        await trio.lowlevel.checkpoint()
        run = handle._run
        assert run is not None
        run.state, run.note = SKIPPED, FILTERED
        run.accepted_at = run.finished_at = run.triggers[0].received_at.timestamp()
        return as_record(run, self._queue, None)

    final_record = record

    async def cancel(self, handle: RunHandle) -> bool:
        await trio.lowlevel.checkpoint()
        return False
