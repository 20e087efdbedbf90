"""Sends operations to a queue, from Trio's thread."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any
from weakref import WeakValueDictionary

import trio

from ...errors import AmbientError, IntakeClosed
from ...queue.admission import PendingLimits, Refusal
from ...queue.flow import Flow
from ...queue.interface import NOW, Due, Sender, too_many_bytes
from ...queue.states import RunState
from ..database import PATIENCE_SECONDS, Database, DatabaseRequest
from . import operations
from .changes import Operation, QueueProcedure
from .rows import QueueName, body_of

_FULL_RETRY_SECONDS = 0.1
_RETRYING_AT_ONCE = 16
_MAX_BYTES_AT_ONCE = 8 * 2**20
_MAX_BYTES_OF_SENDERS = 128 * 2**20


class QueueClient:
    """Without the workers' ``flow``, what it puts in waits for a worker to classify it."""

    def __init__(self, database: Database, queue: QueueName, flow: Flow | None) -> None:
        self.database = database
        self.queue = queue
        self.procedure = QueueProcedure(queue, flow)
        self._waiting_for_room = trio.lowlevel.ParkingLot()
        # Senders that wait for the same room stand in one line, and only its front keeps trying.
        self._lines: WeakValueDictionary[object, trio.Semaphore] = WeakValueDictionary()
        self._in_line: dict[trio.CancelScope, Sender] = {}
        self._times_room_was_made = 0
        self._bytes_of_senders = 0

    def send(self, operation: Operation, size: int = 0) -> DatabaseRequest:
        """It is carried out even if nobody waits for it, unless the store closes first."""
        return self.database.submit(
            DatabaseRequest(self.procedure, operation, self.queue.lock, True, size)
        )

    async def ask(self, operation: Operation, patience: float = PATIENCE_SECONDS) -> Any:
        """If cancelled, it has had its whole effect or none."""
        return await self.database.ask(
            DatabaseRequest(self.procedure, operation, self.queue.lock), patience
        )

    def wake_senders(self) -> None:
        """There may be room now."""
        self._times_room_was_made += 1
        self._waiting_for_room.unpark_all()

    def refuse_closed_senders(self) -> None:
        for waiting, sender in self._in_line.items():
            if sender.closed:
                waiting.cancel()
        self.wake_senders()

    async def put(
        self,
        runs: Sequence[RunState],
        sender: Sender,
        limits: PendingLimits,
        due: Due,
        *,
        has_tenants: bool | None = None,
    ) -> list[operations.Accepted]:
        """``Inlet.put``. It waits for room, and through an outage."""
        # A sender holds its payload while it waits, so a thousand of them could exhaust memory.
        if sender.can_refuse and self._bytes_of_senders > min(limits.bytes, _MAX_BYTES_OF_SENDERS):
            raise too_many_bytes()
        offers, classified = _offers_of(runs), self.procedure.flow is not None
        held, size = sum(run.bytes for run, _ in offers), sum(len(body) for _, body in offers)
        put = Operation(
            operations.put,
            (limits.for_own_runs() if sender.is_own_run else limits, due, classified, has_tenants),
            None,
            offers,
        )
        line: trio.Semaphore | None = None
        self._bytes_of_senders += held
        try:
            async with AsyncExitStack() as waiting:
                while not sender.closed:
                    seen = self._times_room_was_made
                    answer = await self.database.result_of(self.send(put, size))
                    if isinstance(answer, list):
                        return answer
                    sender.raise_unless_it_may_wait(answer)
                    if line is None:
                        await waiting.enter_async_context(sender.while_full())
                        line = await self._reach_front(sender, answer, runs[0], due)
                        waiting.callback(line.release)
                    if seen == self._times_room_was_made:
                        # Time-limited, because another process may make room without telling us.
                        with trio.move_on_after(_FULL_RETRY_SECONDS):
                            await self._waiting_for_room.park()
        finally:
            self._bytes_of_senders -= held
        raise IntakeClosed

    async def _reach_front(
        self, sender: Sender, refusal: Refusal, run: RunState, due: Due
    ) -> trio.Semaphore:
        """The caller must release the line that this gives."""
        room = (refusal, run.tenant if refusal == "tenant" else None, due == NOW)
        line = self._lines.setdefault(room, trio.Semaphore(_RETRYING_AT_ONCE))
        with trio.CancelScope() as waiting:
            self._in_line[waiting] = sender
            try:
                await line.acquire()
                return line
            finally:
                del self._in_line[waiting]
        raise IntakeClosed


def _offers_of(runs: Sequence[RunState]) -> list[tuple[RunState, str]]:
    """The first runs, as JSON. One that cannot be stored raises only when it has come first."""
    offers, size = [], 0
    for run in runs:
        try:
            offers.append((run, body := body_of(run.triggers[0])))
        except AmbientError:
            if not offers:
                raise
            break
        if (size := size + len(body)) > _MAX_BYTES_AT_ONCE:
            break
    return offers
