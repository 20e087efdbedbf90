"""Whatever a user's function raises fails one run, and nothing else."""

import asyncio
import logging
import re
from pathlib import Path

import pytest
import trio

import trio_ambient
from tests.harness import first_letter
from trio_ambient import (
    AmbientAgent,
    ChannelSource,
    FunctionAgent,
    ParallelAgent,
    Retry,
    Tenants,
    open_store,
)

from .world import status_of


class Unprintable:
    def __repr__(self):
        return self.never_set


class Unspeakable(Exception):
    def __str__(self):
        return self.never_set


ERRORS = pytest.mark.parametrize(
    "error",
    [asyncio.CancelledError, GeneratorExit, lambda: KeyError(Unprintable()), Unspeakable],
    ids=["asyncio's cancel", "GeneratorExit", "bad repr", "bad str"],
)


@ERRORS
async def test_in_a_handler_it_costs_an_attempt(start, error):
    async with start(retry=Retry(2, 0), key=first_letter) as world:
        outputs = world.ambient.take_output()
        bad, good = await world.submit_all("a1", "a2")
        for _ in range(2):
            await world.finish("a1", raised := error())
            assert outputs.receive_nowait().error is raised
        await world.finish("a2")
        record = await bad.record()
        assert (record.status, record.attempts, await status_of(good)) == ("dead", 2, "completed")


@ERRORS
async def test_in_a_parallel_branch(error):
    async def branch(ctx):
        raise error()

    team = ParallelAgent("team", [ParallelAgent("inner", [FunctionAgent("branch", branch)])])
    ambient = AmbientAgent.from_agent(team)
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        await ambient.submit("go")
        await ambient.drain()
    assert ambient.statistics().failed == 1


@ERRORS
@pytest.mark.parametrize("option", ["accept", "key", "priority", "tenants", "retry"])
async def test_in_a_function_that_is_asked_about_it(error, option, mock_clock):
    def choosy(given):
        if getattr(given, "payload", "bad") == "bad":
            raise error()
        return 1

    async def handler(trigger):
        assert trigger.payload != "bad"

    value = {"tenants": Tenants(choosy), "retry": Retry(2, on=choosy)}.get(option, choosy)
    ambient = AmbientAgent.from_handler(handler, channel_of("bad", "good"), **{option: value})
    await ambient.run()
    assert (ambient.statistics().failed, ambient.statistics().completed) == (1, 1)


async def test_a_trigger_whose_key_raised_once_never_runs_beside_its_key(start):
    known = {"a1": "a"}
    async with start(key=lambda t: known[t.payload], retry=Retry(3, 0), paused=True) as world:
        _, unknown = await world.submit_all("a1", "a2")
        known["a2"] = "a"
        await world.resume()
        record = await unknown.record()
    assert (world.started, record.status) == (["a1"], "dead")
    assert "KeyError: 'a2'" in record.failures[0].error


async def test_a_run_that_a_wrapper_s_scope_cancels_is_cancelled(start):
    async with start(retry=Retry(3, 0)) as world:
        world.ambient.wrap_runs(lambda run: trio.move_on_after(5))
        handle = await world.submit("a")
        await world.wait(5)
        assert (await status_of(handle), world.started) == ("cancelled", ["a"])
    assert (world.ambient.statistics().cancelled, world.ambient.statistics().completed) == (1, 0)


async def test_a_channel_item_that_a_store_cannot_hold_ends_nothing(location, caplog):
    ran = []

    async def handler(trigger):
        ran.append(trigger.payload)

    async with open_store(location) as store:
        await AmbientAgent.from_handler(handler, channel_of(object(), "good"), store=store).run()
    assert ran == ["good"]
    assert "this object cannot be written as JSON" in caplog.text


def channel_of(*items):
    send, receive = trio.open_memory_channel(len(items))
    with send:
        for item in items:
            send.send_nowait(item)
    return ChannelSource("channel", receive)


async def test_an_error_that_quotes_a_lone_surrogate_is_logged_escaped(start, caplog):
    async with start() as world:
        await world.submit_all("a")
        await world.finish("a", ValueError("half \ud800"))
    assert "ValueError: half \\ud800" in caplog.text
    assert "\ud800" not in caplog.text


def test_every_logger_escapes_a_lone_surrogate(caplog):
    sources = [path.read_text("utf-8") for path in Path(trio_ambient.__file__).parent.rglob("*.py")]
    names = sorted(set(re.findall(r'getLogger\("(trio_ambient\.[\w.]+)"\)', "".join(sources))))
    assert "trio_ambient.runtime" in names
    for name in names:
        logging.getLogger(name).error("%s: 100%% %s", name, "é\ud800")
    assert caplog.messages == [f"{name}: 100% é\\ud800" for name in names]
