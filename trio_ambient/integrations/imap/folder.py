"""A connection to one IMAP folder, and how far it has been read.

Commands run in a thread, and waiting is Trio's.
"""

import hashlib
import imaplib
import inspect
import re
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Self, TypeVar

import attrs
import trio
from imapclient import IMAPClient  # type: ignore[import-untyped]

from ..._nursery import open_plain_nursery
from ...errors import AmbientError
from .._secrets import error_without

Result = TypeVar("Result")

_REPLY_SECONDS = 60.0
# Looking again this often finds a dead connection, and mail on a server that has no IDLE.
_LONGEST_WAIT = 30.0
# RFC 5530's codes for a refusal that will pass, and the words of servers that give no code.
_TEMPORARY = re.compile(r"\[(UNAVAILABLE|INUSE|LIMIT)\]|throttl|try again|temporar", re.IGNORECASE)
_LONGEST_LINE = 1 << 20
_UIDS_PER_SEARCH = 10_000  # the answer is one line, of up to 11 bytes for each
_IDENTIFYING_HEADERS = "BODY.PEEK[HEADER.FIELDS (MESSAGE-ID DATE FROM SUBJECT)]"


class TemporaryRefusal(AmbientError):
    """The server has asked us to come back later."""


@attrs.frozen(kw_only=True)
class Account:
    host: str
    port: int
    tls: bool | ssl.SSLContext
    starttls: bool
    user: str
    secret: str | None = attrs.field(repr=False)  # the password, or this connection's token
    token: Callable[[], Awaitable[str] | str] | None = attrs.field(repr=False)
    folder: str

    async def with_fresh_token(self) -> Self:
        if self.token is None:
            return self
        with trio.fail_after(_REPLY_SECONDS):
            token = await found if inspect.isawaitable(found := self.token()) else found
        if not isinstance(token, str) or not token:
            raise TypeError(f"token must give a non-empty str, not a {type(token).__name__}")
        return attrs.evolve(self, secret=token)

    def error(self, cause: BaseException) -> AmbientError:
        what = f"cannot read {self.folder!r} of {self.user!r} at {self.host}:{self.port}"
        error = error_without(self.secret, "imap.unavailable", what, cause)
        if not isinstance(cause, imaplib.IMAP4.error):
            return error
        if _TEMPORARY.search(str(cause)):
            return TemporaryRefusal(error.code, error.message)
        hung_up = isinstance(cause, imaplib.IMAP4.abort)
        return error if hung_up else AmbientError("imap.refused", error.message)


class Stamp(NamedTuple):
    """What identifies a message even after its folder's UIDs have changed."""

    received: int  # the server's time of arrival, in seconds since the epoch
    digest: str


class Fetched(NamedTuple):
    stamp: Stamp
    size: int
    data: bytes


class _Protocol(imaplib.IMAP4):
    """imaplib on a socket that is already connected, and that another thread can shut down."""

    def __init__(self, sock: socket.socket, resources: ExitStack) -> None:
        self.sock = sock
        self._resources = resources
        self._reader = resources.enter_context(sock.makefile("rb"))
        super().__init__()

    def start_tls(self, wrap: Callable[[socket.socket], socket.socket]) -> None:
        """Raises if the server does not agree, so nothing is ever sent unencrypted instead."""
        if "STARTTLS" not in self.capabilities or self.xatom("STARTTLS")[0] != "OK":
            raise self.error("the server does not offer STARTTLS")
        # What the server said before this may be forged, so none of it is kept.
        self.sock = wrap(self.sock)
        self._reader = self._resources.enter_context(self.sock.makefile("rb"))
        self.untagged_responses.clear()
        self.capabilities = tuple(self.capability()[1][-1].decode().upper().split())

    def open(self, host: str = "", port: int = 0, timeout: float | None = None) -> None:
        pass

    def shutdown(self) -> None:
        pass  # `open_folder` closes what it opened

    def read(self, size: int) -> bytes:
        return self._reader.read(size)

    def readline(self) -> bytes:
        return self._reader.readline(_LONGEST_LINE)  # imaplib refuses a line that has no end

    def has_news(self) -> bool:
        """Whether the server has said something that waiting on the socket would not reveal."""
        if self.response("EXISTS")[1] != [None]:  # it came with the reply to another command
            return True
        self.sock.setblocking(False)
        try:
            return bool(self._reader.peek(1))
        except ssl.SSLWantReadError:
            return False
        finally:
            self.sock.settimeout(_REPLY_SECONDS)


class _Client(IMAPClient):  # type: ignore[misc]
    """IMAPClient would connect by itself, in a call that nothing can interrupt."""

    def __init__(self, host: str, protocol: _Protocol) -> None:
        self.protocol = protocol
        super().__init__(host, ssl=False, timeout=_REPLY_SECONDS)
        self.normalise_times = False

    def _create_IMAP4(self) -> _Protocol:
        return self.protocol

    def idle(self) -> None:
        """IMAPClient's own fails if the server says anything before its ``+``, as it may."""
        self._idle_tag = self._imap._command("IDLE")
        while self._imap._get_response() is not None:
            if self._imap.tagged_commands[self._idle_tag]:
                raise self.Error(f"IDLE failed: {self._imap.tagged_commands[self._idle_tag]}")


class Folder:
    """Read-only: nothing here marks, moves or deletes a message."""

    def __init__(self, account: Account, sock: trio.socket.SocketType, client: _Client) -> None:
        self._account = account
        self._socket = sock
        self._client = client
        self._count = 0  # how many messages the folder had when it was last examined
        self._per_search = _UIDS_PER_SEARCH

    async def examine(self) -> int:
        """Open the folder afresh, and give its UIDVALIDITY."""

        def examine() -> int:
            status = self._client.select_folder(self._account.folder, readonly=True)
            self._client.protocol.response("EXISTS")  # forget it, so that the next one is news
            self._count = status[b"EXISTS"]
            for capability in self._client.capabilities():
                # Such a server silently leaves the oldest out of a larger search (RFC 9738).
                if limit := re.fullmatch(rb"MESSAGELIMIT=([1-9]\d*)", capability):
                    self._per_search = min(int(limit[1]), _UIDS_PER_SEARCH)
            return int(status[b"UIDVALIDITY"])

        return await _in_thread(self._account, examine)

    async def last_uid(self) -> int:
        """The highest UID, or 0 if the folder is empty."""
        return max(await self._search("UID", "*"), default=0) if self._count else 0

    async def uids_after(self, uid: int, *, since: int | None = None) -> list[int]:
        """The next UIDs in order, a bounded number. ``since`` skips messages much older than it."""
        criteria: list[object] = []
        if since is not None:  # SINCE compares dates, in a time zone of the server's choice
            criteria = ["SINCE", datetime.fromtimestamp(since, UTC).date() - timedelta(days=1)]
        # UIDs can have huge gaps, so the search is bounded by positions in the folder instead.
        # The newest come first, since nearly always nothing before them is wanted.
        found: list[int] = []
        for last in range(self._count, 0, -self._per_search):
            positions = f"{max(1, last - self._per_search + 1)}:{last}"
            # `n:*` matches the last message even if its UID is below n.
            uids = await self._search(positions, "UID", f"{uid + 1}:*", *criteria)
            if later := sorted(each for each in uids if each > uid):
                found = later
            elif since is None:
                break
        return found

    async def fetch(self, uid: int, max_bytes: int) -> Fetched | None:
        """The start of a message, or ``None`` if the server no longer lists it."""
        wanted = ["INTERNALDATE", "RFC822.SIZE", _IDENTIFYING_HEADERS]
        if max_bytes:
            wanted.append(f"BODY.PEEK[]<0.{max_bytes}>")

        def is_listed() -> bool:
            self._client.noop()  # lets the server tell us of deletions
            return uid in self._client.search(["UID", uid])

        def fetch() -> Fetched | None:
            try:
                fetched = _as_fetched(self._client.fetch([uid], wanted).get(uid, {}), max_bytes)
            except (LookupError, self._client.Error) as error:
                hung_up = isinstance(error, self._client.AbortError)
                if hung_up or _TEMPORARY.search(str(error)) or is_listed():
                    raise
                return None
            return fetched if fetched.size or is_listed() else None  # Dovecot sends it empty

        return await _in_thread(self._account, fetch)

    async def wait_for_mail(self) -> None:
        """Return when the folder may have changed since it was examined."""
        client = self._client
        if not await _in_thread(self._account, lambda: client.has_capability("IDLE")):
            await trio.sleep(_LONGEST_WAIT)
            return
        await _in_thread(self._account, client.idle)
        if not await _in_thread(self._account, client.protocol.has_news):
            with trio.move_on_after(_LONGEST_WAIT):
                await trio.lowlevel.wait_readable(self._socket)
        await _in_thread(self._account, client.idle_done)

    async def _search(self, *criteria: Any) -> list[int]:
        return await _in_thread(self._account, lambda: list(self._client.search(list(criteria))))


def _as_fetched(found: dict[bytes, Any], max_bytes: int) -> Fetched:
    def item(start: bytes) -> bytes:  # servers differ in how they end these keys
        return next((value for key, value in found.items() if key.startswith(start)), None) or b""

    data, size = item(b"BODY[]"), found.get(b"RFC822.SIZE")
    if not found.get(b"INTERNALDATE") or (max_bytes and not data and size != 0):
        raise LookupError("the server lists a message, but did not send it")
    digest = hashlib.blake2s(item(b"BODY[HEADER"), digest_size=12).hexdigest()
    return Fetched(Stamp(int(found[b"INTERNALDATE"].timestamp()), digest), size or len(data), data)


@asynccontextmanager
async def open_folder(account: Account) -> AsyncIterator[Folder]:
    """Connect and log in. Cancelling the block interrupts a command that is under way."""
    account = await account.with_fresh_token()
    try:
        with trio.fail_after(_REPLY_SECONDS):
            stream = await trio.open_tcp_stream(account.host, account.port)
    except (OSError, trio.TooSlowError) as error:
        raise account.error(error) from None
    with stream.socket as sock, ExitStack() as resources:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(_shut_down_when_cancelled, sock)
            client = await _in_thread(account, lambda: _log_in(account, sock, resources))
            yield Folder(account, sock, client)
            nursery.cancel_scope.cancel()


async def _shut_down_when_cancelled(sock: trio.socket.SocketType) -> None:
    """A thread cannot be cancelled, but its read fails at once when the socket is shut down."""
    try:
        await trio.sleep_forever()
    finally:
        with suppress(OSError):  # the server has already hung up
            sock.shutdown(socket.SHUT_RDWR)


def _log_in(account: Account, connected: trio.socket.SocketType, resources: ExitStack) -> _Client:
    sock = resources.enter_context(socket.socket(fileno=socket.dup(connected.fileno())))
    sock.settimeout(_REPLY_SECONDS)

    def wrap(plain: socket.socket) -> socket.socket:
        tls = account.tls
        context = tls if isinstance(tls, ssl.SSLContext) else ssl.create_default_context()
        return resources.enter_context(context.wrap_socket(plain, server_hostname=account.host))

    protocol = _Protocol(wrap(sock) if account.tls and not account.starttls else sock, resources)
    if account.starttls:
        protocol.start_tls(wrap)
    client = _Client(account.host, protocol)
    _authenticate(account, client)
    if client.has_capability("ID"):  # NetEase's servers open no folder until they have this
        protocol.xatom("ID", '("name" "trio-ambient")')
    return client


def _authenticate(account: Account, client: _Client) -> None:
    user, secret, offered = account.user, account.secret or "", client.protocol.capabilities
    if account.token is not None:
        # A challenge with any text in it describes an error, and wants an empty answer.
        answer = f"user={user}\1auth=Bearer {secret}\1\1".encode()
        client.protocol.authenticate("XOAUTH2", lambda challenge: b"" if challenge else answer)
    elif "LOGINDISABLED" in offered and "AUTH=PLAIN" not in offered:
        raise client.Error("the server takes no password here: it needs `starttls` or `token`")
    elif "LOGINDISABLED" not in offered and re.fullmatch("[ -~]*", user + secret):
        # Every server has LOGIN, but it carries only printable ASCII. imaplib quotes the password.
        client.login('"' + re.sub(r'["\\]', r"\\\g<0>", user) + '"', secret)
    else:
        client.plain_login(user, secret)


async def _in_thread(account: Account, command: Callable[[], Result]) -> Result:
    try:
        return await trio.to_thread.run_sync(command)
    except Exception as error:  # imapclient raises many types for a reply that it cannot parse
        failure = account.error(error)
    await trio.lowlevel.checkpoint()  # if cancellation broke the command, raise Cancelled instead
    raise failure


@attrs.frozen
class Position:
    """Every message up to ``uid`` is dealt with. ``newest`` is the one of them that came last."""

    uidvalidity: int
    uid: int = 0
    newest: Stamp | None = None

    @classmethod
    def from_json(cls, value: Any) -> Self:
        match value:
            case {"uidvalidity": int(uidvalidity), "uid": int(uid), "newest": None}:
                return cls(uidvalidity, uid)
            case {"uidvalidity": int(uidvalidity), "uid": int(uid), "newest": [int(), str()] as at}:
                return cls(uidvalidity, uid, Stamp(*at))
        raise AmbientError(
            "imap.bad_cursor", "the cursor holds something other than a mail position"
        )

    def to_json(self) -> dict[str, Any]:
        newest = list(self.newest) if self.newest else None
        return {"uidvalidity": self.uidvalidity, "uid": self.uid, "newest": newest}

    def after(self, uid: int, stamp: Stamp | None) -> Self:
        """The position past one more message."""
        if stamp is None or (self.newest and stamp.received < self.newest.received):
            stamp = self.newest  # a message that is moved into the folder keeps its old time
        return attrs.evolve(self, uid=uid, newest=stamp)


async def end_of(folder: Folder, uidvalidity: int) -> Position:
    """The position past every message that the folder has now."""
    uid = await folder.last_uid()
    last = await folder.fetch(uid, max_bytes=0) if uid else None
    return Position(uidvalidity).after(uid, last.stamp if last else None)


async def find_again(folder: Folder, uidvalidity: int, old: Position) -> Position:
    """``old``, in a folder whose messages have been given new UIDs.

    That is just past the newest message that was dealt with. If that one is gone or out of order,
    it is just before the first that is as recent, since a repeat is better than a loss.
    """
    if old.newest is None:
        return Position(uidvalidity)
    uid, first_as_recent = 0, None
    end = await folder.last_uid()
    while uids := await folder.uids_after(uid, since=old.newest.received):
        for uid in uids:
            found = await folder.fetch(uid, max_bytes=0)
            if found is None or found.stamp.received < old.newest.received:
                continue
            if found.stamp == old.newest:
                return Position(uidvalidity, uid, old.newest)
            first_as_recent = first_as_recent or uid
            if found.stamp.received > old.newest.received:
                return Position(uidvalidity, first_as_recent - 1, old.newest)
    return Position(uidvalidity, first_as_recent - 1 if first_as_recent else end, old.newest)
