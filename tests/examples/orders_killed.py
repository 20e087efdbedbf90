"""Runs docs/examples/orders.py on one order: `orders_killed.py ships|cancelled [MOMENT]`.

It kills itself at that moment. moments.txt lists every moment that it came to.
"""

import os
import re
import signal
import sys
from pathlib import Path

import trio

import trio_ambient as ta
from docs.examples import orders as example

ORDER = {"id": 7, "email": "ana@example.com", "items": ["tea", "pot"]}


def reach(moment):
    with Path("moments.txt").open("a") as moments:
        print(moment, file=moments)
    if [moment] == sys.argv[2:]:
        os.kill(os.getpid(), signal.SIGKILL)


def watch_entries(method):
    async def watched(run, name, *args, **options):
        label = f"{name} {args[1]}" if name == "reserve" else name
        reach(f"before {label}")
        value = await original(run, name, *args, **options)
        reach(f"after {label}")
        return value

    original = getattr(ta.Run, method)
    setattr(ta.Run, method, watched)


def watch_effect(function, label):
    """Its moment is the worst one: the outside world has acted, and the journal does not know."""

    async def watched(argument, **options):
        value = await original(argument, **options)
        reach(f"in {label(argument)}")
        return value

    original = getattr(example, function)
    setattr(example, function, watched)


async def main(ending):
    async with trio.open_nursery() as nursery:
        for ambient in example.app:
            await nursery.start(ambient.run)
        handle = await example.orders.submit(ORDER)
        while "waiting" not in [s.status for s in await handle.steps() if s.kind == "signal"]:  # noqa: ASYNC110
            await trio.sleep(0.01)
        reach("in shipped 7")
        if ending == "ships":
            await example.orders.signal("shipped 7")
        else:
            await handle.cancel()
        while (await handle.record()).finished_at is None:  # noqa: ASYNC110
            await trio.sleep(0.01)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    for method in ("step", "call", "wait_for"):
        watch_entries(method)
    watch_effect("request", lambda action: re.sub("(charge|refund) .*", r"\1", action))
    watch_effect("send_mail", lambda address: "mail")
    trio.run(main, sys.argv[1])
