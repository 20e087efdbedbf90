"""``WebhookMount``: webhook triggers inside an ASGI application that the user serves."""

from contextlib import suppress

import trio

from .asgi import AsgiExchange, ClientLeft, Message, Receive, Send
from .limits import Limits
from .replies import answer
from .routes import Routes


class WebhookMount:
    """An ASGI application. Pass it to ``WebhookTrigger``s in place of a port, and mount it.

    The host server must run under Trio, in the same thread, and owns the requests' tasks. While
    a trigger is not running its path answers 503.

    Args:
        allow_unauthenticated: Let triggers run without a verifier, because the host
            application checks who calls them.
    """

    port = url = None

    def __init__(self, *, allow_unauthenticated: bool = False) -> None:
        self._allow_unauthenticated = allow_unauthenticated
        self._limits = Limits()
        self._routes = Routes(None, self._limits.max_connections)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        """Answer one ASGI call. If cancelled, no reply is sent; the trigger may be accepted."""
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": (await receive())["type"] + ".complete"})
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            exchange = AsgiExchange(scope, receive, send, self._limits)
            if self._routes.find(exchange.path)[0] is None:
                exchange.path = exchange.path.removeprefix(scope.get("root_path", ""))
            with suppress(ClientLeft):
                await answer(self._routes, exchange)

    def _why_verifier_is_needed(self) -> str | None:
        if self._allow_unauthenticated:
            return None
        return (
            "a mount cannot know who can reach it: pass `verifier=`, "
            "or use WebhookMount(allow_unauthenticated=True)"
        )

    async def _serve(self, task_status: trio.TaskStatus[None]) -> None:
        task_status.started()
        await trio.sleep_forever()
