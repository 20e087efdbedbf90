"""Triggers completed per second behind HTTP: 32 connections, 1 KiB of JSON."""

from contextlib import ExitStack
from functools import partial

from . import measure, servers
from .load import serving
from .measure import ROUNDS, Ratio, in_turns

# Many short turns, because a shared host's speed drifts within a minute.
SECONDS, TURNS = 1, 3 * ROUNDS


def _rate(name, server):
    result = server.load(SECONDS)
    assert not result["refused"], f"{name} refused {result['refused']} requests"
    return result


def run():
    contenders = {
        "no-op handler, Hypercorn": (servers.ours, "hypercorn", False),
        "payload=, Hypercorn": (servers.typed, "hypercorn"),
        "bare Hypercorn": (servers.bare_hypercorn,),
        "Runner, Hypercorn": (servers.ours, "hypercorn", True),
        "google-adk": (servers.google_adk,),
        "Runner, httptools": (servers.ours, "httptools", True),
        "no-op handler, httptools": (servers.ours, "httptools", False),
        "payload=, httptools": (servers.typed, "httptools"),
        "FastAPI, uvloop, queue": (servers.fastapi_queue,),
    }
    plain = [name for name in contenders if name.startswith(("no-op", "Runner"))]
    earlier = {} if measure.baseline is None else {f"earlier {name}": name for name in plain}
    contenders |= {name: contenders[today] for name, today in earlier.items()}
    with ExitStack() as stack:
        turns = {}
        for name, arguments in contenders.items():
            checkout = measure.baseline if name in earlier else None
            server = serving(*arguments, quiet=name == "google-adk", checkout=checkout)
            server = stack.enter_context(server)
            server.load(SECONDS)  # to warm up
            turns[name] = partial(_rate, name, server)
        got = in_turns(turns, TURNS)
    for ours, peer, target in [
        ("no-op handler, Hypercorn", "bare Hypercorn", 0.8),
        ("Runner, Hypercorn", "google-adk", 4.5),
        ("Runner, httptools", "google-adk", 11),
        ("no-op handler, httptools", "FastAPI, uvloop, queue", 1.3),
        ("payload=, Hypercorn", "no-op handler, Hypercorn", 0.8),
        ("payload=, httptools", "no-op handler, httptools", 0.8),
    ]:
        yield Ratio(f"webhook to {ours}", got[ours], peer, got[peer], target)
        work = f"webhook to {ours}: processor time for each"
        yield Ratio(work, got[ours], peer, got[peer], field="cpu", unit="µs", lower_is_better=True)
    for name, today in earlier.items():
        yield Ratio(f"webhook to {today}", got[today], "the baseline", got[name])
