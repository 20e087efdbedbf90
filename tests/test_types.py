"""What a user's `mypy --strict` accepts and catches."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
from dataclasses import dataclass
from datetime import timedelta

import trio_ambient as ta

@dataclass
class Order:
    id: int

@dataclass
class Refund:
    amount: int

async def order(trigger: ta.TriggerEvent[Order]) -> int:
    return trigger.payload.id

async def either(trigger: ta.TriggerEvent[Order | Refund]) -> None: ...
async def batch(triggers: tuple[ta.TriggerEvent[Order], ...]) -> None: ...

async def untyped(trigger: ta.TriggerEvent, handle: ta.RunHandle | None = None) -> None:
    trigger.payload["anything"]

ta.AmbientAgent.from_handler(order, payload=Order, retry=ta.Retry(2, timedelta(seconds=1)))
ta.AmbientAgent.from_handler(either, payload=Order | Refund, timeout=timedelta(seconds=1))
ta.AmbientAgent.from_handler(either, payload=Order)
ta.AmbientAgent.from_handler(batch, payload=Order, batch=ta.Batch(quiet=timedelta(seconds=1)))
ta.AmbientAgent.from_handler(untyped)
ta.AmbientAgent.from_handler(untyped, payload=Order)
ta.AmbientAgent.from_handler(order, payload=Refund)  # wrong
ta.AmbientAgent.from_handler(order, payload=Order | Refund)  # wrong
ta.AmbientAgent.from_handler(batch, payload=Refund)  # wrong

async def follow(handle: ta.RunHandle[Order]) -> bool:
    (await handle.result()).id
    (await handle.result()).amount  # wrong
    if (await handle.record()).status == "dead":
        return True
    return (await handle.record()).status == "failed"  # wrong
"""


def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    pytest.importorskip("mypy")
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", str(program)]
    command += ["--follow-imports=silent", f"--cache-dir={tmp_path}"]
    root = Path(__file__).parents[1]
    report = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False).stdout
    found = {int(line) for line in re.findall(r"program\.py:(\d+): error", report)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, report
