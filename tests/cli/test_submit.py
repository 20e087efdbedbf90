import json
import shutil
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner

from trio_ambient.cli import main

from .command import command, service

APP = """
import trio, trio_ambient as ta

class Unspeakable(Exception):
    def __str__(self):
        return self.never_set

async def double(trigger):
    if trigger.payload == "unspeakable":
        raise Unspeakable
    return trigger.payload * 2

async def stubborn(trigger):
    try:
        yield "holding on"
        await trio.sleep_forever()
    finally:
        print("cleaning up", flush=True)
        with trio.move_on_after(30, shield=True):
            while not await trio.Path("release").exists():
                await trio.sleep(0.01)

async def first(trigger):
    yield "working"
    while handing[0].status != "draining":
        await trio.sleep(0.01)
    await trio.sleep(0.1)
    await handing[1].submit("handed over")

def once(payload):
    send, receive = trio.open_memory_channel(1)
    send.send_nowait(payload)
    return ta.ChannelSource("once", receive)

app = ta.AmbientAgent.from_handler(double, store="ambient.db")
holding = ta.AmbientAgent.from_handler(stubborn, once(1))
handing = [ta.AmbientAgent.from_handler(first, once(1)), ta.AmbientAgent.from_handler(double)]
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return tmp_path


@pytest.fixture
def ask(tmp_path):
    store = shutil.copy(Path(__file__).parents[1] / "stores/fixtures/version-1.db", tmp_path)

    def ask(*arguments, code=0, **options):
        result = CliRunner().invoke(main, [*arguments, "--store", store], **options)
        assert result.exit_code == code, result.output
        return result.stderr if code else result.stdout

    return ask


def test_submit_show_and_cancel_take_ids(ask):
    submit = ("submit", "q", '{"a": "\\u001b[2J"}', "--id", "1")
    run = ask(*submit, "--delay", "60").strip()
    assert json.loads(ask(*submit, "--json")) == {"run": run}
    shown = ask("show", run)
    assert "waiting_for: put off until" in shown
    assert "session_id" not in shown and "\x1b" not in shown
    assert "session_id: a" in ask("show", "1")
    [ahead] = [
        each for each in map(json.loads, ask("runs", "--json").splitlines()) if each["number"] == 3
    ]
    assert f"in line behind run {ahead['id']}" in ask("runs")
    assert "there is no run 'e-0'" in ask("cancel", run, "e-0", code=1)
    assert ask("cancel", run, "1").splitlines()[0] == f"run {run} cancelled"
    assert json.loads(ask("cancel", run, "--json")) == {"run": run, "cancelled": False}


def test_a_payload_from_standard_input_may_have_a_byte_order_mark(ask):
    run = ask("submit", "q", "-", input='\ufeff{"a": "é"}\r\n'.encode()).strip()
    assert json.loads(ask("show", run, "--json"))["trigger"]["payload"] == {"a": "é"}


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["hello"], 2, "not JSON"),
        (["NaN"], 2, "not JSON"),
        (["1", "--at", "soon"], 2, "--at"),
        (["1", "--delay", "-1"], 1, "delay"),
    ],
)
def test_mistakes_are_named(ask, arguments, code, message):
    assert message in ask("submit", "q", *arguments, code=code)


async def test_submit_waits_for_a_worker_s_result(folder):
    async with service("app.py", cwd=folder) as running:
        await running.line_with("waiting for queued triggers")
        failed = await command("submit", "double", '"unspeakable"', "--wait", cwd=folder)
        assert (failed[0], "run.dead" in failed[2]) == (1, True)
        await running.line_with("failed: Unspeakable")
        assert (await command("submit", "double", "[1]", "--wait", cwd=folder))[:2] == (
            0,
            "[1, 1]\n",
        )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_third_signal_does_not_change_the_exit_code(folder, number):
    async with service("app.py:holding", cwd=folder) as running:
        for printed in ("holding on", "draining", "cleaning up"):
            await running.line_with(printed)
            running.process.send_signal(number)
        (folder / "release").touch()
        assert await running.process.wait() == 130


async def test_work_handed_to_another_agent_survives_sigterm(folder):
    async with service("app.py:handing", cwd=folder) as running:
        await running.line_with("working")
        running.process.send_signal(signal.SIGTERM)
        await running.line_with("handed overhanded over")
        assert await running.process.wait() == 0
