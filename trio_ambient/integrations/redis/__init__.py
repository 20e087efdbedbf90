"""Triggers from a Redis stream, read as a member of a consumer group."""

import math
import secrets
from collections.abc import Sequence
from functools import partial

import trio

from ..._nursery import open_plain_nursery
from ...errors import missing_extra
from ...events import TriggerEvent
from ...sources.backoff import Backoff
from ...sources.cursor import Handover
from ...sources.delivery import Deliver
from ...sources.source import EventSource

try:
    from coredis.response.types import StreamEntry

    from .client import Consumer, RedisServer, open_consumer
except ModuleNotFoundError as error:
    raise missing_extra("redis", "RedisStreamSource") from error

__all__ = ["RedisStreamSource"]

_FIRST_ENTRY = b"0-0"


class RedisStreamSource(EventSource):
    """A trigger for each entry of a stream. The entry is acknowledged once that is accepted.

    The payload is the entry's fields as a dict of strings, and the id is the entry's id.

    Args:
        url: ``redis://[user:password@]host[:port][/db]``, ``rediss://`` for TLS, or ``unix://``.
        stream: The stream's key. It is created if it does not exist.
        group: The consumer group, whose members share the entries. A new group starts at the
            stream's first entry.
        name: The ``source`` of its triggers. The default is ``redis:<stream>``.
        consumer: This member's name, by default a random one. A process that restarts under the
            same name takes up its unacknowledged entries at once, and in order.
        reclaim_after: Seconds of silence after which another member's entries are taken over.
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
        reclaim_after: float = 10.0,
    ) -> None:
        for argument, value in (("stream", stream), ("group", group)):
            if not isinstance(value, str) or not value:
                raise ValueError(f"{argument} must be a non-empty string, not {value!r}")
        if not 0 < reclaim_after < math.inf:
            raise ValueError(f"reclaim_after must be positive, not {reclaim_after!r}")
        self.name = name or f"redis:{stream}"
        self._server = RedisServer(url)
        self._stream = stream
        self._group = group
        self._consumer = consumer or f"ambient-{secrets.token_hex(6)}"
        self._reclaim_after = reclaim_after
        self._handover = Handover()

    def __repr__(self) -> str:
        return f"<RedisStreamSource {self._stream!r} at {self._server}, group {self._group!r}>"

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Join the group and read. Only a failure to start is raised; later ones reconnect.

        Cancelling closes the connections. Entries that were read but not acknowledged stay
        pending in Redis, and are read again.
        """
        connect = partial(open_consumer, self._server, self._stream, self._group, self._consumer)
        backoff = Backoff(self.name)

        async def connect_and_read() -> None:
            async with connect() as consumer, open_plain_nursery() as nursery:
                nursery.start_soon(self._keep_claims, consumer)
                await self._read(consumer, deliver, backoff)

        async with connect():  # a wrong address or password is a set-up error
            pass
        task_status.started()
        await backoff.keep_trying(connect_and_read)

    async def flush(self) -> None:
        """Wait for an accepted entry to be acknowledged. Cancelling ends the wait."""
        await self._handover.flush()

    async def _read(self, consumer: Consumer, deliver: Deliver, backoff: Backoff) -> None:
        while entries := await consumer.read_own_pending():
            await self._deliver_all(entries, consumer, deliver)
        while True:
            await self._reclaim(consumer, deliver)
            next_reclaim = trio.current_time() + self._reclaim_after / 2
            while (wait := next_reclaim - trio.current_time()) > 0:
                await self._deliver_all(await consumer.read_new(wait), consumer, deliver)
                backoff.reset()

    async def _reclaim(self, consumer: Consumer, deliver: Deliver) -> None:
        start = _FIRST_ENTRY
        while True:
            entries, start = await consumer.claim_idle(self._reclaim_after, start)
            await self._deliver_all(entries, consumer, deliver)
            if start == _FIRST_ENTRY:  # the scan has wrapped around
                break
        # Each restart has a new random name, and Redis never forgets one by itself.
        await consumer.delete_idle_consumers(10 * self._reclaim_after)

    async def _keep_claims(self, consumer: Consumer) -> None:
        """While the queue is full, entries wait here. That must not look like a dead consumer."""
        while True:
            await trio.sleep(self._reclaim_after / 3)
            await consumer.renew_claims()

    async def _deliver_all(
        self, entries: Sequence[StreamEntry], consumer: Consumer, deliver: Deliver
    ) -> None:
        for entry in entries:
            fields = {_text(key): _text(value) for key, value in entry.field_values.items()}
            trigger = TriggerEvent(self.name, fields, id=_text(entry.identifier))
            acknowledge = partial(consumer.acknowledge, entry)
            await self._handover.deliver_then_record(deliver, [trigger], acknowledge)


def _text(value: str | bytes) -> str:
    """Lossless: ``encode(errors="surrogateescape")`` gives back a value that was not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")
