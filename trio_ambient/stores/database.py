"""The store's one thread: how Trio tasks hand it work, and how they hear of what it committed.

Requests run in the order given. Those that arrive during one commit share the next transaction,
and so one sync of the disk. While the database is unavailable they stay in line and are tried
again, so no caller needs a retry loop. A cancelled task takes its request out of the line, which
is therefore no longer than the number of waiting tasks.

A request takes effect once at most, even if the reply to its commit is lost. The only one that
others may pass is a large one for which the disk has no room.
"""

import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import datetime
from typing import Any, TypeVar

import attrs
import trio

from ..errors import AmbientError
from ..queue.states import RunState
from ..queue.table import Totals
from .drivers.driver import Driver, InDoubt, NoRoom, Transaction, Unavailable

logger = logging.getLogger("trio_ambient.stores")

T = TypeVar("T")

PATIENCE_SECONDS = 30.0
CLOSE_SECONDS = 0.5
_MAX_BATCH = 256
_MAX_BATCH_BYTES = 8 * 2**20
_LOG_EVERY_SECONDS = 10.0
_REJOIN_SECONDS = 3.0  # during an outage, each process tries every second
_LARGE_BYTES = 32 * 1024
_NO_ROOM_RETRY_SECONDS = 1.0

# After a commit, the thread lets Trio's scheduler run four times before it starts the next, since
# the woken tasks send their next requests over that many turns: deliveries, endings, then a claim.
# Only speed depends on this. For the no-op handler of `benchmarks/durable.py` on SQLite, 100 runs
# take 3.4 commits with it and 5.7 without; with 4 slots, 25 and 37. PostgreSQL is much the same.
# Waiting up to 1 ms for as many requests as the last commit had gave 5.6 and 26, and adds latency.
_GATHER_TURNS = 4
_GATHER_SECONDS = 0.005  # the longest that it waits for those turns


Procedure = Callable[[Transaction, list[Any]], Sequence[Any]]
"""Handles all of a batch's items that name it, and gives one result for each.

It may be run again after a rollback, so it changes nothing but the database. It refuses an item by
giving an ``AmbientError`` as its result, and all by raising one before its first write. It
must be brief, because all other requests wait for it.
"""


@attrs.define(eq=False)
class DatabaseRequest:
    """One item for a procedure. Transactions that name the same ``lock`` exclude each other."""

    procedure: Procedure
    item: object
    lock: int | None = None
    writes: bool = True
    bytes: int = 0  # of what it writes, if that may be large
    give_up_at: float = math.inf  # on the monotonic clock; matters only during an outage
    set_aside_until: float = 0.0  # on that clock too, after the disk had no room for it
    now: float | None = None  # from the user's clock, if the store has one
    result: Any = None
    done: trio.Event = attrs.Factory(trio.Event)


@attrs.define
class Outcome:
    """What a transaction gives, which counts only if it commits."""

    results: dict[DatabaseRequest, Any] = attrs.Factory(dict)
    notices: list[Any] = attrs.Factory(list)


def commit(driver: Driver, batch: Sequence[DatabaseRequest], outcome: Outcome) -> None:
    """Run the requests in one transaction, and fill in ``outcome``."""
    groups: dict[Procedure, list[DatabaseRequest]] = {}
    for request in batch:
        groups.setdefault(request.procedure, []).append(request)
    locks = {request.lock for request in batch if request.lock is not None}
    with driver.transaction(locks, any(request.writes for request in batch), batch[-1].now) as tx:
        outcome.notices = tx.notices
        for procedure, requests in groups.items():
            try:
                results = procedure(tx, [request.item for request in requests])
            except AmbientError as refusal:
                results = [refusal] * len(requests)
            outcome.results.update(zip(requests, results, strict=True))


def alone(fn: Callable[[Transaction], object]) -> Procedure:
    """A procedure that shares its transaction with others, but not its statements."""
    return lambda tx, items: [fn(tx)]


@attrs.frozen
class QueueNotice:
    """A queue as a transaction of this process left it, and what happened in that transaction."""

    topic: str
    totals: Totals
    now: float
    origin: object = None
    ended: Sequence[RunState] = ()
    stopping: Sequence[RunState] = ()
    woken: Sequence[RunState] = ()
    sent_to: Mapping[str, str] = attrs.Factory(dict)  # the queues that have messages, by topic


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
            elif topic in notice.sent_to:
                listener(None)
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


class Database:
    def __init__(self, driver: Driver, clock: Callable[[], datetime] | None) -> None:
        self.driver = driver
        self.notices = Notices()
        self.away_at = -math.inf  # when it was last found unavailable, on the monotonic clock
        self._clock = clock
        self._token = trio.lowlevel.current_trio_token()
        self._line: dict[DatabaseRequest, None] = {}
        self._changed = threading.Condition()
        self._closing = threading.Event()
        self._gathered = threading.Event()
        self._opened = trio.Event()
        self._ended = trio.Event()
        self._error: Exception | None = None
        self._polls: dict[Callable[[], DatabaseRequest | None], float] = {}
        self._in_doubt: tuple[InDoubt, Outcome] | None = None
        self._logged_at = -math.inf

    @property
    def has_just_started(self) -> bool:
        """Whether other processes may still be connecting again. A user's clock is for tests."""
        return self._clock is None and time.monotonic() < self.driver.started_at + _REJOIN_SECONDS

    @asynccontextmanager
    async def opened(self, create: bool) -> AsyncIterator[None]:
        await trio.lowlevel.checkpoint()
        thread = threading.Thread(
            target=self._work, args=(create,), name="trio_ambient store", daemon=True
        )
        thread.start()
        try:
            await self._opened.wait()
            if self._error is not None:
                raise self._error
            yield
        finally:
            with self._changed:
                self._closing.set()
                self._changed.notify()
            self.notices.hear(None)  # whoever waits for a run now learns that the store is closed
            if not await self._ends_in_time():
                self.driver.interrupt()
            if await self._ends_in_time():
                thread.join()  # its work is done, so this does not block
            else:
                logger.warning("%s does not answer; its thread ends by itself", self.driver.name)

    def submit(self, request: DatabaseRequest) -> DatabaseRequest:
        """Put a request in line, where it stays until it is done or the store closes."""
        if self._clock is not None:
            request.now = self._clock().timestamp()  # here, since a mock clock needs Trio's thread
        with self._changed:
            if self._closing.is_set():
                request.result = self._closed()
                request.done.set()
            else:
                self._line[request] = None
                self._changed.notify()
        return request

    async def result_of(self, request: DatabaseRequest) -> Any:
        """Cancelling returns at once. The request then has its whole effect or none."""
        try:
            await request.done.wait()
        finally:
            if not request.done.is_set():
                with self._changed:
                    self._line.pop(request, None)
        if isinstance(request.result, Exception):
            raise request.result
        return request.result

    async def run(
        self,
        fn: Callable[[Transaction], T],
        *,
        lock: int | None = None,
        writes: bool = True,
        patience: float = PATIENCE_SECONDS,
    ) -> T:
        """Run ``fn`` in a transaction. Raises ``store.unavailable`` once ``patience`` is spent."""
        result: T = await self.ask(DatabaseRequest(alone(fn), None, lock, writes), patience)
        return result

    async def ask(self, request: DatabaseRequest, patience: float = PATIENCE_SECONDS) -> Any:
        """Like ``run``, for a request that shares its procedure with others."""
        await trio.lowlevel.checkpoint_if_cancelled()
        request.give_up_at = time.monotonic() + patience
        return await self.result_of(self.submit(request))

    async def read(self, fn: Callable[[Transaction], T], patience: float = PATIENCE_SECONDS) -> T:
        """``run`` without SQLite's write lock."""
        return await self.run(fn, writes=False, patience=patience)

    @contextmanager
    def polling(self, poll: Callable[[], DatabaseRequest | None], every: float) -> Iterator[None]:
        """Have the store's thread call ``poll``, and put any request that it gives in line.

        That goes on while Trio's thread is blocked. It needs the database's own clock.
        """
        if self._clock is None:
            with self._changed:
                self._polls[poll] = every
                self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                self._polls.pop(poll, None)

    async def _ends_in_time(self) -> bool:
        # Shielded, so that a cancelled program still leaves no thread and no descriptor.
        with trio.move_on_after(CLOSE_SECONDS, shield=True):
            await self._ended.wait()
        return self._ended.is_set()

    def _announce(
        self, finished: Sequence[DatabaseRequest], notices: Iterable[QueueNotice]
    ) -> None:
        for notice in notices:
            self.notices.publish(notice)
        for request in finished:
            request.done.set()

    def _wait_scheduler_turns(self, left: int) -> None:
        if left:
            self._call_in_trio(self._wait_scheduler_turns, left - 1)
        else:
            self._gathered.set()

    def _closed(self) -> AmbientError:
        return AmbientError("store.closed", f"{self.driver.name} has been closed")

    # What follows runs in the thread.

    def _work(self, create: bool) -> None:
        try:
            self.driver.open(create, lambda message: self._call_in_trio(self.notices.hear, message))
            self._call_in_trio(self._opened.set)
            self._serve()
        except Exception as error:
            self._error = error
        finally:
            self._closing.set()
            self._refuse(self._closed(), until=math.inf)
            self.driver.close()
            self._call_in_trio(self._opened.set)
            self._call_in_trio(self._ended.set)

    def _serve(self) -> None:
        failures = 0
        while True:
            try:
                self._resolve_doubt()
                if not (batch := self._next_batch()):
                    return
                self._commit(batch)
            except Unavailable as cause:
                failures += 1
                self.away_at = time.monotonic()
                if isinstance(cause, InDoubt) and failures == 1 and not self._closing.is_set():
                    continue  # often only the connection is gone, and nobody need notice
                message = f"{self.driver.name} is unavailable: {cause}"
                self._log(f"{message}; work waits, and resumes by itself")
                self._refuse(AmbientError("store.unavailable", message), until=time.monotonic())
                if self._closing.wait(min(0.05 * failures, 1.0)):
                    return
            else:
                failures = 0
                # After a batch of several, give their tasks time to send their next requests.
                if len(batch) > 1:
                    self._gathered.clear()
                    self._call_in_trio(self._wait_scheduler_turns, _GATHER_TURNS)
                    self._gathered.wait(_GATHER_SECONDS)

    def _next_batch(self) -> list[DatabaseRequest]:
        """Empty once the store is closing and its line is done."""
        while True:
            next_look = self.driver.look_for_changes()
            with self._changed:
                for poll in self._polls:
                    if (request := poll()) is not None:
                        self._line[request] = None
                if (batch := self._front_of_line()) or self._closing.is_set():
                    return batch
                retry = _NO_ROOM_RETRY_SECONDS if self._line else None
                waits = filter(None, (next_look, retry, *self._polls.values()))
                self._changed.wait(min(waits, default=None))

    def _front_of_line(self) -> list[DatabaseRequest]:
        batch: list[DatabaseRequest] = []
        size = 0
        for request in self._line:
            if request.set_aside_until:
                if request.set_aside_until > time.monotonic():
                    continue
                return batch or [request]  # alone, since it will probably fail again
            batch.append(request)
            size += request.bytes
            if len(batch) == _MAX_BATCH or size > _MAX_BATCH_BYTES:
                break
        return batch

    def _commit(self, batch: list[DatabaseRequest]) -> None:
        try:
            commit(self.driver, batch, outcome := Outcome())
        except InDoubt as doubt:
            self._in_doubt = (doubt, outcome)
            raise
        except Exception as error:
            if isinstance(error, Unavailable) and not isinstance(error, NoRoom):
                raise
            if len(batch) > 1:
                for request in batch:  # so that the one at fault fails alone
                    self._commit([request])
            elif isinstance(error, NoRoom):
                self._set_aside(batch[0], error)
            else:
                self._finish(Outcome({batch[0]: error}))
        else:
            self._finish(outcome)

    def _set_aside(self, request: DatabaseRequest, cause: NoRoom) -> None:
        if request.bytes < _LARGE_BYTES:
            raise cause  # nothing else will fit either
        message = f"{self.driver.name} has no room for {request.bytes:,} bytes: {cause}"
        self._log(f"{message}; smaller writes go on, and this one waits")
        if request.give_up_at <= (now := time.monotonic()):
            self._finish(Outcome({request: AmbientError("store.unavailable", message)}))
            return
        request.set_aside_until = now + _NO_ROOM_RETRY_SECONDS
        with self._changed:
            if (
                request in self._line
            ):  # to the back, so that many large ones take turns with the rest
                self._line[request] = self._line.pop(request)

    def _resolve_doubt(self) -> None:
        """If the transaction did not commit, its requests are still in line."""
        if self._in_doubt is None:
            return
        doubt, outcome = self._in_doubt
        if doubt.was_committed():
            with self._changed:  # the others were cancelled or refused meanwhile
                outcome.results = {
                    r: outcome.results[r] for r in outcome.results if r in self._line
                }
            self._finish(outcome)
            self._call_in_trio(self.notices.hear, None)  # those notices may be old by now
        self._in_doubt = None

    def _refuse(self, error: AmbientError, until: float) -> None:
        with self._changed:
            overdue = [request for request in self._line if request.give_up_at <= until]
        self._finish(Outcome({each: AmbientError(error.code, error.message) for each in overdue}))

    def _finish(self, outcome: Outcome) -> None:
        with self._changed:
            for request, result in outcome.results.items():
                request.result = result
                self._line.pop(request, None)
        self._call_in_trio(self._announce, list(outcome.results), outcome.notices)

    def _log(self, message: str) -> None:
        if time.monotonic() > self._logged_at + _LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            logger.error("%s", message)

    def _call_in_trio(self, fn: Callable[..., object], *args: object) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(fn, *args)
