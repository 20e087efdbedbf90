import socket

import trio

from trio_ambient import EventSource

from ..http_client import Client, request_bytes

ENGINES = ["hypercorn", "httptools"]


def send_request(webhook, body, *, hold_back=0):
    """Connect and send with no checkpoint, so that the port cannot close in between."""
    if webhook.port is None:
        return None
    sock = socket.create_connection(("127.0.0.1", webhook.port))
    data = request_bytes(body)
    sock.sendall(data[: len(data) - hold_back])
    return Client(trio.SocketStream(trio.socket.from_stdlib_socket(sock)))


async def status_of(client):
    """The reply's status, or None if the connection was closed without one."""
    if client is None:
        return None
    async with client.stream:
        response = await client.response()
    return response and response.status


def assert_port_is_free(port):
    socket.create_server(("127.0.0.1", port)).close()


def assert_all_accounted_for(stats):
    assert (stats.pending, stats.running) == (0, 0)
    assert stats.accepted == stats.completed + stats.failed + stats.cancelled + stats.skipped


def replay(session):
    state = {}
    for event in session.events:
        event.actions.apply_to(state)
    return state


async def ignore(event):
    await trio.lowlevel.checkpoint()


class Fuse(EventSource):
    """A source that fails when it is told to, or as it is stopped."""

    def __init__(self, name="fuse", *, on_exit=None):
        self.name = name
        self.blow = trio.Event()
        self.error = RuntimeError(f"{name} blew")
        self._on_exit = on_exit

    async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
        task_status.started()
        try:
            await self.blow.wait()
            raise self.error
        finally:
            if self._on_exit:
                raise self._on_exit
