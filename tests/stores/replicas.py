"""Real worker processes, and senders that remember what was answered 200."""

import json
import random
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import attrs
import trio

from tests.harness import until_totals
from tests.http_client import connect
from trio_ambient import open_store


@asynccontextmanager
async def replica(location, log, **settings):
    """A worker that is listening at `.port`, with its log in `.errors`. Killed on exit."""
    settings = json.dumps({"location": location, "log": str(log), **settings})
    command = [sys.executable, Path(__file__).with_name("worker.py"), settings]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = await trio.lowlevel.open_process(command, **pipes)
    process.errors = b""

    async def collect_errors():
        async for chunk in process.stderr:
            process.errors += chunk

    async with process.stdout, process.stderr, trio.open_nursery() as nursery:
        nursery.start_soon(collect_errors)
        try:
            with trio.fail_after(60):
                process.port = int(await process.stdout.receive_some() or 0)
            yield process
        finally:
            process.kill()
            with trio.move_on_after(10, shield=True):  # leave no zombie
                await process.wait()


@attrs.define
class Senders:
    accepted: list = attrs.Factory(list)
    statuses: Counter = attrs.Factory(Counter)
    sent: int = 0

    async def send_to(self, port, count=2000, pause=0.0, keys=8):
        """Until the count is reached or the receiver dies."""
        with suppress(OSError, trio.BrokenResourceError):
            async with connect(port) as client:
                for _ in range(count):
                    self.sent += 1
                    payload = {"id": f"d{self.sent}", "key": f"k{self.sent % keys}"}
                    if (response := await client.post(json.dumps(payload).encode())) is None:
                        return
                    self.statuses[response.status] += 1
                    if response.status == 200:
                        self.accepted.append(payload["id"])
                    await trio.sleep(pause)


def journal(log, what):
    lines = [json.loads(line) for line in Path(log).read_text().splitlines()]
    return [tuple(rest) for kind, *rest in lines if kind == what]


@attrs.frozen
class KillReport:
    accepted: int
    lost: set
    repeats: int
    repeats_not_in_flight: Counter


async def kill_under_load(location, log, kills, seed):
    chance, senders, in_flight = random.Random(seed), Senders(), Counter()
    for _ in range(kills):
        async with trio.open_nursery() as load, replica(location, log) as worker:
            for _ in range(8):
                load.start_soon(senders.send_to, worker.port, 2000, 0.01)
            await trio.sleep(chance.uniform(0.05, 0.5))
        async with open_store(location) as store:
            held = await store.runs(status="running", limit=10_000)
        in_flight |= {(run.trigger.id, run.attempts): 1 for run in held}
    async with replica(location, log), open_store(location) as store:
        await until_totals(store.queue("q"), 120, pending=0, running=0)
    starts = journal(log, "start")
    last = {trigger_id: attempt for trigger_id, _, attempt in starts}
    earlier = Counter((trigger_id, attempt) for trigger_id, _, attempt in starts) - Counter(
        last.items()
    )
    ended = {trigger_id for trigger_id, *_ in journal(log, "end")}
    lost = set(senders.accepted) - ended
    return KillReport(len(senders.accepted), lost, earlier.total(), earlier - in_flight)
