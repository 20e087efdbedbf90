"""Resident memory over a million triggers, keys and webhooks, and under overload."""

import trio

from trio_ambient import AmbientAgent, WhenBusy

from . import servers
from .load import serving
from .measure import Figure, apart, memory, scaled
from .workload import Flood

EARLY, LATE = scaled(100_000), scaled(1_000_000)


def dispatching(keyed):
    seen = {}

    async def handler(trigger, agent):
        if trigger.payload + 1 in (EARLY, LATE):
            seen[str(trigger.payload + 1)] = memory()

    options = {
        "key": lambda trigger: trigger.payload,
        "when_busy": WhenBusy.REPLACE,
        "debounce": 1e-4,
    }
    trio.run(AmbientAgent(None, Flood(LATE), handler=handler, **(options if keyed else {})).run)
    return seen


def _load_until(server, completed):
    for _ in range(600):
        if (report := server.load(2))["completed"] >= completed:
            return report
    raise RuntimeError("the server is too slow to measure")


def run():
    for what, keyed in [("triggers", False), ("distinct keys, with debounce", True)]:
        got = apart(dispatching, keyed)
        early, late = got[str(EARLY)], got[str(LATE)]
        yield Figure(f"memory at 100,000 and 1,000,000 {what}", f"{early:.1f} and {late:.1f} MB")

    with serving(servers.ours, "httptools", True) as server:
        early, late = (_load_until(server, count)["now"] for count in (EARLY, LATE))
    what = "memory at 100,000 and 1,000,000 webhooks to a Runner, httptools"
    yield Figure(what, f"{early:.1f} and {late:.1f} MB")

    # Four slots of 0.2 s complete 20 a second; 480 senders that each wait 2 s offer over 200.
    with serving(servers.ours, "hypercorn", False, 0.2, quiet=True) as server:
        first, _, last = (server.load(max(5, scaled(20)), connections=480) for _ in range(3))
    overload = last["replies"] / (last["replies"] - last["refused"])
    what = f"memory after 20 and 60 s of {overload:.0f} times overload, Hypercorn"
    yield Figure(what, f"{first['now']:.1f} and {last['now']:.1f} MB")
