"""``GET <path>/runs/<id>/events``: a run's answer, as server-sent events."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import trio

from ..._nursery import open_plain_nursery
from ...errors import AmbientError
from ...events import Event
from ...run.events import EventReader
from ...run.handle import RunHandle
from .http import Exchange, Refusal
from .receipts import Receipts, Waits
from .request import Reply

HEARTBEAT_SECONDS = 15.0  # proxies close a connection that is silent for long
_LAST_CHUNK_SECONDS = 0.1

_END = "end"


async def stream_run(
    receipts: Receipts, waits: Waits, run_id: str, exchange: Exchange
) -> Reply | None:
    """Gives the reply, if there is to be no stream. Cancelling leaves the run alone."""
    handle = await receipts.own_handle(run_id)
    after = (exchange.headers or {}).get("last-event-id") or None
    if after == _END:
        return Reply(204)  # the only reply after which a browser does not connect again
    if exchange.method == "HEAD":
        return Reply(200)
    if not waits.has_room:
        raise Refusal("queue_full", detail="too many replies are being held")
    stream = _Stream(exchange, receipts, handle)
    with waits.holding() as scope:
        async with _events_of(handle, after) as events, open_plain_nursery() as nursery:
            nursery.start_soon(_cancel_when_client_leaves, exchange, scope)
            with suppress(AmbientError, Refusal):  # the client connects again, and is told then
                await stream.send_all(events)
            nursery.cancel_scope.cancel()
    if not stream.has_begun:
        raise Refusal("not_running")
    if not stream.is_sending:  # what follows half a chunk would be read as its rest
        with trio.move_on_after(_LAST_CHUNK_SECONDS):
            await exchange.send_chunk(b"")
    return None


@asynccontextmanager
async def _events_of(handle: RunHandle, after: str | None) -> AsyncIterator[EventReader]:
    async with AsyncExitStack() as stack:
        try:
            events = await stack.enter_async_context(handle._open_events(after))
        except ValueError:
            raise Refusal("bad_content", "Last-Event-ID is not an event of this run") from None
        yield events


async def _cancel_when_client_leaves(exchange: Exchange, scope: trio.CancelScope) -> None:
    await exchange.wait_for_disconnect()
    scope.cancel("the client has left")


class _Stream:
    def __init__(self, exchange: Exchange, receipts: Receipts, handle: RunHandle) -> None:
        self.has_begun = self.is_sending = False
        self._exchange = exchange
        self._receipts = receipts
        self._handle = handle
        self._heartbeat_at = 0.0

    async def send_all(self, events: EventReader) -> None:
        self.has_begun = self.is_sending = True
        await self._exchange.start_stream()
        await self._send(": open\n\n")  # some servers and proxies hold a head back until its body
        is_shared: bool | None = None
        with suppress(trio.EndOfChannel):
            while True:
                event = await self._next(events)
                if is_shared is None:  # the run has begun, so its batch is closed
                    is_shared = "shared" in await self._receipts.outcome(self._handle)
                if not is_shared and (text := _as_sent(event, events.last_stored_id)):
                    await self._send(text)
        await self._send(_message(_END, await self._receipts.outcome(self._handle), _END))

    async def _next(self, events: EventReader) -> Event:
        while True:
            with trio.move_on_at(self._heartbeat_at):
                return await events.receive()
            await self._send(":\n\n")

    async def _send(self, text: str) -> None:
        self.is_sending = True
        await self._exchange.send_chunk(text.encode())
        self.is_sending = False
        self._heartbeat_at = trio.current_time() + HEARTBEAT_SECONDS


def _as_sent(event: Event, last_stored_id: str | None) -> str | None:
    """Only what the agent says. Its tools, thoughts, state and errors may hold secrets."""
    if event.partial and event.interrupted:
        return _message("restart", {})
    is_said = event.author != "user" and event.content is not None and event.content.role != "user"
    if not is_said or event.error_code or not (text := event.content_text()):
        return None
    if event.partial:
        return _message("partial", {"text": text})
    # An id is sent as it is, and comes back as a header.
    can_resume = event.id == last_stored_id and event.id.isascii() and event.id.isprintable()
    return _message("message", {"text": text}, event.id if can_resume else None)


def _message(kind: str, data: object, id: str | None = None) -> str:
    return f"event: {kind}\ndata: {json.dumps(data)}\n" + ("\n" if id is None else f"id: {id}\n\n")
