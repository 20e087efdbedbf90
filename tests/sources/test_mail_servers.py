"""What other IMAP servers do, and Dovecot cannot be made to."""

import re
from contextlib import suppress
from functools import partial

import pytest
import trio

from tests.harness import until

from .helpers import collecting, start_error

pytest.importorskip("imapclient", reason="needs the extra: pip install '.[imap]'")

from trio_ambient.integrations.imap import MailSource
from trio_ambient.sources.backoff import Backoff


class ScriptedServer:
    """Message n says "text n". `replies` maps a command's start to its first replies."""

    def __init__(self):
        self.capabilities, self.count, self.search_limit = "IDLE", 2, 10_000
        self.replies, self.commands = {}, []

    def source(self, **options):
        options = {"port": self.port, "tls": False, "existing": True} | options
        return MailSource("127.0.0.1", "ana", "secret", **options)

    def times(self, start):
        return sum(command.startswith(start) for command in self.commands)

    async def serve(self, stream):
        with suppress(trio.BrokenResourceError):
            await stream.send_all(b"* OK hello\r\n")
            line = b""
            async for piece in stream:  # the client sends one line, and waits for its reply
                if not (line := line + piece).endswith(b"\n"):
                    continue
                command, line = line.decode().strip(), b""
                if command != "DONE":
                    tag, command = command.split(" ", 1)
                self.commands.append(command)
                reply = self._reply(command).replace("TAG", tag)
                await stream.send_all(f"{reply}\r\n".encode())

    def _reply(self, command):
        for start, replies in self.replies.items():
            if command.startswith(start) and replies:
                return replies.pop(0)
        match command.split():
            case ["IDLE"]:
                return "+ idling"
            case ["CAPABILITY"]:
                return f"* CAPABILITY IMAP4rev1 {self.capabilities}\r\nTAG OK ."
            case ["EXAMINE", *_]:
                return f"* {self.count} EXISTS\r\n* OK [UIDVALIDITY 1] .\r\nTAG OK ."
            case ["UID", "SEARCH", *_]:
                uids = range(1, self.count + 1)
                for first, last in re.findall(r"(\d+):(\d+)", command):
                    uids = range(int(first), int(last) + 1)
                return f"* SEARCH {' '.join(map(str, uids[-self.search_limit :]))}\r\nTAG OK ."
            case ["UID", "FETCH", uid, *_]:
                return fetched(uid, f"BODY[]<0> {{{7 + len(uid)}}}\r\n\r\ntext {uid}")
        return "TAG OK ."


def fetched(uid, body):
    date = 'INTERNALDATE "01-Jan-2030 00:00:00 +0000"'
    return f"* {uid} FETCH (UID {uid} {date} RFC822.SIZE 8 {body})\r\nTAG OK ."


@pytest.fixture
async def server(nursery, monkeypatch):
    quick = partial(Backoff, first=0.001, longest=0.001)
    monkeypatch.setattr("trio_ambient.integrations.imap.Backoff", quick)
    server = ScriptedServer()
    [listener] = await nursery.start(partial(trio.serve_tcp, server.serve, 0, host="127.0.0.1"))
    server.port = listener.socket.getsockname()[1]
    return server


async def reads_everything(server):
    async with collecting(server.source()) as got:
        await until(lambda: len(got.triggers) >= server.count and server.times("IDLE"))
    return [each["text"] for each in got.payloads] == [f"text {n + 1}" for n in range(server.count)]


@pytest.mark.parametrize(
    ("command", "reply", "times"),
    [
        ("UID FETCH 1", "TAG NO [UNAVAILABLE] later", 15),
        ("UID FETCH", "TAG NO System Error", 15),
        ("LOGIN", "TAG NO [UNAVAILABLE] later", 3),
        ("UID FETCH 1", fetched(1, "BODY[]<0> NIL"), 2),
        ("UID FETCH 1", "TAG OK nothing", 2),
        ("UID FETCH 1", fetched(1, "BODY[] {8}\r\n\r\ntext 1"), 99),
    ],
    ids=["throttled", "failing for all", "busy at login", "nil", "no data", "another spelling"],
)
async def test_a_bad_reply_costs_no_message_its_content(server, command, reply, times):
    server.replies[command] = [reply] * times
    assert await reads_everything(server)


async def test_a_limit_on_searches_hides_no_message(server):
    server.capabilities, server.count, server.search_limit = "IDLE MESSAGELIMIT=3", 8, 3
    assert await reads_everything(server)


async def test_the_client_names_itself_before_it_opens_a_folder(server):
    server.capabilities = "IDLE ID"
    assert await reads_everything(server)
    names = [command.split()[0] for command in server.commands]
    assert names.index("ID") < names.index("EXAMINE")


async def test_news_before_the_answer_to_idle_is_heard(server):
    server.replies["IDLE"] = ["* 0 RECENT\r\n* 2 EXISTS\r\n+ idling"]
    async with collecting(server.source()):
        await until(lambda: server.times("IDLE") == 2)
    assert server.times("LOGIN") == 2  # the check at the start, and the one connection that reads


@pytest.mark.parametrize(
    ("capabilities", "options", "cause"),
    [
        ("LOGINDISABLED AUTH=XOAUTH2", {}, "takes no password"),
        ("IDLE", {"starttls": True, "tls": True}, "does not offer STARTTLS"),
    ],
)
async def test_no_password_goes_where_it_should_not(server, capabilities, options, cause):
    server.capabilities = capabilities
    error = await start_error(server.source(**options))
    assert error.code == "imap.refused" and cause in error.message
    assert set(server.commands) == {"CAPABILITY"}
