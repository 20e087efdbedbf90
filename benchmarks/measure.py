"""Runs each contender in a fresh process, in turns, and keeps the median."""

import importlib
import json
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import attrs

ROUNDS = int(os.environ.get("ROUNDS", "3"))
SCALE = float(os.environ.get("SCALE", "1"))  # below 1, only to see that a benchmark works
ROOT = Path(__file__).parents[1]

baseline = None  # a checkout of an earlier version, from `--baseline`


@attrs.frozen
class Ratio:
    """Our `field` over the peer's. Each side has it, and may have `p50`, `p99` and `peak`.

    Where lower is better, `target` is the most that the ratio may be.
    """

    work: str
    ours: dict
    against: str
    peer: dict
    target: float | None = None
    field: str = attrs.field(default="rate", kw_only=True)
    unit: str = attrs.field(default="ms", kw_only=True)  # of any field but the rate
    lower_is_better: bool = attrs.field(default=False, kw_only=True)

    def median(self, side):
        return statistics.median_high(turn[self.field] for turn in side.get("turns", [side]))

    @property
    def value(self):
        return self.median(self.ours) / self.median(self.peer)

    @property
    def spread(self):
        """The least and the greatest ratio within one turn, if there were several turns."""
        pairs = zip(self.ours.get("turns", ()), self.peer.get("turns", ()), strict=False)
        ratios = [ours[self.field] / peer[self.field] for ours, peer in pairs]
        return (min(ratios), max(ratios)) if len(ratios) > 1 else None

    @property
    def is_missed(self):
        if self.target is None:
            return False
        return self.value > self.target if self.lower_is_better else self.value < self.target


@attrs.frozen
class Figure:
    what: str
    value: str


def scaled(count):
    return max(1, round(count * SCALE))


def memory(field="VmRSS"):
    """This process's resident megabytes; with VmHWM, its peak."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def percentiles(seconds):
    ordered = sorted(seconds)
    return {f"p{n}": 1000 * ordered[len(ordered) * n // 100] for n in (50, 99)}


def command_for(fn, *arguments):
    return [sys.executable, "-m", __spec__.name, fn.__module__, fn.__name__, json.dumps(arguments)]


def environment_for(checkout):
    return os.environ | {"BENCHMARK_CHECKOUT": str(checkout or ROOT)}


def apart(fn, *arguments, checkout=None):
    """`fn(*arguments)` in a process of its own, which adds its peak memory to the result.

    With `checkout`, that process takes the library from there.
    """
    done = subprocess.run(
        command_for(fn, *arguments),
        cwd=ROOT,
        env=environment_for(checkout),
        stdout=subprocess.PIPE,
        check=True,
        timeout=300 * max(3, ROUNDS),
    )
    return json.loads(done.stdout.splitlines()[-1])


def in_turns(contenders, count=ROUNDS, by="rate"):
    """`contenders` maps names to functions. Each gets its median round, with all in `turns`."""
    rounds = [{name: fn() for name, fn in contenders.items()} for _ in range(count)]
    results = {}
    for name in contenders:
        turns = [each[name] for each in rounds]
        ordered = sorted(turns, key=lambda result: result[by])
        results[name] = ordered[len(ordered) // 2] | {"turns": turns}
        print(f"  {name}:", *(number(each[by]) for each in ordered), file=sys.stderr)
    return results


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


if __name__ == "__main__":
    module, name, arguments = sys.argv[1:]
    # This package is imported already, so only the library comes from the checkout.
    sys.path.insert(0, os.environ.get("BENCHMARK_CHECKOUT", str(ROOT)))
    result = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    print(json.dumps(result | {"peak": memory("VmHWM")}), flush=True)
