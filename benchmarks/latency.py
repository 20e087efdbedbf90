"""From request to handler, while both servers get half of the most that FastAPI can take."""

import statistics
from functools import partial

from . import servers
from .load import serving
from .measure import ROUNDS, SCALE, Figure, Ratio, in_turns

SECONDS, TURNS = 2, 3 * ROUNDS
PEER = "FastAPI, uvloop, queue"


def run():
    with serving(servers.ours, "httptools", False) as ours, serving(servers.fastapi_queue) as peer:
        for server in (ours, peer):
            server.load(1)  # to warm up
        rate = SCALE * statistics.median(peer.load(SECONDS)["rate"] for _ in range(ROUNDS)) / 2
        turns = {
            name: partial(server.load_at, rate, SECONDS)
            for name, server in [("ours", ours), (PEER, peer)]
        }
        got = in_turns(turns, TURNS, "p50")
    for field in ("p50", "p99"):
        work = f"request to handler at {rate:,.0f} a second, httptools: {field}"
        yield Ratio(work, got["ours"], PEER, got[PEER], 1, field=field, lower_is_better=True)
    for name, result in got.items():  # a p99 is bad if the server stood still for 1% of a turn
        turns = sorted(result["turns"], key=lambda turn: turn["p99"])
        for label, turn in [("best", turns[0]), ("worst", turns[-1])]:
            yield Figure(
                f"{name}: the turn with the {label} p99",
                f"{turn['p99']:.2f} ms; longest garbage collection {1000 * turn['longest_gc']:.1f} "
                f"ms; kept off its core for {1000 * turn['kept_waiting']:.0f} ms",
            )
