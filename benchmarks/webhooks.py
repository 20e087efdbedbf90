"""Triggers completed per second behind HTTP: 32 connections, 1 KiB of JSON."""

from functools import partial

from . import servers
from .load import serving
from .measure import Ratio, in_turns

WARM_UP, SECONDS = 2, 5


def _rate(fn, *arguments):
    with serving(fn, *arguments, quiet=fn is servers.google_adk) as server:
        server.load(WARM_UP)
        result = server.load(SECONDS)
    assert not result["refused"], f"{fn.__name__} refused {result['refused']} requests"
    return result


def run():
    contenders = {
        "no-op handler, Hypercorn": (servers.ours, "hypercorn", False),
        "bare Hypercorn": (servers.bare_hypercorn,),
        "Runner, Hypercorn": (servers.ours, "hypercorn", True),
        "google-adk": (servers.google_adk,),
        "Runner, httptools": (servers.ours, "httptools", True),
        "no-op handler, httptools": (servers.ours, "httptools", False),
        "FastAPI, uvloop, queue": (servers.fastapi_queue,),
    }
    got = in_turns({name: partial(_rate, *server) for name, server in contenders.items()})
    for ours, peer, target in [
        ("no-op handler, Hypercorn", "bare Hypercorn", 0.8),
        ("Runner, Hypercorn", "google-adk", 3),
        ("Runner, httptools", "google-adk", 15),
        ("no-op handler, httptools", "FastAPI, uvloop, queue", 1.5),
    ]:
        yield Ratio(f"webhook to {ours}", got[ours], peer, got[peer], target)
