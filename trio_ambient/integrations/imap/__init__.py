"""Triggers from the mail that arrives in an IMAP folder."""

import logging
import math
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import attrs
import trio

from ...errors import AmbientError, missing_extra
from ...events import TriggerEvent
from ...sources.backoff import Backoff
from ...sources.cursor import CursorSource, Handover, hold, run_while_holding
from ...sources.delivery import Deliver
from ...sources.storage import Cursor
from .message import read_mail

try:
    from .folder import (
        Account,
        Fetched,
        Folder,
        Position,
        Stamp,
        TemporaryRefusal,
        end_of,
        find_again,
        open_folder,
    )
except ModuleNotFoundError as error:
    raise missing_extra("imap", "MailSource") from error

__all__ = ["MailSource"]

logger = logging.getLogger("trio_ambient.triggers")

_FETCH_ATTEMPTS = 6
_HOLD_WAIT_SECONDS = 2.0


@attrs.define
class _Failures:
    """How often in a row the server has failed to send the message that is next in line."""

    trigger_id: str = ""
    count: int = 0
    gave_up: bool = False


class MailSource(CursorSource):
    """A trigger for each message that arrives in a folder. The folder is left as it is.

    A message is cut off, with a note in ``problems``, past 500 parts, 20 levels of nesting, three
    forwards within each other, 500,000 lines, or 500,000 characters of text or of HTML. A header
    is cut at 8,192 characters, and a ``Content-`` header at 2,048. A text part in an unknown
    charset becomes an attachment.

    A message that the server fails to send six times, while it does send a later one, is reported
    with only ``uid`` and ``problems``. Any other failure is waited out, with pauses that double
    from 0.25 s to 30 s. A server that is silent for 60 s counts as gone.

    The id is ``<UIDVALIDITY>:<UID>``. When a folder is rebuilt and gets new UIDs, the source logs
    that, and finds the newest message that it had read by its time of arrival and its headers.
    Old mail is reported again if the rebuild changed its times or its order, and mail that was
    moved in meanwhile with an older time may be passed over.

    Args:
        host: The IMAP server.
        user: The account's name.
        password: Its password. It is never logged or stored.
        token: In place of a password, an async function that gives an OAuth access token. It is
            called for each connection.
        port: The server's port: 993 by default, or 143 with ``starttls``.
        tls: ``True`` verifies the server against the system's certificates, and an
            ``ssl.SSLContext`` against your own. ``False`` sends the password unencrypted.
        starttls: Connect unencrypted, and switch to TLS before logging in.
        folder: The folder to watch.
        existing: Whether a first run also reports the messages that are already there.
        name: The ``source`` of its triggers, and the name of its cursor in a store. The default
            is ``imap:<user>@<host>/<folder>``.
        cursor: Where the position is kept. By default that is the ambient agent's store, or
            memory if it has none. Of the replicas that share a store's cursor, one reads at a time.
        max_message_bytes: How much of a message is downloaded.
        max_attachment_bytes: How many bytes of attachments one payload may carry. Attachments
            beyond that are listed without their content.
    """

    # A message comes twice only because the cursor was not written, never to ask for a new run.
    rerun_failed = False

    def __init__(
        self,
        host: str,
        user: str,
        password: str | None = None,
        *,
        token: Callable[[], Awaitable[str] | str] | None = None,
        port: int | None = None,
        tls: bool | ssl.SSLContext = True,
        starttls: bool = False,
        folder: str = "INBOX",
        existing: bool = False,
        name: str | None = None,
        cursor: Cursor | None = None,
        max_message_bytes: int = 25 * 1024 * 1024,
        max_attachment_bytes: int = 256 * 1024,
    ) -> None:
        texts: dict[str, object] = {"host": host, "user": user, "folder": folder}
        if token is None:
            texts["password"] = password
        elif password is not None or not callable(token):
            raise ValueError("token is a function that gives a token, and replaces the password")
        if starttls and not tls:
            raise ValueError("starttls needs tls")
        if port is None:
            port = 143 if starttls else 993
        for argument, value in texts.items():
            if not isinstance(value, str) or not value:
                raise ValueError(f"{argument} must be a non-empty string")
        if not isinstance(port, int) or not 0 < port < 65536:
            raise ValueError(f"port must be an integer from 1 to 65535, not {port!r}")
        if not isinstance(tls, bool | ssl.SSLContext):
            raise TypeError(f"tls must be True, False or an ssl.SSLContext, not {tls!r}")
        if not isinstance(max_message_bytes, int) or max_message_bytes < 1:
            raise ValueError(f"max_message_bytes must be a positive int: {max_message_bytes!r}")
        if max_attachment_bytes < 0:
            raise ValueError(f"max_attachment_bytes cannot be negative: {max_attachment_bytes!r}")
        super().__init__(name or f"imap:{user}@{host}/{folder}", cursor)
        self._account = Account(
            host=host,
            port=port,
            tls=tls,
            starttls=starttls,
            user=user,
            secret=password,
            token=token,
            folder=folder,
        )
        self._existing = existing
        self._max_message_bytes = max_message_bytes
        self._max_attachment_bytes = max_attachment_bytes
        self._failures = _Failures()
        self._handover = Handover()

    def __repr__(self) -> str:
        return f"<MailSource {self.name!r}>"

    async def run(
        self, deliver: Deliver, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Log in and watch. Only a failure to start is raised; later ones reconnect.

        Cancelling closes the connection, even in the middle of a command. A message that the
        cursor has not passed is read again by the next run.
        """
        cursor, backoff = self._current_cursor(), Backoff(self.name)
        with suppress(TemporaryRefusal):  # `_watch` meets it again, logs it and waits
            await self._prepare(cursor)
        task_status.started()
        watch = partial(self._watch, cursor, deliver, backoff)
        await run_while_holding(cursor, partial(backoff.keep_trying, watch))

    async def flush(self) -> None:
        """Wait for the cursor to move past an accepted message. Cancelling ends the wait."""
        await self._handover.flush()

    async def _prepare(self, cursor: Cursor) -> None:
        """Check the account, and on a first run record where "new mail" begins."""
        async with open_folder(self._account) as folder:
            uidvalidity = await folder.examine()
            while (stored := await cursor.read()) is None:
                # A replica that started at the same moment may hold the cursor for as long as it
                # runs. So wait only briefly, then look whether it has recorded the position.
                with trio.move_on_after(_HOLD_WAIT_SECONDS) as waiting:
                    async with hold(cursor):
                        waiting.deadline = math.inf
                        await self._position(cursor, folder, uidvalidity)
        Position.from_json(stored)  # a cursor that another kind of source wrote is a set-up error

    async def _watch(self, cursor: Cursor, deliver: Deliver, backoff: Backoff) -> None:
        async with open_folder(self._account) as folder:
            while True:
                position = await self._position(cursor, folder, await folder.examine())
                uids = await folder.uids_after(position.uid)
                for uid in uids:
                    triggers, stamp = await self._read(folder, position.uidvalidity, uid, uids[-1])
                    position = position.after(uid, stamp)
                    record = partial(cursor.write, position.to_json())
                    await self._handover.deliver_then_record(deliver, triggers, record)
                    backoff.reset()
                if not uids:
                    await folder.wait_for_mail()
                    backoff.reset()

    async def _position(self, cursor: Cursor, folder: Folder, uidvalidity: int) -> Position:
        """The cursor's position, which is first written if it is missing or its UIDs are stale."""
        if (stored := await cursor.read()) is None:
            position = (
                Position(uidvalidity) if self._existing else await end_of(folder, uidvalidity)
            )
        elif (position := Position.from_json(stored)).uidvalidity == uidvalidity:
            return position
        else:
            logger.warning("%r: the folder's UIDVALIDITY changed, so its UIDs are new", self.name)
            position = await find_again(folder, uidvalidity, position)
        await cursor.write(position.to_json())
        return position

    async def _read(
        self, folder: Folder, uidvalidity: int, uid: int, last_uid: int
    ) -> tuple[list[TriggerEvent], Stamp | None]:
        """The message's trigger, or none if it has been deleted."""
        trigger_id = f"{uidvalidity}:{uid}"
        if self._failures.trigger_id != trigger_id:
            self._failures = _Failures(trigger_id)
        if self._failures.gave_up:
            # Report it without its content, or it would hold up all later mail for good.
            stamp, data, problems = None, b"", ["the server could not send this message"]
            logger.error("%r: giving up on the content of message %d", self.name, uid)
        else:
            if (fetched := await self._fetch(folder, uid, last_uid)) is None:
                logger.warning("%r: message %d was deleted before it was read", self.name, uid)
                return [], None
            stamp, data, problems = fetched.stamp, fetched.data, []
            if fetched.size > self._max_message_bytes:
                problems = [f"only the first {len(data)} of its {fetched.size} bytes were read"]
        # Parsing holds nothing and changes nothing, so a cancel need not wait for it.
        payload, headers = await trio.to_thread.run_sync(
            read_mail, data, self._max_attachment_bytes, self._account.user, abandon_on_cancel=True
        )
        payload |= {"uid": uid, "problems": problems + payload["problems"]}
        return [TriggerEvent(self.name, payload, id=trigger_id, headers=headers)], stamp

    async def _fetch(self, folder: Folder, uid: int, last_uid: int) -> Fetched | None:
        """A message is blamed for a failure only if the server has just sent a later one."""
        failures, limit = self._failures, self._max_message_bytes
        is_suspect = failures.count >= _FETCH_ATTEMPTS - 1 and uid != last_uid
        server_works = is_suspect and await folder.fetch(last_uid, limit) is not None
        try:
            return await folder.fetch(uid, limit)
        except AmbientError as error:
            if not isinstance(error, TemporaryRefusal):
                failures.count += 1
                failures.gave_up = server_works
            raise
