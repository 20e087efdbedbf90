"""Finds, awaits and cancels the runs of a store, in any of its queues."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import trio

from ...errors import AmbientError
from ...queue.approvals import Decision, approval_not_found
from ...queue.records import RunPage, RunRecord, Search, not_found
from ...queue.states import FINAL
from ...run.approval import Approval, ApprovalDirectory, as_approval
from ...run.handle import RunHandle
from ..database import PATIENCE_SECONDS, Database, DatabaseRequest
from ..drivers.driver import Transaction
from ..text import readable
from . import approvals, inspection, operations, records
from .approvals import Found
from .changes import Operation
from .client import QueueClient
from .rows import QueueName


class StoreDirectory:
    """A ``RunDirectory``. Where a method takes a ``run``, that is its id or its number."""

    def __init__(self, database: Database) -> None:
        self._database = database
        # One client for each queue, so that operations from many tasks share a procedure.
        self.client = lru_cache(maxsize=256)(
            lambda text: QueueClient(database, QueueName(text), None)
        )

    async def record(self, handle: RunHandle) -> RunRecord:
        return await self.get(handle.id)

    async def final_record(self, handle: RunHandle) -> RunRecord:
        run_id, notices = handle.id, self._database.notices
        while True:
            with notices.awaiting(run_id) as may_have_ended:
                found = await self._locate(run_id, math.inf)
                if found.state in FINAL:
                    if (record := await self.get(found.number, math.inf)).status in FINAL:
                        return record
                elif found.id != run_id:
                    run_id = found.id  # it has joined a batch
                elif await self._will_hear_of_end(found):
                    await may_have_ended.wait()
            if crowd := notices.runs_awaited // 100:
                # On SQLite, any other process's commit wakes all who wait. Keep that cost bounded.
                await trio.sleep(0 if self._database.driver.broadcasts else min(0.02 * crowd, 1))

    async def cancel(self, handle: RunHandle) -> bool:
        while (was_open := await self.change(handle.id, operations.cancel)) is None:
            pass
        return bool(was_open)

    async def get(self, run: int | str, patience: float = PATIENCE_SECONDS) -> RunRecord:
        for _ in range(2):  # it may join a batch between two of the read's statements
            request = DatabaseRequest(records.read_each, run, writes=False)
            undecoded: records.UndecodedRuns | None = await self._database.ask(request, patience)
            if undecoded is not None:
                return (await undecoded.records())[0]
        raise _not_found(run)

    async def find(self, queue: str | None, search: Search) -> RunPage:
        undecoded, older = await self._database.read(lambda tx: inspection.find(tx, queue, search))
        return RunPage(await undecoded.records(), older)

    async def change(self, run: int | str, operation: Callable[..., Any]) -> Any:
        """Apply ``operation(change, number)`` under the lock of the run's queue."""
        found = await self._locate(run)
        client = self.client(readable(found.queue))
        return await client.ask(Operation(operation, (found.number,), found.number))

    async def approvals(
        self, queue: str | None, limit: int, run_id: str | None, owner: ApprovalDirectory
    ) -> list[Approval]:
        """``owner`` is what the approvals will send their decisions through."""
        number = None if run_id is None else (await self._locate(run_id)).number

        def read(tx: Transaction) -> tuple[list[Found], float]:
            if number is not None:
                return approvals.of_run(tx, number)[:limit], tx.now
            return approvals.oldest_open(tx, records.stored_queues(tx, queue), limit), tx.now

        found, now = await self._database.read(read)
        return [
            as_approval(state, readable(its_queue), owner, now) for state, its_queue, _ in found
        ]

    async def approval(self, approval_id: str, owner: ApprovalDirectory) -> Approval:
        (state, queue, _), now = await self._find_approval(approval_id)
        return as_approval(state, readable(queue), owner, now)

    async def decide(self, approval_id: str, decision: Decision) -> Approval:
        (_, queue, number), _ = await self._find_approval(approval_id)
        decide = Operation(operations.decide, (number, approval_id, decision), number)
        state, now = await self.client(readable(queue)).ask(decide)
        return as_approval(state, readable(queue), self, now)

    async def _find_approval(self, approval_id: str) -> tuple[Found, float]:
        found, now = await self._database.read(lambda tx: (approvals.find(tx, approval_id), tx.now))
        if found is None:
            raise approval_not_found(approval_id)
        return found, now

    async def _locate(self, run: int | str, patience: float = PATIENCE_SECONDS) -> records.Located:
        request = DatabaseRequest(records.locate, run, writes=False)
        found: records.Located | None = await self._database.ask(request, patience)
        if found is None:
            raise _not_found(run)
        return found

    async def _will_hear_of_end(self, found: records.Located) -> bool:
        if not self._database.driver.broadcasts:
            return True
        announce = Operation(operations.announce_end, (found.number,), found.number)
        return bool(await self.client(readable(found.queue)).ask(announce, math.inf))


def _not_found(run: int | str) -> AmbientError:
    if isinstance(run, int):
        return AmbientError("store.no_such_run", f"there is no run {run}")
    return not_found(run)
