import argparse
import importlib
import sys
from pathlib import Path

from . import measure
from .report import tables, write_chart

NAMES = [
    "dispatch",
    "webhooks",
    "latency",
    "events",
    "turns",
    "durable",
    "steps",
    "journal",
    "wakeup",
    "client",
    "sqlite",
    "postgres",
    "tenants",
    "backlog",
    "approvals",
    "console",
    "cancellation",
    "cron",
    "files",
    "footprint",
    "soak",
]

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument(
    "names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; default all"
)
parser.add_argument("--chart", default="benchmarks.png", help="where to write the chart")
parser.add_argument(
    "--baseline", type=Path, metavar="PATH", help="a checkout of an earlier version to compare with"
)
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(NAMES):
    parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")
if arguments.baseline is not None:
    if not (arguments.baseline / "trio_ambient/__init__.py").is_file():
        parser.error(f"{arguments.baseline} is not a checkout of trio_ambient")
    measure.baseline = arguments.baseline.resolve()

results = []
try:
    for name in arguments.names or NAMES:
        print(name, file=sys.stderr)
        results.extend(importlib.import_module(f"benchmarks.{name}").run())
finally:
    if measure.SCALE != 1:
        print(f"SCALE is {measure.SCALE:g}: the sizes are not those that the rows name.\n")
    print(tables(results))
write_chart(results, arguments.chart)
