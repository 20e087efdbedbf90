"""A loopback HTTP server that plays scripted replies to a model's SDK."""

import json
from contextlib import asynccontextmanager, suppress

import attrs
import h11
import trio


@attrs.frozen
class Stream:
    """Server-sent `events`, and then the body's "end", a "reset" in mid-body, or a "stall"."""

    events: list
    then: str = "end"


@attrs.frozen
class Refusal:
    status: int
    message: str = "refused"
    headers: str = "Retry-After-Ms: 1"
    fields: dict = attrs.field(factory=dict)


class Server:
    def __init__(self, url):
        self.url = url
        self.replies, self.bodies, self.headers, self.paths = [], [], [], []
        self.respond = None  # a function of the request's body, for when `replies` has run out
        self.stalled, self.client_left = trio.Event(), trio.Event()

    async def serve(self, stream):
        with suppress(trio.BrokenResourceError):
            if not await self._read_request(stream):
                return
            reply = self.replies.pop(0) if self.replies else self.respond(self.bodies.pop())
            if isinstance(reply, Refusal):
                error = {"code": reply.status, "type": "error", "message": reply.message}
                error |= reply.fields
                head = f"Content-Type: application/json\r\n{reply.headers}".strip()
                await _start(stream, reply.status, head)
                await _send(stream, json.dumps({"error": error}).encode())
            else:
                await _start(stream, 200, "Content-Type: text/event-stream")
                for event in reply.events:
                    await _send(stream, _encode(event))
                if reply.then == "reset":
                    return
                if reply.then == "stall":
                    self.stalled.set()
            if not self.stalled.is_set():
                await stream.send_all(b"0\r\n\r\n")
            await stream.receive_some()
        self.client_left.set()

    async def _read_request(self, stream):
        parser, body = h11.Connection(h11.SERVER), b""
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                if not (data := await stream.receive_some()):
                    return False
                parser.receive_data(data)
            elif isinstance(event, h11.Request):
                self.paths.append(event.target.decode())
                self.headers.append({k.decode(): v.decode() for k, v in event.headers})
            else:
                body += event.data
        self.bodies.append(json.loads(body))
        return True


async def _start(stream, status, head):
    await stream.send_all(
        f"HTTP/1.1 {status} -\r\n{head}\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    )


async def _send(stream, data):
    for piece in (data[: len(data) // 2], data[len(data) // 2 :]):  # lines do not arrive whole
        await stream.send_all(b"%x\r\n%s\r\n" % (len(piece), piece))


def _encode(event):
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


@asynccontextmanager
async def open_server(*replies):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    server = Server(f"http://127.0.0.1:{listener.socket.getsockname()[1]}")
    server.replies += replies
    async with listener, trio.open_nursery() as nursery:
        await nursery.start(trio.serve_listeners, server.serve, [listener])
        yield server
        nursery.cancel_scope.cancel()
