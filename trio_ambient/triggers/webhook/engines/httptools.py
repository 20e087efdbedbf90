"""HTTP/1.1 parsed by llhttp: one task for each connection, and none for each request."""

from collections import deque
from functools import lru_cache
from http.client import responses
from urllib.parse import unquote

import httptools
import trio

from ..connection import Connection
from ..exchange import MAX_HEADER_BYTES, decode_headers, render
from ..replies import ACCEPTED, HEADERS_TOO_LARGE, answer
from ..request import Reply
from ..routes import Routes

_MALFORMED = Reply(400, "this is not valid HTTP/1.1\n")


async def serve(connection: Connection, routes: Routes) -> None:
    reader = _Reader(connection)
    try:
        while True:
            while not reader.requests:
                await reader.read()
            request = reader.requests.popleft()
            connection.busy()
            await answer(routes, request)
            if not (request.keep_alive and request.complete):
                return
            connection.idle()
    except _Unreadable as error:
        await reader.stream.send_all(_encode(error.reply, "GET", close=True))
    except EOFError:
        pass


class _Unreadable(Exception):
    def __init__(self, reply: Reply) -> None:
        self.reply = reply


class _Request:
    """An ``Exchange``. Its head is whole; its body may still be arriving."""

    def __init__(self, reader: "_Reader", target: bytes, fields: list[tuple[bytes, bytes]]) -> None:
        parser = reader.parser
        self.method = parser.get_method().decode()
        self.path, self.query = _split(target)
        self.headers = decode_headers(fields)
        self.is_modern = parser.get_http_version() == "1.1"
        self.keep_alive = self.is_modern and parser.should_keep_alive()
        self.body = bytearray()
        self.complete = False
        self._reader = reader

    async def read_body(self, limit: int) -> bytes | None:
        if not self.complete:
            with trio.fail_after(self._reader.body_timeout):
                expectation = (self.headers or {}).get("expect", "").lower()
                if self.is_modern and expectation == "100-continue":
                    await self._reader.stream.send_all(b"HTTP/1.1 100 Continue\r\n\r\n")
                while not self.complete and len(self.body) <= limit:
                    await self._reader.read()
        return bytes(self.body) if len(self.body) <= limit else None

    async def send(self, reply: Reply) -> None:
        close = not (self.keep_alive and self.complete)
        usual = reply is ACCEPTED and not close
        await self._reader.stream.send_all(_OK if usual else _encode(reply, self.method, close))


class _Reader:
    """Turns a connection's bytes into requests. llhttp calls the ``on_`` methods."""

    def __init__(self, connection: Connection) -> None:
        self.stream = connection.open_stream()
        self.body_timeout = connection.limits.body_timeout
        self.parser = httptools.HttpRequestParser(self)
        self.requests: deque[_Request] = deque()  # no more than one read can hold
        self._target = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._bytes_without_progress = 0
        self._declining_upgrade = False
        self._refusal: Reply | None = None

    async def read(self) -> None:
        # Requests that came before a malformed one are answered first.
        if self._refusal is not None:
            raise _Unreadable(self._refusal)
        if not (data := await self.stream.receive_some()):
            raise EOFError
        self._bytes_without_progress += len(data)
        while data:
            data = self._feed(data)
        if self._bytes_without_progress > 2 * MAX_HEADER_BYTES:
            self._refusal = HEADERS_TOO_LARGE

    def _feed(self, data: bytes | bytearray) -> bytes:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refusal = _MALFORMED
        except httptools.HttpParserUpgrade as upgrade:
            # llhttp skips the body of a request that offers an upgrade, as Java's client does on
            # every POST. A new parser reads it, told only how the body is framed.
            self.parser = httptools.HttpRequestParser(self)
            self._declining_upgrade, self._newest.complete = True, False
            headers = self._newest.headers or {}
            names = [name for name in ("content-length", "transfer-encoding") if name in headers]
            framing = "".join(f"{name}: {headers[name]}\r\n" for name in names)
            return f"POST / HTTP/1.1\r\n{framing}\r\n".encode("latin-1") + data[upgrade.args[0] :]
        return b""

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields.append((name, value))

    def on_headers_complete(self) -> None:
        if self._declining_upgrade:
            self._declining_upgrade = False
        else:
            self._newest = _Request(self, self._target, self._fields)
            self.requests.append(self._newest)
        self._bytes_without_progress = 0

    def on_body(self, piece: bytes) -> None:
        self._newest.body += piece
        self._bytes_without_progress = 0

    def on_message_complete(self) -> None:
        self._newest.complete = True
        self._target, self._fields = b"", []  # trailers go too


@lru_cache(maxsize=16)
def _split(target: bytes) -> tuple[str, str]:
    path, _, query = target.decode("ascii").partition("?")
    return unquote(path), query


def _encode(reply: Reply, method: str, close: bool) -> bytes:
    headers, body = render(reply, method, close=close)
    status = f"HTTP/1.1 {reply.status} {responses.get(reply.status, '')}".encode()
    return b"\r\n".join([status, *(b"%s: %s" % header for header in headers), b"", body])


_OK = _encode(ACCEPTED, "POST", close=False)
