"""HTTP/1.1 parsed by llhttp: one task for each connection, and none for each request."""

from collections import deque
from collections.abc import Callable
from functools import lru_cache
from urllib.parse import unquote

import httptools
import trio

from .endpoint import OK, Routes, answer, refuse_without_path
from .http import (
    CONTINUE,
    MAX_UNFINISHED_HEAD,
    STREAM_HEADERS,
    Refusal,
    check_head,
    declares_body,
    decode_headers,
    encode,
    expects_continue,
    keeps_alive,
)
from .listener import Connection
from .request import Reply

_ENCODED_OK = encode(OK, "POST", close=False)
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\n%bconnection: close\r\n\r\n" % b"".join(
    b"%s: %s\r\n" % header for header in STREAM_HEADERS
)


async def serve(connection: Connection, routes: Routes) -> None:
    reader = _Reader(connection)
    try:
        while True:
            while not reader.requests:
                await reader.read()
            request = reader.requests.popleft()
            connection.busy()
            await answer(routes, request)
            if not request.keep_alive:
                return
            connection.idle()
    except Refusal as refusal:
        reply = refuse_without_path(routes, refusal)
        await reader.stream.send_all(encode(reply, "GET", close=True))
    except EOFError:
        pass
    finally:
        vars(reader).clear()  # breaks its reference cycles, so that it is freed at once


class _Request:
    """An ``Exchange``. Its head is whole; its body may still be arriving."""

    is_streaming = False

    def __init__(self, reader: "_Reader", target: bytes, fields: list[tuple[bytes, bytes]]) -> None:
        parser = reader.parser
        self.method = parser.get_method().decode()
        self.version = parser.get_http_version()
        self.headers = decode_headers(fields)
        check_head(self.method, target, self.version, self.headers)
        self.path, self.query = _split(target)
        self.keep_alive = keeps_alive(self.version, self.headers)
        self.body = bytearray()
        self.complete = False
        self._body_was_read = False
        self._reader = reader

    def take_body(self, max_bytes: int) -> bytes | None:
        if not self.complete or len(self.body) > max_bytes:
            return None
        self._body_was_read, body = True, bytes(self.body)
        self.body.clear()  # an idle connection keeps its last request
        return body

    async def read_body(self, check_size: Callable[[int], None]) -> bytes:
        if not self.complete:
            with trio.fail_after(self._reader.connection.limits.body_timeout):
                if expects_continue(self.version, self.headers):
                    await self._reader.stream.send_all(CONTINUE)
                while not self.complete:
                    check_size(len(self.body))
                    await self._reader.read()
        check_size(size := len(self.body))
        return self.take_body(size) or b""

    async def send(self, reply: Reply) -> None:
        body_is_unread = not self._body_was_read and declares_body(self.headers)
        if body_is_unread or self._reader.connection.others_are_waiting():
            self.keep_alive = False
        if reply is OK and self.keep_alive:
            await self._reader.stream.send_all(_ENCODED_OK)
        else:
            close = not self.keep_alive
            await self._reader.stream.send_all(encode(reply, self.method, close=close))

    async def start_stream(self) -> None:
        self.is_streaming, self.keep_alive = True, False  # closing the connection ends the body
        await self._reader.stream.send_all(_STREAM_HEAD)

    async def send_chunk(self, data: bytes) -> None:
        if data:
            await self._reader.stream.send_all(data)

    async def wait_for_disconnect(self) -> None:
        while await self._reader.stream.receive_some():
            pass


class _Reader:
    """Turns a connection's bytes into requests. llhttp calls the ``on_`` methods."""

    def __init__(self, connection: Connection) -> None:
        self.stream = connection.open_stream()
        self.connection = connection
        self.parser = self._new_parser()
        self.requests: deque[_Request] = deque()  # bounded by what one read can hold
        self._target = b""
        self._fields: list[tuple[bytes, bytes]] = []
        self._bytes_without_progress = 0
        self._declining_upgrade = False
        self._refusal: Refusal | None = None

    async def read(self) -> None:
        # Requests that came before a malformed one are answered first.
        if self._refusal is not None:
            raise self._refusal
        if not (data := await self.stream.receive_some()):
            raise EOFError
        self._bytes_without_progress += len(data)
        while data:
            data = self._feed(data)
        if self._bytes_without_progress > MAX_UNFINISHED_HEAD:
            self._refusal = Refusal("headers_too_large")

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # The other engine allows those spaces, and `keeps_alive` decides when to close.
        parser.set_dangerous_leniencies(
            lenient_spaces_after_chunk_size=True, lenient_keep_alive=True
        )
        return parser

    def _feed(self, data: bytes | bytearray) -> bytes:
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            cause = error.__context__  # what one of our `on_` methods raised, if anything
            self._refusal = cause if isinstance(cause, Refusal) else Refusal("malformed_request")
        except httptools.HttpParserUpgrade as upgrade:
            # llhttp skips the body of a request that offers an upgrade, as Java's client does on
            # every POST. A new parser reads it, told only how the body is framed.
            self.parser = self._new_parser()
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
        self._target, self._fields = b"", []  # this also discards any trailers


@lru_cache(maxsize=16)
def _split(target: bytes) -> tuple[str, str]:
    path, _, query = target.decode("ascii").partition("?")
    return unquote(path), query
