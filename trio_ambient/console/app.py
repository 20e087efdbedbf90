"""``Console``: its routes, and what every request passes through."""

import logging
import secrets
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial

import trio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from ..ambient import AmbientAgent
from ..errors import AmbientError
from ..stores import Store
from . import access
from .catalog import Catalog
from .formats import sentence
from .page import PageContext, Problem, Renderer
from .pages import actions, approvals, drafts, metrics, overview, runs, tasks
from .server import serve

logger = logging.getLogger("trio_ambient.console")

Page = Callable[[PageContext], Awaitable[Response]]

_READ_SECONDS = 5.0
_CHANGE_SECONDS = 25.0
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
# A form posts to an address that is also a page, so that no way back to it ends on a 404.
_PAGES: list[tuple[str, str, Page]] = [
    ("GET", "/", overview.show),
    ("GET", "/runs", runs.search),
    ("GET", "/runs/{id}", runs.show),
    ("POST", "/runs/{id}", actions.change_run),
    ("GET", "/runs/{id}/drafts", drafts.follow),
    ("GET", "/dead-letters/{action}", actions.confirm_dead_letters),
    ("POST", "/dead-letters/{action}", actions.change_dead_letters),
    ("GET", "/approvals", approvals.inbox),
    ("GET", "/approvals/{id}", approvals.show),
    ("POST", "/approvals/{id}", approvals.decide),
    ("GET", "/schedules", overview.show_schedules),
    ("POST", "/schedules", actions.change_schedule),
    ("GET", "/submit", actions.show_submit),
    ("POST", "/submit", actions.submit),
    ("GET", "/tasks", tasks.show),
    ("GET", "/metrics", metrics.show),
]


class Console:
    """An ASGI application. It must be served in the same ``trio.run`` as what it shows.

    Args:
        ambients: The ambient agents to show, each with its own queue.
        store: An open store, all of whose queues are shown too.
        token: What every visitor must give, of 16 characters or more. Without one, only this
            machine is answered.
        read_only: Refuse every change.
    """

    def __init__(
        self,
        ambients: AmbientAgent | Iterable[AmbientAgent] = (),
        *,
        store: Store | None = None,
        token: str | None = None,
        read_only: bool = False,
    ) -> None:
        agents = [ambients] if isinstance(ambients, AmbientAgent) else list(ambients)
        if not all(isinstance(agent, AmbientAgent) for agent in agents):
            raise TypeError("ambients must be AmbientAgents; pass a store as `store=`")
        if store is not None and not isinstance(store, Store):
            raise TypeError(f"store is what `open_store` gives, not a {type(store).__name__}")
        self._catalog = Catalog(agents, store)
        self._sign_in = None if token is None else access.SignIn(token)
        # From the token where there is one, so that replicas accept each other's notices.
        self._notice_key = (
            self._sign_in.key_for("notice") if self._sign_in else secrets.token_bytes()
        )
        self._read_only = read_only
        self._renderer = Renderer()
        routes = [self._route("GET", "/static/{name}", _asset)]
        if self._sign_in is not None:
            routes.append(self._route("POST", "/sign-out", self._sign_in.sign_out))
        rest = [(method, "/{rest:path}", _no_such_page) for method in ("GET", "POST")]
        for method, path, page in [*_PAGES, *rest]:
            routes.append(self._route(method, path, partial(self._guarded, page)))
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """If cancelled, a change that was under way has had its whole effect or none."""
        with suppress(ClientDisconnect):
            await self._router(scope, receive, send)

    async def serve(
        self,
        port: int = 8081,
        *,
        host: str = "127.0.0.1",
        prefix: str = "",
        task_status: trio.TaskStatus[str] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Serve until cancelled, which frees the port at once and closes every connection.

        ``nursery.start`` gives the address. Port 0 is a free one. Any host but loopback needs a
        token. ``prefix`` is the path under which a proxy shows the console, such as ``/ops``.
        """
        if self._sign_in is None and not access.is_loopback(host):
            raise AmbientError(
                "console.needs_token",
                f"other machines can reach {host!r}, so the console needs a token: pass `token=`, "
                "or set TRIO_AMBIENT_CONSOLE_TOKEN for the command",
            )
        root_path = f"/{prefix.strip('/')}".rstrip("/")

        async def mounted(scope: Scope, receive: Receive, send: Send) -> None:
            # The proxy may have taken the prefix off already.
            path = f"{scope['path']}/".removeprefix(f"{root_path}/").strip("/")
            await self(
                {**scope, "root_path": root_path, "path": f"{root_path}/{path}"}, receive, send
            )

        await serve(mounted, port, host, root_path, task_status)

    def _route(self, method: str, path: str, page: Page) -> Route:
        async def admit_and_answer(ctx: PageContext) -> Response:
            self._check_origin(ctx.request)
            if method == "POST":
                await ctx.read_form()
            return await page(ctx)

        async def endpoint(request: Request) -> Response:
            ctx = PageContext(
                request, self._catalog, self._renderer, self._read_only, self._notice_key
            )
            response = await _or_problem_page(admit_and_answer, ctx)
            response.headers.update(_HEADERS)
            return response

        return Route(path, endpoint, methods=[method])

    def _check_origin(self, request: Request) -> None:
        if self._sign_in is None and not access.is_local(request):
            raise Problem(
                403,
                "This console answers only its own machine",
                "Open it as localhost or 127.0.0.1, or start it with a token.",
            )
        if request.method == "POST" and access.is_cross_site(request):
            raise Problem(403, "Nothing was changed", "That request came from another site.")

    async def _guarded(self, page: Page, ctx: PageContext) -> Response:
        if self._read_only and ctx.request.method == "POST":
            page = _refuse_change
        if self._sign_in is None:
            return await page(ctx)
        # A problem is a page by then, so that a sign-in holds even if its action fails.
        return await self._sign_in.guard(ctx, partial(_or_problem_page, page, ctx))


async def _or_problem_page(page: Page, ctx: PageContext) -> Response:
    try:
        return await _answer(page, ctx)
    except Problem as problem:
        return await ctx.page("problem.html", problem.status, problem=problem)


async def _answer(page: Page, ctx: PageContext) -> Response:
    """Any failure becomes a ``Problem``."""
    is_change = ctx.request.method == "POST"
    try:
        with trio.move_on_after(_CHANGE_SECONDS if is_change else _READ_SECONDS):
            return await page(ctx)
    except (Problem, ClientDisconnect):
        raise
    except AmbientError as error:
        if error.code.endswith(".not_found"):
            raise Problem(404, "Not found", sentence(error.message)) from None
        if error.code not in ("store.unavailable", "store.closed"):
            raise Problem(409, "That could not be done", sentence(error.message)) from None
    except ValueError as error:
        raise Problem(400, "That request makes no sense", sentence(str(error))) from None
    except Exception:
        logger.exception("the console failed to answer %r", ctx.url(*ctx.path))
        raise Problem(500, "The console failed", "Its log says why.") from None
    if is_change:
        advice = "The change may or may not have been made: look before you repeat it."
    else:
        advice = "This page comes back by itself when it does."
    raise Problem(503, "The database does not answer", advice)


async def _asset(ctx: PageContext) -> Response:
    if (found := ctx.renderer.assets.get(ctx.request.path_params["name"])) is None:
        return await _no_such_page(ctx)
    return Response(found[0], media_type=found[1])


async def _no_such_page(ctx: PageContext) -> Response:
    raise Problem(404, "Not found", "The console has no page at this address.")


async def _refuse_change(ctx: PageContext) -> Response:
    raise Problem(403, "Nothing was changed", "This console is read-only.")
