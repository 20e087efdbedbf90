"""A watch on a store restarts and takes one change, with 100,000 files beside 10,000."""

import tempfile
import time
from functools import partial
from pathlib import Path

import trio

from trio_ambient import AmbientAgent, FileWatchTrigger

from .measure import Ratio, apart, in_turns, scaled


def restart_and_change(count):
    async def run_until_a_change(folder):
        handled = trio.Event()

        async def handle(trigger):
            handled.set()

        source = FileWatchTrigger(folder / "inbox", settle=0)
        ambient = AmbientAgent.from_handler(handle, source, store=folder / "ambient.db")
        async with trio.open_nursery() as nursery:
            await nursery.start(ambient.run)
            await trio.Path(folder, "inbox/0/0").write_text("changed")
            await handled.wait()
            await ambient.drain()

    with tempfile.TemporaryDirectory() as name:
        for number in range(count):
            (subfolder := Path(name, "inbox", str(number // 1000))).mkdir(
                parents=True, exist_ok=True
            )
            (subfolder / str(number)).touch()
        trio.run(run_until_a_change, Path(name))
        began = time.perf_counter()
        trio.run(run_until_a_change, Path(name))
        return {"time": 1000 * (time.perf_counter() - began)}


def run():
    sizes = {"large": scaled(100_000), "small": scaled(10_000)}
    contenders = {name: partial(apart, restart_and_change, size) for name, size in sizes.items()}
    got = in_turns(contenders, by="time")
    yield Ratio(
        "a watch of 100,000 files restarts and takes a change",
        got["large"],
        "10,000 files",
        got["small"],
        15,
        field="time",
        lower_is_better=True,
    )
