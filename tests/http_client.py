"""A small HTTP client that shows exactly what went over the socket."""

from contextlib import asynccontextmanager

import attrs
import h11
import trio


@attrs.frozen
class Response:
    status: int
    headers: dict
    body: bytes


def request_bytes(body=b"{}", *, path="/hook", method="POST", headers=()):
    lines = [f"{method} {path} HTTP/1.1", "Host: test"]
    headers = dict(headers)
    if "Transfer-Encoding" not in headers:
        headers.setdefault("Content-Length", len(body))
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode("latin-1") + body


class Client:
    def __init__(self, stream):
        self.stream = stream
        self._unread = b""

    async def send(self, data):
        await self.stream.send_all(data)

    async def response(self, method="POST"):
        """The next final response, or None if the server closed the connection."""
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method=method, target="/", headers=[("Host", "test")]))
        if self._unread:
            parser.receive_data(self._unread)
        head, body = None, b""
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                try:
                    data = await self.stream.receive_some()
                except trio.BrokenResourceError:
                    data = b""
                if not data:
                    return None
                parser.receive_data(data)
            elif isinstance(event, h11.Response):
                head = event
            elif isinstance(event, h11.Data):
                body += event.data
        self._unread = parser.trailing_data[0]
        headers = {name.decode(): value.decode() for name, value in head.headers}
        return Response(head.status_code, headers, body)

    async def post(self, body=b"{}", **request):
        await self.send(request_bytes(body, **request))
        return await self.response(request.get("method", "POST"))


@asynccontextmanager
async def connect(port):
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        yield Client(stream)


async def post(port, body=b"{}", **request):
    """One request on a connection of its own."""
    async with connect(port) as client:
        return await client.post(body, **request)
