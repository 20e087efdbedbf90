"""Unusual servers, and servers over HTTP."""

import json
import os
import signal
import socket
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trio

from tests.agents.llm.chat import call
from tests.agents.llm.test_tools import responses
from tests.harness import until
from trio_ambient import AmbientError

from . import odd_mcp_server
from .test_mcp import COMMAND, open_mcp_tools

ODD = [sys.executable, odd_mcp_server.__file__]


def text(words):
    return [{"type": "text", "text": words}]


async def test_names_schemas_and_pages():
    async with open_mcp_tools(ODD) as tools:
        assert [tool.name for tool in tools][1::2] == ["files_read", "pid"]
        assert tools[0].parameters == {"type": "object", "properties": {}}
        got = await responses(tools, *(call(tool.name) for tool in tools[:3]))
    assert [each["result"] for each in got] == ["files.read", "files_read", "files/read"]


async def test_rules_that_no_provider_is_sent_are_still_checked():
    async with open_mcp_tools(ODD) as tools:
        [got] = await responses(tools, call("echo", forbidden=1))
    assert got["error"].startswith("bad arguments")


async def test_no_result_or_error_arrives_empty():
    cases = [
        ({"content": text("a page"), "structuredContent": {}}, {"result": "a page"}),
        ({"content": [], "structuredContent": {"n": 0}}, {"n": 0}),
        ({"content": text("caf<bad byte>")}, {"result": "caf\ufffd"}),
        (
            {"content": text("failed"), "isError": True, "structuredContent": {"why": "quota"}},
            {"error": 'failed\n{"why": "quota"}'},
        ),
        (
            {"content": [], "isError": True},
            {"error": "the tool failed, and its server did not say why"},
        ),
    ]
    async with open_mcp_tools(ODD) as tools:
        got = await responses(tools, *(call("echo", **result) for result, _ in cases))
    assert got == [expected for _, expected in cases]


def is_gone(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


async def test_the_first_call_after_an_idle_death_works():
    async with open_mcp_tools(ODD) as tools:
        pid = int((await responses(tools, call("pid")))[0]["result"])
        os.kill(pid, signal.SIGKILL)
        await until(lambda: is_gone(pid))
        assert int((await responses(tools, call("pid")))[0]["result"]) != pid


async def test_arguments_that_cannot_be_encoded_fail_only_their_call():
    async with open_mcp_tools(ODD, timeout=10) as tools:
        assert "surrogate" in (await responses(tools, call("echo", word="\ud83d")))[0]["error"]
        assert "result" in (await responses(tools, call("pid")))[0]


# When the server answers with a stream, as it may if it is slow, the SDK leaves that unfinished.
@pytest.mark.filterwarnings("ignore:Async generator 'http.* was garbage collected:ResourceWarning")
async def test_a_real_server_over_http(nursery):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [*COMMAND, str(listener.fileno())]
        await nursery.start(partial(trio.run_process, command, pass_fds=[listener.fileno()]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    async with open_mcp_tools(url, only=["math.add", "refuse", "hang"]) as tools:
        with trio.move_on_after(0.2) as waited:
            await responses(tools, call("hang"))
        total, refused = await responses(tools, call("math_add", a=1, b=2), call("refuse"))
    assert waited.cancelled_caught and total == {"result": 3} and "not today" in refused["error"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (token := self.headers["Authorization"]) != "Bearer right-token":
            error = {"code": -32001, "message": f"{token} is wrong"}
            self.reply(401, json.dumps({"jsonrpc": "2.0", "id": None, "error": error}).encode())
        elif self.headers["Mcp-Session-Id"] not in (None, self.server.session):
            self.reply(404)
        elif "id" not in message:
            self.reply(202)
        elif not self.server.is_down:
            self.server.calls += message["method"] == "tools/call"
            self.reply(200, odd_mcp_server.reply_to(message), message["method"] == "initialize")

    def reply(self, status, body=b"", starts_session=False):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        if starts_session:
            self.send_header("Mcp-Session-Id", self.server.session)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def http():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.session, server.is_down, server.calls = "first", False, 0
        server.url = f"http://127.0.0.1:{server.server_port}/mcp?key=in-the-url"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


async def test_an_outage_fails_one_call_and_a_restart_none(http):
    async with open_mcp_tools(
        url=http.url, headers={"Authorization": "Bearer right-token"}
    ) as tools:
        http.is_down = True
        assert "error" in (await responses(tools, call("files_read")))[0]
        http.is_down, http.session = False, "second"
        assert await responses(tools, call("files_read")) == [{"result": "files_read"}]
    assert http.calls == 1


async def test_a_refusal_shows_neither_the_token_nor_the_url(http):
    with pytest.raises(AmbientError, match=r"is wrong.*\[mcp.start_failed") as caught:
        async with open_mcp_tools(http.url, headers={"Authorization": "Bearer wrong-token"}):
            pass
    shown = repr([caught.value, caught.value.__cause__])
    assert "wrong-token" not in shown and "in-the-url" not in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a command or a url"),
        ({"command": "python server.py"}, "command is a list"),
        ({"command": ODD, "headers": {}}, "a command takes env"),
        ({"url": "http://127.0.0.1", "env": {}}, "takes headers"),
        ({"url": "http://127.0.0.1", "headers": {"A": "b\n"}}, "header 'A' needs"),
    ],
)
async def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        async with open_mcp_tools(**arguments):
            pass
