"""Starting the server takes a second or two, so each test asks several things of it."""

import os
import sys
from pathlib import Path

import pytest
import trio

from tests.agents.llm.chat import call
from tests.agents.llm.test_tools import responses
from trio_ambient import AmbientError

pytest.importorskip("mcp", reason="needs the extra: pip install '.[mcp]'")

from trio_ambient.integrations.mcp import open_mcp_tools

COMMAND = [sys.executable, Path(__file__).with_name("mcp_server.py")]


def assert_gone(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_calls_errors_and_cancellation(monkeypatch, mock_clock):
    mock_clock.rate = 1
    monkeypatch.setenv("OUR_SECRET", "1")
    with trio.CancelScope() as scope:
        async with open_mcp_tools(COMMAND, env={"GIVEN": "1"}) as tools:
            assert (tools[0].name, tools[0].description) == ("math_add", "Add two numbers.")
            assert tools[0].parameters["required"] == ["a", "b"]
            calls = (
                call("math_add", a=1, b=2),
                call("math_add", a=1),
                call("refuse"),
                call("picture"),
            )
            total, bad, refused, picture = await responses(tools, *calls)
            assert total == {"result": 3}
            assert "Field required" in bad["error"] and "not today" in refused["error"]
            assert picture == {"result": "a cat\n[image content, which cannot be shown]"}

            with trio.move_on_after(0.3):
                await responses(tools, call("hang"))
            with trio.fail_after(5):
                while not (status := (await responses(tools, call("status")))[0])["cancelled"]:
                    await trio.lowlevel.checkpoint()
            assert "GIVEN" in status["env"] and "OUR_SECRET" not in status["env"]

            async def a_minute_passes():
                await trio.sleep(0.1)
                mock_clock.jump(60)

            async with trio.open_nursery() as nursery:
                nursery.start_soon(a_minute_passes)
                [late] = await responses(tools, call("hang"))
            assert "did not answer in 60.0 s" in late["error"]

            scope.relative_deadline = 0.1
            await responses(tools, call("hang"))
    assert scope.cancelled_caught
    assert_gone(status["pid"])


async def test_a_dead_server_is_started_again_and_the_bodys_error_is_unwrapped():
    with pytest.raises(KeyError):
        async with open_mcp_tools(COMMAND, only=["crash", "status"], prefix="x_") as tools:
            assert [tool.name for tool in tools] == ["x_crash", "x_status"]
            [crashed] = await responses(tools, call("x_crash"))
            assert "closed" in crashed["error"]
            one, other = await responses(tools, call("x_status"), call("x_status"))
            assert one["pid"] == other["pid"]
            raise KeyError
    assert_gone(one["pid"])


async def test_an_unknown_tool_is_named():
    with pytest.raises(AmbientError, match=r"no tools \['ghost'\], only \['math.add'"):
        async with open_mcp_tools(COMMAND, only=["ghost"]):
            pass


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(None, "FileNotFoundError"), ("pass", "closed"), ("import sys; sys.stdin.read()", "TooSlow")],
)
async def test_a_server_that_does_not_start(tmp_path, arguments, cause):
    command = [sys.executable, "-c", arguments] if arguments else [tmp_path / "missing"]
    with pytest.raises(AmbientError, match=rf"{cause}.*\[mcp.start_failed"):
        async with open_mcp_tools(command, timeout=0.3 if cause == "TooSlow" else 30):
            pass
