"""The command, as a real process."""

import os
import subprocess
import sys
from contextlib import asynccontextmanager

import trio

COMMAND = [sys.executable, "-m", "trio_ambient"]


async def command(*arguments, **options):
    arguments = [*COMMAND, *map(str, arguments)]
    with trio.fail_after(60):
        done = await trio.run_process(
            arguments, capture_stdout=True, capture_stderr=True, check=False, **options
        )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


class Service:
    def __init__(self, process):
        self.process, self.printed = process, ""

    async def line_with(self, text):
        with trio.fail_after(30):
            while True:
                for line in self.printed.split("\n")[:-1]:
                    if text in line:
                        return line
                chunk = await self.process.stdout.receive_some()
                assert chunk, f"it ended without {text!r}, after:\n{self.printed}"
                self.printed += chunk.decode()


@asynccontextmanager
async def service(*arguments, cwd, **environment):
    process = await trio.lowlevel.open_process(
        [*COMMAND, "run", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    async with process.stdout:
        try:
            yield Service(process)
        finally:
            process.kill()
            with trio.move_on_after(10, shield=True):  # leave no zombie
                await process.wait()
