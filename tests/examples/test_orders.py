"""The order pipeline, killed by SIGKILL before, in and after each of its entries."""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from shutil import copytree

import pytest
import trio

import trio_ambient as ta
from docs.examples import orders as example
from tests.cli.command import command, service
from tests.queues import eventually, serving
from trio_ambient.client import Client
from trio_ambient.testing import MockWallClock

from .orders_killed import ORDER

ROOT = Path(__file__).parents[2]
STEPS = ["charge", "reserve tea", "reserve pot", "shipped 7", "mail"]
MOMENTS = [
    *(f"{when} {step}" for step in STEPS for when in ("before", "in", "after")),
    *(f"{when} pack {n}" for n in (0, 1) for when in ("before", "after")),
]
MOMENTS_OF_UNDO = ["in release tea", "in release pot", "in refund"]
DONE = {"charge order 7": 1, "reserve tea": 1, "reserve pot": 1}


async def run_until(folder, ending, *moment):
    folder.mkdir()
    with trio.fail_after(60):
        done = await trio.run_process(
            [sys.executable, "-m", "tests.examples.orders_killed", ending, *moment],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            check=False,
        )
    assert done.returncode == (-signal.SIGKILL if moment else 0)
    return set(lines_of(folder / "moments.txt"))


def lines_of(file):
    return file.read_text().splitlines() if file.exists() else []


def ledger_in(folder):
    """What the outside world has done, by idempotency key."""
    return {file.name: file.read_text() for file in folder.glob("ledger/*")}


def undoing_of(ledger):
    """What it takes to reverse each charge and each reservation."""
    return {
        action: f"refund {key}" if "charge" in action else action.replace("reserve", "release")
        for key, action in ledger.items()
        if action in DONE
    }


@asynccontextmanager
async def successor(folder, monkeypatch):
    """The example's handlers, a minute later, so that the dead worker's leases have run out."""
    monkeypatch.chdir(folder)
    clock = MockWallClock(datetime.now(UTC) + timedelta(minutes=1))
    async with ta.open_store("ambient.db", clock=clock) as store, trio.open_nursery() as nursery:
        orders = ta.AmbientAgent.from_handler(
            example.fulfil, store=store, name="orders", payload=example.Order
        )
        warehouse = ta.AmbientAgent.from_handler(example.pack, store=store, name="warehouse")
        monkeypatch.setattr(example, "warehouse", warehouse)
        await nursery.start(orders.run)
        await nursery.start(warehouse.run)
        [order] = (await orders.inspector.find_runs()).runs
        with trio.fail_after(60):
            yield orders, orders.handle(order.id), warehouse
        nursery.cancel_scope.cancel()


async def cancel_with_no_worker(folder):
    async with ta.open_store(folder / "ambient.db") as store:
        [order] = (await store.find_runs(queue="orders")).runs

    def cancel():
        with Client(folder / "ambient.db") as client:
            return client.cancel(order.id)

    assert await trio.to_thread.run_sync(cancel)


async def assert_cancelled(handle, warehouse):
    with pytest.raises(ta.AmbientError) as raised:
        await handle.result()
    assert raised.value.code == "run.cancelled"
    children = (await warehouse.inspector.find_runs(parent_id=handle.id)).runs
    assert {child.status for child in children} <= {"cancelled"}
    return await handle.record()


async def test_no_moment_is_left_out(tmp_path):
    assert await run_until(tmp_path / "a", "ships") == set(MOMENTS)
    assert await run_until(tmp_path / "b", "cancelled") - set(MOMENTS) == set(MOMENTS_OF_UNDO)


@pytest.mark.parametrize("moment", MOMENTS)
async def test_a_killed_order_carries_on_or_is_undone(moment, tmp_path, monkeypatch, capsys):
    ships, cancelled = tmp_path / "ships", tmp_path / "cancelled"
    passed = await run_until(ships, "ships", moment)
    copytree(ships, cancelled)

    async with successor(ships, monkeypatch) as (orders, handle, _):
        await orders.signal("shipped 7")
        receipt = await handle.result()
    assert Counter(ledger_in(ships).values()) == DONE
    assert ledger_in(ships)[receipt.payment_id] == "charge order 7"
    assert lines_of(ships / "outbox.txt") == ["ana@example.com: your order has shipped"]
    requests = capsys.readouterr().out.splitlines()
    finished = [a for a in DONE if f"after {a.removesuffix(' order 7')}" in passed]
    assert [action for action in finished if action in requests] == []

    before = ledger_in(cancelled)
    await cancel_with_no_worker(cancelled)
    async with successor(cancelled, monkeypatch) as (_, handle, warehouse):
        record = await assert_cancelled(handle, warehouse)
    undoing, requests = undoing_of(before), capsys.readouterr().out.splitlines()
    assert Counter(ledger_in(cancelled).values()) == Counter([*before.values(), *requests])
    assert {undoing[action] for action in finished} <= set(requests) <= set(undoing.values())
    assert len(requests) == len(set(requests))
    assert "refund" not in " ".join(requests[:-1])  # the charge came first, so it is undone last
    # A step that the kill interrupted has no result to undo it with, and the record says so.
    assert len(record.not_undone) >= len(undoing) - len(requests)
    if len(finished) == len(DONE):
        assert record.not_undone == ()


@pytest.mark.parametrize("moment", MOMENTS_OF_UNDO)
async def test_a_kill_does_not_skip_an_undo(moment, tmp_path, monkeypatch):
    await run_until(folder := tmp_path / "a", "cancelled", moment)
    async with successor(folder, monkeypatch) as (_, handle, warehouse):
        assert (await assert_cancelled(handle, warehouse)).not_undone == ()
    ledger = ledger_in(folder)
    assert Counter(ledger.values()) == Counter([*DONE, *undoing_of(ledger).values()])


async def test_a_cancel_goes_down_the_tree_across_a_restart(tmp_path, monkeypatch, capsys):
    """The scene of docs/walk-through.md."""

    async def pack_only_one(trigger):
        warehouse.pause()
        await example.pack(trigger)

    async def statuses():
        children = (await warehouse.inspector.find_runs(parent_id=handle.id)).runs
        return sorted(child.status for child in children)

    async def is_halfway():
        return await statuses() == ["completed", "pending"]

    monkeypatch.chdir(tmp_path)
    warehouse = ta.AmbientAgent.from_handler(
        pack_only_one, store="ambient.db", name="warehouse", max_concurrent_triggers=1
    )
    monkeypatch.setattr(example, "warehouse", warehouse)
    async with serving(example.orders, warehouse):
        handle = await example.orders.submit(ORDER)
        await eventually(is_halfway)
        await ta.drain_all([example.orders, warehouse])
    _, reserved = capsys.readouterr().out.splitlines()

    await cancel_with_no_worker(tmp_path)
    assert (await handle.record()).waiting_for.reason == "undo"
    async with successor(tmp_path, monkeypatch) as (_, handle, warehouse):
        assert (await assert_cancelled(handle, warehouse)).not_undone == ()
        assert await statuses() == ["cancelled", "cancelled"]
    undoing = undoing_of(ledger_in(tmp_path))
    assert capsys.readouterr().out.splitlines() == [undoing[reserved], undoing["charge order 7"]]


async def order_that_awaits_shipping(store):
    [order] = (await store.find_runs(queue="orders")).runs
    return order.waiting_for and order.waiting_for.reason == "signal" and order


async def test_the_command_cancels_an_order_while_no_worker_is_up(tmp_path):
    async with service(example.__file__, cwd=tmp_path) as worker:
        await worker.line_with("waiting for queued triggers")
        assert (await command("submit", "orders", json.dumps(ORDER), cwd=tmp_path))[0] == 0
        async with ta.open_store(tmp_path / "ambient.db") as store:
            order = await eventually(partial(order_that_awaits_shipping, store))
    assert (await command("cancel", order.id, cwd=tmp_path))[0] == 0
    assert Counter(ledger_in(tmp_path).values()) == DONE
    async with service(example.__file__, cwd=tmp_path) as worker:
        await worker.line_with("refund")
    ledger = ledger_in(tmp_path)
    assert Counter(ledger.values()) == Counter([*DONE, *undoing_of(ledger).values()])
