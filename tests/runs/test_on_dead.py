"""`on_dead` hears of each dead letter at least once."""

import signal
import sys

import pytest
import trio

from tests.harness import until
from tests.queues import serving
from trio_ambient import AmbientAgent, Retry, open_store


class Pager:
    def __init__(self, fails=0):
        self.heard, self.fails = [], fails

    async def __call__(self, record):
        self.heard.append(record)
        if len(self.heard) <= self.fails:
            raise ConnectionError("the pager is down")


async def fail(trigger):
    raise ValueError("no stock")


async def test_only_a_last_failure_is_reported_and_only_once(start):
    async with start(on_dead=(pager := Pager()), retry=Retry(2, 1, jitter=0)) as world:
        dead, _, cancelled = await world.submit_all("dead", "done", "cancelled")
        await world.finish("done")
        await cancelled.cancel()
        await world.finish("dead", ValueError("first"))
        await world.wait(1)
        assert not pager.heard
        await world.finish("dead", ValueError("second"))
        await world.wait(3600)
    [record] = pager.heard
    assert (record.id, record.status, record.trigger.payload) == (dead.id, "dead", "dead")
    assert record.failures[-1].error == "ValueError: second"


async def test_a_report_that_fails_is_repeated_and_holds_up_no_other(start):
    async with start(on_dead=(pager := Pager(fails=1))) as world:
        for name in "ab":
            await world.submit(name)
            await world.finish(name, ValueError())
        assert [each.trigger.payload for each in pager.heard] == ["a", "b"]
        await world.wait(2)
        await world.wait(3600)
    assert [each.trigger.payload for each in pager.heard] == ["a", "b", "a"]


async def test_a_report_that_hangs_is_cut_off_and_repeated(start):
    heard = []

    async def hang_once(record):
        heard.append(record.id)
        await trio.sleep(1e9 if len(heard) == 1 else 0)

    async with start(on_dead=hang_once) as world:
        run = await world.submit("a")
        await world.finish("a", ValueError())
        await world.wait(31)
        await world.wait(32)
    assert heard == [run.id, run.id]


async def test_a_retried_dead_letter_is_reported_when_it_dies_again(start):
    async with start(on_dead=(pager := Pager())) as world:
        run = await world.submit("a")
        await world.finish("a", ValueError())
        await world.ambient.inspector.retry(run.id)
        await world.settle()
        await world.finish("a", ValueError())
    assert [each.id for each in pager.heard] == [run.id, run.id]


async def test_a_drain_reports_what_dies_during_it(location_or_none):
    async def drain_then_fail(trigger):
        ambient.request_drain()
        await fail(trigger)

    pager = Pager()
    ambient = AmbientAgent.from_handler(drain_then_fail, store=location_or_none, on_dead=pager)
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        run = await ambient.submit(1)
    assert [each.id for each in pager.heard] == [run.id]


KILLED_WHILE_REPORTING = """
import os, sys, trio, trio_ambient as ta

async def fail(trigger):
    raise ValueError

async def die(record):
    os.kill(os.getpid(), 9)

trio.run(ta.AmbientAgent.from_handler(fail, store=sys.argv[1], name="q", on_dead=die).run)
"""


async def test_a_report_that_a_kill_cut_off_is_made_by_the_next_worker(location):
    async with open_store(location) as store:
        run = await store.queue("q").submit(1)
        command = [sys.executable, "-c", KILLED_WHILE_REPORTING, location]
        killed = await trio.run_process(command, check=False, capture_stderr=True)
        assert killed.returncode == -signal.SIGKILL
        pager = Pager()
        async with serving(AmbientAgent.from_handler(fail, store=store, name="q", on_dead=pager)):
            await until(lambda: pager.heard)
    assert [each.id for each in pager.heard] == [run.id]


def test_on_dead_must_be_a_function():
    with pytest.raises(TypeError, match="on_dead must be an async function"):
        AmbientAgent.from_handler(fail, on_dead="ops@example.com")
