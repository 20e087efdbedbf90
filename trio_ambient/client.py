"""``Client``: a store's queues for code that does not run in Trio, such as a Django view."""

import math
import os
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import Any, Self, TypeVar

from .errors import AmbientError
from .queue.interface import NOW
from .queue.records import RunRecord, not_found, result_of
from .queue.signals import checked_signal, too_many_signals
from .queue.states import FINAL
from .run.intake import checked_due, submitted_run
from .stores.blocking import BlockingDatabase
from .stores.drivers.application import statements_on
from .stores.drivers.driver import Statements
from .stores.queue import inbox, operations, records
from .stores.queue.changes import Operation, QueueProcedure
from .stores.queue.rows import QueueName, body_of
from .stores.store import check_queue_name
from .stores.text import readable
from .values import seconds

__all__ = ["Client"]

T = TypeVar("T")

_FIRST_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.25


class Client:
    """Sends runs and signals to a store, and follows runs. Every call blocks, and none needs Trio.

    Make one for the whole program. It keeps one connection, which threads take turns on, and
    which it opens again after an outage or a fork. From asyncio, call it in ``asyncio.to_thread``.
    While the store is away, a call raises ``store.unavailable``.

    Args:
        location: A SQLite file or a ``postgresql://`` URL, as for ``open_store``. It may be the
            application's own database, to which the store's tables are then added.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._database = BlockingDatabase(os.fspath(location))
        self._allowances = _Allowances()
        # Now, since on SQLite creating the tables would wait for the first caller's transaction.
        try:
            self._database.read(lambda tx: None)
        except AmbientError as error:
            if error.code != "store.unavailable":  # an application may start before its database
                raise

    def submit(
        self,
        queue: str,
        payload: Any,
        *,
        id: str | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        priority: float | timedelta | None = None,
        connection: Any = None,
    ) -> str:
        """Queue a run, as ``StoreQueue.submit`` does, and give its id.

        A full queue raises ``agent.ambient.queue_full`` at once. After ``store.unavailable`` the
        run may have been queued: pass an ``id`` to make a repeat harmless.

        Args:
            connection: The application's own connection to the store's database: one of
                ``sqlite3`` or psycopg, Django's ``connection``, or a SQLAlchemy ``Session`` or
                ``Connection``. The run then exists only if that transaction commits.
        """
        name = _queue_name(queue)
        due = checked_due(delay, at)
        run = submitted_run(payload, id, priority)
        body = body_of(run.triggers[0])

        def add(tx: Statements) -> str | None:
            if self._allowances.take(tx, name, "run" if due == NOW else "delayed run", run.bytes):
                return inbox.add_run(tx, name, run, body, due, has_id=id is not None)
            return None if id is None else inbox.earlier_run(tx, name, run, body)

        if (run_id := self._write(add, connection)) is None:
            raise AmbientError("agent.ambient.queue_full", f"the queue {queue!r} is full")
        return run_id

    def signal(
        self,
        queue: str,
        name: str,
        payload: Any = None,
        *,
        id: str | None = None,
        tenant: object = None,
        owner: object = None,
        connection: Any = None,
    ) -> None:
        """Send a signal to a queue's runs, as ``StoreQueue.signal`` does.

        With ``connection``, as for ``submit``, it is sent only if that transaction commits. It then
        counts as sent at this call.
        """
        to = _queue_name(queue)
        checked = partial(checked_signal, name, payload, id, tenant, owner=owner)
        signal = checked(False)

        def add(tx: Statements) -> bool:
            if tenant is None and inbox.has_tenants(tx, to):
                checked(True)  # raises
            if fits := self._allowances.take(tx, to, "signal", signal.bytes):
                inbox.add_signal(tx, to, signal)
            return fits

        if not self._write(add, connection):
            raise too_many_signals()

    def record(self, run_id: str) -> RunRecord:
        """The run as it is now. Raises ``run.not_found`` for an unknown or uncommitted one."""
        while True:  # it may join a batch between the two reads
            read = partial(records.read, numbers=[self._locate(run_id).number])
            for record in self._database.read(read).records_nowait():
                return record

    def result(self, run_id: str, *, timeout: float | timedelta | None = None) -> Any:
        """Wait for what the run gives, as JSON. It raises what ``RunHandle.result`` does.

        After ``timeout`` it raises ``TimeoutError``, and leaves the run alone. An outage that
        begins during the wait is waited out, until then.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else seconds(timeout, "timeout"))
        record, pause = self._record_if_ended(run_id), _FIRST_POLL_SECONDS
        while record is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"run {run_id} has not ended yet")
            time.sleep(min(pause, left))
            pause = min(1.25 * pause, _LONGEST_POLL_SECONDS)
            try:
                record = self._record_if_ended(run_id)
            except AmbientError as error:
                if error.code != "store.unavailable" or time.monotonic() >= deadline:
                    raise
        return result_of(record)

    def cancel(self, run_id: str) -> bool:
        """Cancel the run for good. True if it had not ended; it may still be cleaning up."""
        while True:
            found = self._locate(run_id)
            queue = QueueName(readable(found.queue))
            cancel = Operation(operations.cancel, (found.number,), found.number)
            procedure = partial(QueueProcedure(queue, None), operations=[cancel])
            [was_open] = self._database.write(procedure, [queue.lock])
            if was_open is not None:  # or else it has just joined a batch
                return bool(was_open)

    def close(self) -> None:
        """Close the connection. Later calls raise ``store.closed``."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client of {self._database.name}>"

    def _write(self, write: Callable[[Statements], T], connection: Any) -> T:
        if connection is None:
            return self._database.write(write)
        self._database.check_open()
        if not self._database.has_opened:
            self._database.read(lambda tx: None)
        return write(statements_on(connection, self._database.name))

    def _record_if_ended(self, run_id: str) -> RunRecord | None:
        if (found := self._locate(run_id)).state in FINAL:
            read = partial(records.read, numbers=[found.number], whole_batches=False)
            for record in self._database.read(read).records_nowait():
                if record.status in FINAL:  # or else it has just been retried
                    return record
        return None

    def _locate(self, run_id: str) -> records.Located:
        locate = partial(records.locate, runs=[run_id])
        queues: list[QueueName] | None = None
        while (found := self._database.read(locate)[0]) is None:
            if queues == []:
                raise not_found(run_id)
            # It may still be in the inbox. Queues take turns, so a long one delays no other.
            queues = [
                queue
                for queue in queues or self._database.read(inbox.queues_with_rows)
                if self._database.write(partial(inbox.take_some, queue=queue), [queue.lock])
            ]
        return found


class _Allowances:
    """Counting a queue's room at every call would double the cost of a call. So after each count,
    a client may use a share of that room for a short time. Near the bound, it counts every time."""

    _SHARES = 32
    _SECONDS = 1.0
    _MAX_QUEUES = 1000

    def __init__(self) -> None:
        self._left: dict[tuple[str, str], tuple[int, float, float]] = {}  # rows, bytes, until when

    def take(self, tx: Statements, queue: QueueName, kind: inbox.Kind, size: int) -> bool:
        rows, room, until = self._left.get((queue.stored, kind), (0, 0.0, 0.0))
        if rows < 1 or room < size or until < time.monotonic():
            counted = inbox.room(tx, queue, kind)
            if not counted.fits(size):
                return False
            rows, room = counted.rows // self._SHARES, counted.bytes / self._SHARES
            until = time.monotonic() + self._SECONDS
            if len(self._left) > self._MAX_QUEUES:
                self._left.clear()
        self._left[queue.stored, kind] = (rows - 1, room - size, until)
        return True


@lru_cache(maxsize=256)
def _queue_name(queue: str) -> QueueName:
    check_queue_name(queue)
    return QueueName(queue)
