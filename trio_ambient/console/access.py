"""Who may use the console: this machine's own browser, or whoever has the token."""

import hashlib
import hmac
import ipaddress
import logging
import time
from collections.abc import Awaitable, Callable
from urllib.parse import urlencode, urlsplit

import trio
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from .page import PageContext, parse_form

logger = logging.getLogger("trio_ambient.console")

SIGNED_IN_SECONDS = 7 * 86_400
_MIN_TOKEN_LENGTH = 16
_MAX_GUESSES = 10  # from one address, in one period
_GUESS_PERIOD = 60
_MAX_ADDRESSES = 10_000


class _TooManyGuesses(Exception):
    pass


class SignIn:
    """Asks for the token. It keeps only a digest, so comparing takes the same time at any length.

    The sign-in page posts to the address that was asked for, and carries any form that was sent
    there. So neither a link's filters nor a person's decision is lost to a lapsed sign-in.
    """

    def __init__(self, token: str) -> None:
        if not isinstance(token, str) or len(token.strip()) < _MIN_TOKEN_LENGTH:
            raise ValueError(
                f"the console's token must be a text of at least {_MIN_TOKEN_LENGTH} characters: "
                "make one with `openssl rand -hex 16`"
            )
        self._digest = _digest(token)
        # A browser sends a cookie to every port of a host, so each console needs its own name.
        self._cookie_name = f"trio_ambient_console_{self.key_for('name').hex()[:8]}"
        self._guesses: dict[str, tuple[float, int]] = {}  # when the period ends, and how many

    def key_for(self, purpose: str) -> bytes:
        return hmac.digest(self._digest, _digest(purpose), "sha256")

    async def guard(self, ctx: PageContext, answer: Callable[[], Awaitable[Response]]) -> Response:
        """Gives what ``answer`` does if the visitor has the token, or else the sign-in page."""
        offered, pending = ctx.form.get("token"), ctx.form.get("pending")
        if offered is None and ctx.request.method == "POST":
            pending = urlencode(ctx.form.multi_items())
        try:
            if not self._admits(ctx.request, offered):
                error = "" if offered is None else "That is not the token."
                return await _ask(ctx, 401, pending, error)
        except _TooManyGuesses:
            return await _ask(ctx, 429, pending, "Too many wrong tokens. Try again in a minute.")
        ctx.is_signed_in = True
        if offered is None:
            return await answer()
        ctx.form = parse_form(pending or "")
        response = RedirectResponse(ctx.here, 303) if pending is None else await answer()
        self._set_cookie(ctx, response, SIGNED_IN_SECONDS)
        return response

    async def sign_out(self, ctx: PageContext) -> Response:
        response = ctx.done("You have signed out.")
        self._set_cookie(ctx, response, 0)
        return response

    def _admits(self, request: Request, offered: str | None) -> bool:
        if offered is None:
            cookie = request.cookies.get(self._cookie_name, "")
            expiry = cookie.partition(".")[0]
            is_ours = hmac.compare_digest(_digest(cookie), _digest(self._cookie(expiry)))
            if is_ours and int(expiry) > time.time():
                return True
            scheme, _, offered = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer":
                return False
        return self._is_token(offered, request.client.host if request.client else "a local socket")

    def _is_token(self, offered: str, address: str) -> bool:
        """Past the limit the right token is refused too, or a guess would still get its answer."""
        now = trio.current_time()
        until, guesses = self._guesses.get(address, (now, 0))
        if until <= now:
            until, guesses = now + _GUESS_PERIOD, 0
        if guesses >= _MAX_GUESSES:
            raise _TooManyGuesses
        if hmac.compare_digest(_digest(offered), self._digest):
            return True
        self._guesses[address] = (until, guesses + 1)
        if len(self._guesses) > _MAX_ADDRESSES:
            del self._guesses[next(iter(self._guesses))]
        message = "a wrong console token came from %s (%d of the %d allowed in a minute)"
        logger.warning(message, address, guesses + 1, _MAX_GUESSES)
        return False

    def _cookie(self, expiry: str) -> str:
        return f"{expiry}.{self.key_for(f'cookie {expiry}').hex()}"

    def _set_cookie(self, ctx: PageContext, response: Response, seconds: int) -> None:
        is_https = ctx.request.headers.get("origin", "").startswith("https:")
        response.set_cookie(
            self._cookie_name,
            self._cookie(str(int(time.time()) + seconds)),
            max_age=seconds,
            path=ctx.url().rstrip("/") or "/",
            secure=is_https or ctx.request.scope.get("scheme") == "https",
            httponly=True,
            samesite="lax",  # not strict, so that a link to an approval works from a chat
        )


async def _ask(ctx: PageContext, status: int, pending: str | None, error: str) -> Response:
    response = await ctx.page("signin.html", status, here=ctx.here, pending=pending, error=error)
    response.headers["www-authenticate"] = "Bearer"
    if status == 429:
        response.headers["retry-after"] = str(_GUESS_PERIOD)
    return response


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_local(request: Request) -> bool:
    """``Host`` counts too: any web page can have a name of its own resolve to 127.0.0.1."""
    if request.client is not None and not is_loopback(request.client.host):
        return False
    if "forwarded" in request.headers or "x-forwarded-for" in request.headers:
        return False  # a local proxy may be relaying a remote client
    try:
        return is_loopback(urlsplit(f"//{request.headers.get('host', '')}").hostname or "")
    except ValueError:
        return False


def is_cross_site(request: Request) -> bool:
    """Browsers send one of these headers with every POST, and a page cannot forge either."""
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site not in ("same-origin", "none")
    if (origin := request.headers.get("origin")) is not None:
        return origin.partition("://")[2] != request.headers.get("host")
    return False


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.strip().encode(errors="surrogatepass")).digest()
