"""One source on a store, in a process that stops: `python -m tests.sources.worker SETTINGS`."""

import json
import os
import signal
import sys
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import trio

import trio_ambient as ta
from trio_ambient.sources.cron import alarm, ticker

FIRST_DAY = datetime(2030, 1, 1, tzinfo=UTC)


class FileClock:
    """Runs from noon of a day that the test sets, in every process."""

    def __init__(self, folder):
        self._file, self._settings = Path(folder, "clock"), {}

    def set(self, **settings):
        self._settings |= settings
        (draft := self._file.with_suffix(".draft")).write_text(json.dumps(self._settings))
        draft.replace(self._file)

    def __call__(self):
        found = json.loads(self._file.read_text())
        return FIRST_DAY + timedelta(found["days"] + 0.5, time.time() - found["since"])


async def ignore(trigger):
    pass


def make_source(kind, clock, arguments):
    async def numbers():  # newest first, as feeds are
        return range(int(await trio.Path(arguments["feed"]).read_text()), 0, -1)

    async def since(last):
        new = [number for number in await numbers() if number > (last or 0)]
        return new, max(new, default=last)

    async def everything(cursor):
        return [ta.TriggerEvent("feed", n, id=str(n)) for n in await numbers()], None

    match kind:
        case "Files":
            return ta.FileWatchTrigger(arguments["path"], settle=0, existing=True)
        case "PollWithCursor" | "PollWithIds":
            return ta.PollSource("feed", everything if "Ids" in kind else since, every=0.02)
        case "Cron":
            return ta.CronTrigger("@daily", missed_tick_policy="all", clock=clock)
        case "Webhook":
            return ta.WebhookTrigger(arguments["port"], "/hook", id_header="id")
        case "Redis":
            from trio_ambient.integrations.redis import RedisStreamSource

            return RedisStreamSource(**arguments, group="workers", reclaim_after=0.2)
        case "Mail":
            from trio_ambient.integrations.imap import MailSource

            return MailSource("127.0.0.1", **arguments, tls=False)


async def main(folder, location, kind, arguments, stop, at):
    clock, delivered = FileClock(folder), []
    alarm.READ_CLOCK_SECONDS = ticker._LONGEST_SLEEP = 0.02  # the test's clock jumps by days
    source = make_source(kind, clock, arguments)
    source_class = ticker.Ticker if source is None else type(source)
    run = source_class.run

    async def run_until_the_stop(self, deliver, **options):
        async def deliver_or_stop(trigger, **options):
            delivered.append(trigger)
            is_last = len(delivered) == at
            if is_last and stop == "kill before":
                os.kill(os.getpid(), signal.SIGKILL)
            handle = await deliver(trigger, **options)
            if is_last and stop == "kill after":
                os.kill(os.getpid(), signal.SIGKILL)
            if is_last:
                ambient.request_drain()
            return handle

        await run(self, deliver_or_stop, **options)

    source_class.run = run_until_the_stop
    async with ta.open_store(location, clock=clock) as store, trio.open_nursery() as nursery:
        queue = store.queue("q", lease=1)
        ambient = ta.AmbientAgent.from_handler(ignore, source or (), store=store, queue=queue)
        if source is None:
            await ambient.schedules.add("daily", "@daily", missed_tick_policy="all")
        with trio.open_signal_receiver(signal.SIGTERM) as signals:
            await nursery.start(ambient.run)
            print("started", flush=True)
            if stop == "drain on a signal":
                await anext(signals)
                ambient.request_drain()


if __name__ == "__main__":
    trio.run(partial(main, **json.loads(sys.argv[1])))
