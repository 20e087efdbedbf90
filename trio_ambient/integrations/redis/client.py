"""The connection to Redis, and the commands of one member of a consumer group."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, cast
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

_BATCH = 32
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


@attrs.frozen
class Consumer:
    """Each method is one or two commands. A cancelled one may still have reached the server."""

    _client: "coredis.Redis[bytes]"
    _stream: str
    _group: str
    _name: str

    async def join(self) -> None:
        with suppress(exceptions.StreamDuplicateConsumerGroupError):
            await self._client.xgroup_create(self._stream, self._group, "0", mkstream=True)

    async def read_new(self, wait: float) -> Sequence[StreamEntry]:
        block = _millis(min(wait, _LONGEST_BLOCK))
        found = await self._client.xreadgroup(
            self._group, self._name, {self._stream: ">"}, count=_BATCH, block=block
        )
        return found[self._stream.encode()] if found else ()

    async def read_own_pending(self) -> Sequence[StreamEntry]:
        """What this consumer was sent earlier and has not acknowledged."""
        # XREADGROUP could list these too, but coredis fails on one that has since been deleted.
        while ids := await self._own_pending_ids():
            if entries := await self._client.xclaim(self._stream, self._group, self._name, 0, ids):
                return cast(Sequence[StreamEntry], entries)
        return ()

    async def claim_idle(self, idle: float, start: bytes) -> tuple[Sequence[StreamEntry], bytes]:
        """Take entries that nobody has touched for ``idle`` seconds. Also gives the next start."""
        found = await self._client.xautoclaim(
            self._stream, self._group, self._name, _millis(idle), start, count=_BATCH
        )
        return cast(Sequence[StreamEntry], found[1]), found[0]

    async def renew_claims(self) -> None:
        """Reset the idle time of this consumer's pending entries, so that no other takes them."""
        if ids := await self._own_pending_ids():
            await self._client.xclaim(self._stream, self._group, self._name, 0, ids, justid=True)

    async def acknowledge(self, entry: StreamEntry) -> None:
        await self._client.xack(self._stream, self._group, [entry.identifier])

    async def delete_idle_consumers(self, idle: float) -> None:
        # Only tidying, so an account or a server that allows no scripts can do without it.
        with suppress(exceptions.ResponseError):
            await self._client.eval(
                _DELETE_IDLE_CONSUMERS, [self._stream], [self._group, self._name, _millis(idle)]
            )

    async def _own_pending_ids(self) -> list[str | bytes]:
        pending = await self._client.xpending(
            self._stream, self._group, start="-", end="+", count=_BATCH, consumer=self._name
        )
        return [entry.identifier for entry in cast(Sequence[StreamPendingExt], pending)]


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


def _millis(seconds: float) -> int:
    return max(1, round(seconds * 1000))  # to a blocking read, 0 would mean for ever
