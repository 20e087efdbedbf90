"""What a run's agents are writing now, as server-sent events for its page.

Each message has a ``speaker``. One with ``text`` adds to that speaker's draft. One without ends the
draft, because its event has been stored or it starts again, and with no speaker it ends them all.
"""

import json
from contextlib import suppress

import trio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..._nursery import open_plain_nursery
from ...errors import AmbientError
from ...events import Event
from ...run.handle import RunHandle
from ..formats import visible
from ..page import PageContext

_HEARTBEAT_SECONDS = 15.0  # proxies close a connection that is silent for long
_LONGEST_SECONDS = 900.0  # the page connects again, and its sign-in is checked then


async def follow(ctx: PageContext) -> Response:
    run, location = await ctx.catalog.run(ctx.request.path_params["id"])
    return _Stream(location.owner.handle(run.id), ctx.catalog.streams)


class _Stream(Response):
    """Starlette's own streams from a generator, which must not hold a nursery."""

    def __init__(self, handle: RunHandle, room: trio.CapacityLimiter) -> None:
        super().__init__(media_type="text/event-stream", headers={"x-accel-buffering": "no"})
        del self.headers["content-length"]
        self._handle, self._room = handle, room
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_when_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            nursery.cancel_scope.cancel()

        if self._room.available_tokens:
            self._room.acquire_nowait()
            try:
                async with open_plain_nursery() as nursery:
                    nursery.start_soon(cancel_when_client_leaves)
                    with suppress(AmbientError):  # the page itself says what is wrong
                        await self._send_drafts(send)
                    nursery.cancel_scope.cancel()
            finally:
                self._room.release()
        if not self._has_begun:  # this tells a browser not to ask again
            await send({"type": "http.response.start", "status": 204, "headers": []})
        await send({"type": "http.response.body", "body": b""})

    async def _send_drafts(self, send: Send) -> None:
        async def write(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        end_at, speakers = trio.current_time() + _LONGEST_SECONDS, set[str]()
        async with self._handle.events() as events:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await write(":\n\n")  # some servers and proxies hold a head back until its body
            with suppress(trio.EndOfChannel):
                while trio.current_time() < end_at:
                    event = None
                    with trio.move_on_after(_HEARTBEAT_SECONDS):
                        event = await events.receive()
                    if event is None:
                        await write(":\n\n")
                    elif message := _message_of(event, speakers):
                        await write(f"data: {json.dumps(message)}\n\n")


def _message_of(event: Event, speakers: set[str]) -> dict[str, str] | None:
    """``speakers`` are those that have a draft."""
    speaker = visible(event.branch or event.author)
    if event.partial and not event.interrupted:
        if not (text := event.content_text()):
            return None
        speakers.add(speaker)
        return {"speaker": speaker, "text": visible(text)}
    is_over = event.interrupted or event.content or event.error_code
    if is_over and (speaker in speakers or not speaker):
        speakers.discard(speaker)
        return {"speaker": speaker}
    return None
