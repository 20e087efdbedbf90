"""Triggers from a Redis stream, read as a member of a consumer group."""

import itertools
import logging
import math
import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial

import trio

from ..._nursery import open_plain_nursery
from ...errors import AmbientError, IntakeClosed, missing_extra
from ...events import TriggerEvent
from ...run.handle import RunHandle
from ...sources.backoff import Backoff
from ...sources.cursor import no_commit
from ...sources.delivery import Deliver, deliver_or_dead_letter
from ...sources.source import EventSource
from ...sources.storage import SourceStorage
from ...values import seconds

try:
    from coredis.response.types import StreamEntry

    from .client import BATCH, FIRST_ID, Claimed, Consumer, RedisServer, in_batches, open_consumer
except ModuleNotFoundError as error:
    raise missing_extra("redis", "RedisStreamSource") from error

__all__ = ["RedisStreamSource"]

logger = logging.getLogger("trio_ambient.triggers")

# An id that Redis makes begins with the time in milliseconds, so it never recurs.
_SMALLEST_TIME = 10**12


class RedisStreamSource(EventSource):
    """A trigger for each entry of a stream. Its payload is the entry's fields, as strings.

    An entry is acknowledged once a store has its trigger or, without a store, once its run has
    ended. Entries are never deleted or trimmed. For a value that was not UTF-8,
    ``value.encode(errors="surrogateescape")`` gives the bytes.

    The trigger's id is the entry's. If a producer numbers its own entries, and starts again in a
    new stream, an id that is still known gets ``#2`` after it.

    The account needs XREADGROUP, XACK, XPENDING, XCLAIM and XAUTOCLAIM. With XGROUP a missing
    group is created, with XINFO entries that were trimmed unread are logged, and with EVAL members
    that have been idle for ten times ``reclaim_after`` are deleted. After the start, a failure is
    retried with pauses that double from 0.25 s to 30 s. A server that is silent for 30 s is gone.

    Args:
        url: ``redis://[user:password@]host[:port][/db]``, ``rediss://`` for TLS, or ``unix://``.
        stream: The stream's key. It is created if it does not exist.
        group: The consumer group, whose members share the entries. A new group starts at the
            stream's first entry.
        name: The ``source`` of its triggers. The default is ``redis:<stream>``.
        consumer: This member's name, by default a random one. A process that restarts under the
            same name takes up its unacknowledged entries at once, and in order.
        reclaim_after: How long another member may be silent before its entries are taken over.
    """

    # An entry comes twice only because its acknowledgement was lost, never to ask for a new run.
    rerun_failed = False

    def __init__(
        self,
        url: str,
        stream: str,
        *,
        group: str,
        name: str | None = None,
        consumer: str | None = None,
        reclaim_after: float | timedelta = 10.0,
    ) -> None:
        for argument, value in (("stream", stream), ("group", group)):
            if not isinstance(value, str) or not value:
                raise ValueError(f"{argument} must be a non-empty string, not {value!r}")
        if not 0 < (reclaim_after := seconds(reclaim_after, "reclaim_after")) < math.inf:
            raise ValueError(f"reclaim_after must be positive, not {reclaim_after!r}")
        self.name = name or f"redis:{stream}"
        self._server = RedisServer(url)
        self._stream = stream
        self._group = group
        self._consumer = consumer or f"ambient-{secrets.token_hex(6)}"
        self._reclaim_after = reclaim_after
        self._has_store = False
        self._reader: _Reader | None = None

    def __repr__(self) -> str:
        return f"<RedisStreamSource {self._stream!r} at {self._server}, group {self._group!r}>"

    def use_store(self, storage: SourceStorage) -> None:
        """A store keeps a trigger through a crash, so its entry need not wait for the run."""
        self._has_store = True

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Join the group and read. Only a failure to start is raised; later ones reconnect.

        Cancelling closes the connections. Entries that were read but not acknowledged stay
        pending in Redis, and are read again.
        """
        connect = partial(open_consumer, self._server, self._stream, self._group, self._consumer)
        has_store, self._has_store = self._has_store, False
        async with connect() as consumer:
            await consumer.check_permissions()
        async with open_plain_nursery() as nursery:
            runs = None if has_store else nursery
            self._reader = reader = _Reader(self.name, deliver, self._reclaim_after, runs)

            async def connect_and_read() -> None:
                async with connect() as consumer:
                    await reader.read(consumer)

            task_status.started()
            try:
                await reader.backoff.keep_trying(connect_and_read)
            finally:
                self._reader = None

    async def flush(self) -> None:
        """Wait for the delivered entries to be acknowledged. Cancelling ends the wait."""
        if self._reader is not None:
            await self._reader.flush()


class _Reader:
    """One ``run`` of the source. It outlasts a connection, since the entries' runs do."""

    def __init__(
        self, name: str, deliver: Deliver, reclaim_after: float, runs: trio.Nursery | None
    ) -> None:
        self.backoff = Backoff(name)
        self._name = name
        self._deliver = deliver
        self._reclaim_after = reclaim_after
        self._runs = runs  # for the tasks that wait for runs to end; `None` with a store
        self._unacknowledged: set[bytes] = set()  # delivered entries, bounded by the queue
        self._done: list[bytes] = []  # those of them that may be acknowledged
        self._changed = trio.lowlevel.ParkingLot()
        self._delivering = trio.Lock()
        self._trimmed_unread = 0

    async def read(self, consumer: Consumer) -> None:
        async with open_plain_nursery() as nursery:
            pending = await consumer.own_pending_ids()
            nursery.start_soon(self._keep_claims, consumer)
            nursery.start_soon(self._acknowledge, consumer)
            with suppress(IntakeClosed):  # a drain has begun, and its runs are still acknowledged
                for ids in in_batches(_without(pending, self._unacknowledged), BATCH):
                    await self._deliver_claimed(await consumer.read_again(ids))
                while True:
                    await self._reclaim(consumer)
                    await self._read_new(consumer, trio.current_time() + self._reclaim_after / 2)

    async def flush(self) -> None:
        async with self._delivering:
            while self._unacknowledged:
                await self._changed.park()

    async def _read_new(self, consumer: Consumer, until: float) -> None:
        while (wait := until - trio.current_time()) > 0:
            count, after = await consumer.trimmed_unread()
            if (lost := count - self._trimmed_unread) > 0:
                message = "%r: %d entries after %s were trimmed before they were read"
                logger.warning(message, self._name, lost, after)
            self._trimmed_unread = count
            for entry in await consumer.read_new(wait):
                await self._deliver_entry(entry, is_new=True)
            self.backoff.reset()

    async def _reclaim(self, consumer: Consumer) -> None:
        start = FIRST_ID
        while True:
            claimed, start = await consumer.claim_idle(self._reclaim_after, start)
            await self._deliver_claimed(claimed)
            if start == FIRST_ID:  # the scan has wrapped around
                break
        # Each restart has a new random name, and Redis never forgets one by itself.
        await consumer.delete_idle_consumers(10 * self._reclaim_after)

    async def _keep_claims(self, consumer: Consumer) -> None:
        """Entries wait here for room or for their runs. That must not look like a dead consumer."""
        while True:
            await trio.sleep(self._reclaim_after / 3)
            await consumer.renew_claims(await consumer.own_pending_ids())

    async def _acknowledge(self, consumer: Consumer) -> None:
        while True:
            while not self._done:
                await self._changed.park()
            await consumer.acknowledge(ids := list(self._done))
            del self._done[: len(ids)]
            self._unacknowledged.difference_update(ids)
            self._changed.unpark_all()

    async def _deliver_claimed(self, claimed: Claimed) -> None:
        if lost := _without(claimed.gone, self._unacknowledged):
            message = "%r: these entries were trimmed or deleted before they were handled: %s"
            logger.warning(message, self._name, ", ".join(map(_text, lost)))
        for entry in claimed.entries:
            if entry.identifier not in self._unacknowledged:
                await self._deliver_entry(entry, is_new=False)

    async def _deliver_entry(self, entry: StreamEntry, *, is_new: bool) -> None:
        fields = {_text(key): _text(value) for key, value in entry.field_values.items()}
        entry_id = _text(entry.identifier)
        can_recur = int(entry_id.partition("-")[0]) < _SMALLEST_TIME
        async with self._delivering:
            for use in itertools.count(1):
                id = entry_id if use == 1 else f"{entry_id}#{use}"
                trigger = TriggerEvent(self._name, fields, id=id)
                handle = await deliver_or_dead_letter(self._deliver, trigger, no_commit)
                if not (handle and can_recur and await _is_anothers(handle, trigger, is_new)):
                    break
            self._unacknowledged.add(key := entry_id.encode())
            if self._runs is None or handle is None:
                self._mark_done(key)
            else:
                self._runs.start_soon(self._mark_done_after, handle, key, name=f"entry {entry_id}")

    async def _mark_done_after(self, handle: RunHandle, entry_id: bytes) -> None:
        with suppress(AmbientError):  # a dead letter, a cancel or a filter also deals with it
            await handle.result()
        self._mark_done(entry_id)

    def _mark_done(self, entry_id: bytes) -> None:
        self._done.append(entry_id)
        self._changed.unpark_all()


async def _is_anothers(handle: RunHandle, trigger: TriggerEvent, is_new: bool) -> bool:
    """Whether the queue took ``trigger`` for a repeat of what was in fact another entry."""
    with suppress(AmbientError):
        before = trigger.received_at - timedelta(microseconds=1)  # a store may round the time
        for known in (await handle.record()).triggers:
            if known.id == trigger.id and known.received_at < before:
                return is_new or known.payload != trigger.payload
    return False


def _without(ids: Sequence[bytes], unwanted: set[bytes]) -> list[bytes]:
    return [each for each in ids if each not in unwanted]


def _text(value: str | bytes) -> str:
    """Lossless: ``encode(errors="surrogateescape")`` gives back a value that was not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")
