"""The connection to Redis, and the commands of one member of a consumer group."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qs, unquote, urlsplit

import attrs
import coredis
import trio
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from coredis import exceptions
from coredis.connection import BaseConnection, TCPConnection, UnixDomainSocketConnection
from coredis.exceptions import RedisError
from coredis.response.types import StreamEntry, StreamPendingExt
from coredis.retry import NoRetryPolicy

from ..._nursery import leaves, unwrap
from .._secrets import error_without

_REPLY_SECONDS = 30.0

BATCH = 32
_IDS_PER_COMMAND = 1000
FIRST_ID = b"0-0"
_LAST_ID = b"18446744073709551615-18446744073709551614"
_LONGEST_BLOCK = 5.0  # well within the time after which a silent server counts as gone

# Deleting a consumer discards its pending entries, so the test and the deletion must be atomic.
_DELETE_IDLE_CONSUMERS = """
for _, fields in ipairs(redis.call('XINFO', 'CONSUMERS', KEYS[1], ARGV[1])) do
    local name, pending, idle = fields[2], fields[4], fields[6]
    if pending == 0 and idle > tonumber(ARGV[3]) and name ~= ARGV[2] then
        redis.call('XGROUP', 'DELCONSUMER', KEYS[1], ARGV[1], name)
    end
end
"""


class _CancellableConnection(BaseConnection):
    """Corrects two things that coredis does when connecting is cut short."""

    async def run(self, **options: Any) -> None:
        try:
            await super().run(**options)
        except RedisError:
            # coredis turns a cancelled handshake into a connection error.
            await trio.lowlevel.checkpoint_if_cancelled()
            raise
        finally:
            # coredis leaves its buffers open if it never connected, and each one then warns.
            for value in vars(self).values():
                if isinstance(value, MemoryObjectSendStream | MemoryObjectReceiveStream):
                    value.close()


class _TcpConnection(_CancellableConnection, TCPConnection):
    pass


class _UnixConnection(_CancellableConnection, UnixDomainSocketConnection):
    pass


class RedisServer:
    """A checked Redis URL. ``str`` gives its address, without the password."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if parts.scheme == "unix" and parts.path:
                self._address = parts.path
            elif parts.scheme in ("redis", "rediss") and parts.hostname and "@" not in parts.path:
                self._address = f"{parts.hostname}:{parts.port or 6379}"
            else:
                raise ValueError
        except ValueError:
            # Neither the URL nor the parser's complaint is quoted: both may hold the password.
            raise ValueError(
                "url must look like redis://[user:password@]host[:port][/db], rediss://... or "
                "unix:///path, with any special characters of the password percent-encoded"
            ) from None
        query = parse_qs(parts.query)
        self.password = unquote(parts.password or "") or query.get("password", [""])[0]
        if parts.scheme == "rediss" and "ssl_check_hostname" not in query:
            # coredis would otherwise accept a certificate that was issued to any host.
            url += f"{'&' if parts.query else '?'}ssl_check_hostname=true"
        self._url = url
        self._connection_class = _UnixConnection if parts.scheme == "unix" else _TcpConnection

    def __str__(self) -> str:
        return self._address

    async def new_client(self) -> "coredis.Redis[bytes]":
        """A client that has not connected yet. A cancel waits for it to be made."""
        # In a thread, because a TLS client loads the system's certificates from disk.
        return await trio.to_thread.run_sync(self._new_client)

    def _new_client(self) -> "coredis.Redis[bytes]":
        client = coredis.Redis.from_url(
            self._url,
            decode_components=True,
            connect_timeout=_REPLY_SECONDS,
            stream_timeout=_REPLY_SECONDS,
            # A silent retry of a read would strand the entries that the lost reply held.
            retry_policy=NoRetryPolicy(),
        )
        client.connection_pool.connection_class = self._connection_class
        return client


class Claimed(NamedTuple):
    entries: Sequence[StreamEntry]
    gone: Sequence[bytes]  # the ids of pending entries that were trimmed or deleted


@attrs.frozen
class Consumer:
    """Each method is one or two commands. A cancelled one may still have reached the server."""

    _client: "coredis.Redis[bytes]"
    _stream: str
    _group: str
    _name: str

    async def join(self) -> None:
        """Create the group only if it is missing: a full server or a reader's account cannot."""
        try:
            await self._client.xpending(self._stream, self._group)
        except exceptions.StreamConsumerGroupError:
            with suppress(exceptions.StreamDuplicateConsumerGroupError):
                await self._client.xgroup_create(self._stream, self._group, "0", mkstream=True)

    async def check_permissions(self) -> None:
        """Run each command that reading needs, on an id that no entry has."""
        await self._client.xreadgroup(self._group, self._name, {self._stream: _LAST_ID})
        await self.claim_idle(1, _LAST_ID)
        await self.renew_claims([_LAST_ID])
        await self.acknowledge([_LAST_ID])

    async def read_new(self, wait: float) -> Sequence[StreamEntry]:
        block = _millis(min(wait, _LONGEST_BLOCK))
        found = await self._client.xreadgroup(
            self._group, self._name, {self._stream: ">"}, count=BATCH, block=block
        )
        return found[self._stream.encode()] if found else ()

    async def own_pending_ids(self) -> list[bytes]:
        """Of what this consumer was sent and has not acknowledged, oldest first."""
        ids: list[bytes] = []
        while True:
            start = b"(" + ids[-1] if ids else b"-"
            page = await self._client.xpending(
                self._stream, self._group, start, "+", _IDS_PER_COMMAND, consumer=self._name
            )
            pending = cast(Sequence[StreamPendingExt], page)
            ids += (cast(bytes, entry.identifier) for entry in pending)
            if len(pending) < _IDS_PER_COMMAND:
                return ids

    async def read_again(self, ids: Sequence[bytes]) -> Claimed:
        # XREADGROUP could give these too, but coredis fails on one that has since been deleted.
        found = await self._client.xclaim(self._stream, self._group, self._name, 0, list(ids))
        entries = cast(Sequence[StreamEntry], found)
        kept = {entry.identifier for entry in entries}
        return Claimed(entries, [each for each in ids if each not in kept])

    async def claim_idle(self, idle: float, start: bytes) -> tuple[Claimed, bytes]:
        """Take entries that nobody has touched for ``idle`` seconds. Also gives the next start."""
        found: Any = await self._client.xautoclaim(
            self._stream, self._group, self._name, _millis(idle), start, count=BATCH
        )
        next_start, entries, deleted = found
        return Claimed(entries, deleted), next_start

    async def renew_claims(self, ids: Sequence[bytes]) -> None:
        """Reset these entries' idle time, so that no other consumer takes them."""
        for some in in_batches(ids, _IDS_PER_COMMAND):
            await self._client.xclaim(self._stream, self._group, self._name, 0, some, justid=True)

    async def acknowledge(self, ids: Sequence[bytes]) -> None:
        await self._client.xack(self._stream, self._group, list(ids))

    async def trimmed_unread(self) -> tuple[int, str]:
        """How many entries were trimmed before the group read them, and after which id."""
        with suppress(exceptions.ResponseError):  # an account without XINFO cannot tell
            # In this order, what other members read and trim in between cannot look like a loss.
            stream: Any = await self._client.xinfo_stream(self._stream)
            groups: Any = await self._client.xinfo_groups(self._stream)
            for group in groups:
                last = group[b"last-delivered-id"]
                read = 0 if last == FIRST_ID else group[b"entries-read"]  # not counted until a read
                if group[b"name"] == self._group.encode() and read is not None:
                    return max(0, stream["entries-added"] - stream["length"] - read), last.decode()
        return 0, ""

    async def delete_idle_consumers(self, idle: float) -> None:
        # Only tidying, so an account or a server that allows no scripts can do without it.
        with suppress(exceptions.ResponseError):
            await self._client.eval(
                _DELETE_IDLE_CONSUMERS, [self._stream], [self._group, self._name, _millis(idle)]
            )


@asynccontextmanager
async def open_consumer(
    server: RedisServer, stream: str, group: str, name: str
) -> AsyncIterator[Consumer]:
    """Connect and join the group. Redis's errors, also from the block, become ``AmbientError``."""
    try:
        async with await server.new_client() as client:
            consumer = Consumer(client, stream, group, name)
            await consumer.join()
            yield consumer
    except BaseException as raised:
        error = unwrap(raised)
        cause = next(leaves(error))
        if isinstance(cause, exceptions.ResponseError | exceptions.StreamConsumerError):
            code = "redis.refused"
        elif isinstance(cause, exceptions.RedisError | OSError):
            code = "redis.unavailable"
        else:
            raise error from error.__cause__
        what = f"cannot read the stream {stream!r} at {server}"
        raise error_without(server.password, code, what, cause) from None


def in_batches(ids: Sequence[bytes], size: int) -> Iterator[list[Any]]:
    return (list(ids[start : start + size]) for start in range(0, len(ids), size))


def _millis(seconds: float) -> int:
    return max(1, round(seconds * 1000))  # to a blocking read, 0 would mean for ever
