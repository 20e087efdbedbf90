"""Runs each contender in a fresh process, in turns, and keeps the median."""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import attrs

ROUNDS = int(os.environ.get("ROUNDS", "3"))
ROOT = Path(__file__).parents[1]


@attrs.frozen
class Ratio:
    """Our rate over the peer's. Each side has `rate`, and may have `p50`, `p99` and `peak`."""

    work: str
    ours: dict
    against: str
    peer: dict
    target: float | None = None

    @property
    def value(self):
        return self.ours["rate"] / self.peer["rate"]


@attrs.frozen
class Figure:
    what: str
    value: str


def memory(field="VmRSS"):
    """This process's resident megabytes; with VmHWM, its peak."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def percentiles(seconds):
    ordered = sorted(seconds)
    return {f"p{n}": 1000 * ordered[len(ordered) * n // 100] for n in (50, 99)}


def command_for(fn, *arguments):
    return [sys.executable, "-m", __spec__.name, fn.__module__, fn.__name__, json.dumps(arguments)]


def apart(fn, *arguments):
    """`fn(*arguments)` in a process of its own, which adds its peak memory to the result."""
    done = subprocess.run(
        command_for(fn, *arguments), cwd=ROOT, stdout=subprocess.PIPE, check=True, timeout=900
    )
    return json.loads(done.stdout.splitlines()[-1])


def in_turns(contenders, count=ROUNDS):
    """`contenders` maps names to functions. Each gets its median round, by rate."""
    rounds = [{name: fn() for name, fn in contenders.items()} for _ in range(count)]
    results = {}
    for name in contenders:
        ordered = sorted((each[name] for each in rounds), key=lambda result: result["rate"])
        results[name] = ordered[len(ordered) // 2]
        print(f"  {name}:", *(f"{each['rate']:,.0f}" for each in ordered), file=sys.stderr)
    return results


if __name__ == "__main__":
    module, name, arguments = sys.argv[1:]
    result = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    print(json.dumps(result | {"peak": memory("VmHWM")}), flush=True)
