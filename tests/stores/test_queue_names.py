"""Two programs whose handlers have the same name do not take each other's runs."""

import sys
from datetime import UTC, datetime, timedelta

import pytest
import trio

from tests.cli.command import service
from tests.queues import result_of, serving
from trio_ambient import AmbientAgent, AmbientError, open_store

PROGRAM = """
import os, trio, trio_ambient as ta

async def handle(trigger):
    print("handled", trigger.payload, flush=True)

async def submit():
    await app.submit("by hand")

app = ta.AmbientAgent.from_handler(handle, store={location!r})
if __name__ == "__main__":
    trio.run(submit)
"""


def handler_of(module):
    async def handle(trigger):
        return module

    handle.__module__ = module
    return handle


async def assert_refused(call):
    with pytest.raises(AmbientError, match=r"that of mailer\.handle.*name='handle'") as raised:
        with trio.fail_after(20):
            await call
    assert raised.value.code == "agent.ambient.queue_in_use"


@pytest.mark.parametrize("has_run", [True, False])
async def test_the_second_program_may_neither_work_nor_submit(location, has_run):
    mailer = AmbientAgent.from_handler(handler_of("mailer"), store=location)
    if has_run:
        async with serving(mailer):
            pass
    handle = await mailer.submit(1)
    refunds = AmbientAgent.from_handler(handler_of("refunds"), store=location)
    await assert_refused(refunds.run())
    await assert_refused(refunds.submit(2))
    moved = AmbientAgent.from_handler(handler_of("mail.send"), store=location, name="handle")
    async with serving(moved):
        assert await result_of(handle) == "mail.send"


async def test_a_name_that_has_long_been_unused_is_free(location):
    async with serving(AmbientAgent.from_handler(handler_of("mailer"), store=location)) as mailer:
        await result_of(await mailer.submit(1))
    async with open_store(location, clock=lambda: datetime.now(UTC) + timedelta(hours=1)) as store:
        async with serving(AmbientAgent.from_handler(handler_of("refunds"), store=store)) as other:
            assert await result_of(await other.submit(2)) == "refunds"


async def test_a_script_is_known_by_its_file_however_it_is_started(tmp_path):
    for name in ("mailer.py", "refunds.py"):
        (tmp_path / name).write_text(PROGRAM.format(location=str(tmp_path / "a.db")))
    async with service(tmp_path / "mailer.py", cwd=tmp_path) as mailer:
        await trio.run_process([sys.executable, tmp_path / "mailer.py"])
        await mailer.line_with("handled by hand")
        command = [sys.executable, "-m", "trio_ambient", "run", tmp_path / "refunds.py"]
        with trio.fail_after(20):
            refunds = await trio.run_process(command, capture_stderr=True, check=False)
    assert b"that of mailer.handle, whose runs refunds.handle" in refunds.stderr
