import json
import signal
import socket

import pytest

from tests.http_client import post

from .command import command, service

APP = """
import trio, trio_ambient as ta

async def handler(trigger, agent):
    yield f"got {trigger.payload}"
    if trigger.payload == "fail":
        raise ValueError("no \\x1b[2J good")
    if trigger.payload == "hang":
        await trio.sleep_forever()

app = ta.AmbientAgent(None, ta.WebhookTrigger(0, "/hook"), handler=handler)
several = [app, ta.AmbientAgent(None, ta.CronTrigger("0 3 1 1 *"), handler=handler)]
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return tmp_path


def port_in(url):
    return int(url.rpartition(":")[2].removesuffix("/hook"))


async def test_json_lines(folder):
    async with service("app.py:several", "--json", cwd=folder) as running:
        port = port_in(json.loads(await running.line_with('"url"'))["url"])
        assert "-01-01T03:00:00" in json.loads(await running.line_with("next_tick"))["next_tick"]
        await post(port, b'"fail"')
        event = json.loads(await running.line_with('"event"'))["event"]
        outcome = json.loads(await running.line_with('"outcome"'))
        running.process.send_signal(signal.SIGTERM)
        assert json.loads(await running.line_with('"stopped"'))["failed"] == 1
        assert await running.process.wait() == 0
    assert event["content"]["parts"] == [{"text": "got fail"}]
    assert (outcome["outcome"], outcome["error"]) == ("failed", "ValueError: no \x1b[2J good")


async def test_a_sender_s_text_stays_text(folder):
    async with service("app.py", cwd=folder) as running:
        port = port_in(await running.line_with("listening"))
        await post(port, b'"fail"')
        await running.line_with("attempt 1 failed: ValueError")
        await post(port, rb'"\u001b]0;x\u0007\r\ud83d\nforged"')
        assert await running.line_with("forged") == "    forged"
    assert r"got \x1b]0;x\x07\r\ud83d" in running.printed
    assert "\x1b" not in running.printed


async def test_the_first_signal_drains_and_the_second_cancels(folder):
    async with service("app.py", cwd=folder) as running:
        await post(port_in(await running.line_with("listening")), b'"hang"')
        await running.line_with("got hang")
        running.process.send_signal(signal.SIGINT)
        await running.line_with("draining")
        assert running.process.poll() is None
        running.process.send_signal(signal.SIGINT)
        assert await running.process.wait() == 130
        assert b"Traceback" not in await running.process.stdout.receive_some()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "there is no file"),
        ("x = (", "SyntaxError"),
        ("\nundefined", "app.py, line 2: NameError"),
        ("", "must define 'app'"),
        ("app = 7", "not int"),
        ("async def app(): yield", "asynccontextmanager"),
        ("app = ta.AmbientAgent(None, ta.CronTrigger('61 * * * *'))", "61 * * * *"),
        ("app = ta.AmbientAgent(None)", "agent.ambient.no_handler"),
        ("app = ta.AmbientAgent(None, ta.WebhookTrigger(PORT, '/'), handler=print)", "in use"),
    ],
)
async def test_a_mistake_gives_one_line(tmp_path, source, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        if source is not None:
            source = source.replace("PORT", str(taken.getsockname()[1]))
            prefix = "import trio_ambient as ta\n" if "ta." in source else ""
            (tmp_path / "app.py").write_text(prefix + source)
        code, out, errors = await command("run", "app.py", cwd=tmp_path)
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert message in errors
