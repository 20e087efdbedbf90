"""Checkpoints, cancel scopes and tasks are as a Trio programmer expects."""

from contextvars import ContextVar

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from tests.harness import Manual
from trio_ambient import (
    AmbientAgent,
    ChannelSource,
    FunctionAgent,
    Runner,
    TriggerEvent,
    current_run,
    drain_all,
    open_store,
)


async def echo(trigger):
    return trigger.payload


def tasks_under(task):
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield child
            yield from tasks_under(child)


async def test_every_way_in_is_a_checkpoint(location_or_none, nursery):
    async def commit():
        pass

    source = Manual()
    ambient = AmbientAgent.from_handler(
        echo, source, store=location_or_none, accept=lambda trigger: trigger.payload
    )
    await nursery.start(ambient.run)
    for payload in (1, 1, 0):  # new, a duplicate, and filtered out
        with assert_checkpoints():
            await ambient.submit(payload, id=f"one {payload}")
        with assert_checkpoints():
            await ambient.submit_many([payload], ids=[f"many {payload}"])
        with assert_checkpoints():
            await source.deliver(TriggerEvent("s", payload, id=str(payload)))
        with assert_checkpoints():
            await source.deliver(TriggerEvent("c", payload, id=str(payload)), commit=commit)
    with assert_checkpoints():
        assert await ambient.submit_many([]) == []
    await ambient.drain()
    with assert_checkpoints():
        await ambient.drain()
    with assert_checkpoints():
        await drain_all([])


async def test_emitting_and_following_up_are_checkpoints(nursery):
    async def agent(ctx):
        with assert_checkpoints():
            await ctx.emit("first")
        with assert_checkpoints():
            await current_run().emit("second")
        with assert_checkpoints():
            await current_run().submit(None, delay=3600)
        return "done"

    ambient = AmbientAgent.from_agent(FunctionAgent("agent", agent))
    await nursery.start(ambient.run)
    assert await (await ambient.submit(1)).result() == "done"


async def test_an_attempt_inherits_no_scope_or_variable_and_leaves_no_task(nursery):
    variable, seen = ContextVar("variable", default="unset"), []

    async def handler(trigger):
        seen.append((variable.get(), current_run()._attempt.scope))
        variable.set("set")

    ambient = AmbientAgent.from_handler(handler, max_concurrent_triggers=1)
    await nursery.start(ambient.run)
    await wait_all_tasks_blocked()
    before = set(tasks_under(trio.lowlevel.current_root_task()))
    await ambient.submit_many(range(10))
    await wait_all_tasks_blocked()
    assert [value for value, _ in seen] == ["unset"] * 10
    assert len({scope for _, scope in seen}) == 10
    assert set(tasks_under(trio.lowlevel.current_root_task())) == before


async def test_submit_many_keeps_order_through_a_full_queue(location_or_none, nursery):
    ran = []

    async def handler(trigger):
        ran.append(trigger.payload)
        return trigger.payload

    ambient = AmbientAgent.from_handler(
        handler,
        store=location_or_none,
        max_pending=7,
        max_concurrent_triggers=1,
        accept=lambda trigger: trigger.payload % 5,
    )
    await nursery.start(ambient.run)
    handles = await ambient.submit_many([*range(40), 1], ids=[*map(str, range(40)), "1"])
    assert handles[-1] == handles[1]
    assert [await each.result() for each in handles[36:40]] == [36, 37, 38, 39]
    assert ran == [n for n in range(40) if n % 5]
    assert {(await each.record()).status for each in handles[:40:5]} == {"skipped"}
    assert (ambient.statistics().filtered, ambient.statistics().duplicates) == (8, 1)


async def test_submit_many_to_a_queue_with_no_worker(location, nursery):
    async with open_store(location) as store:
        handles = await store.queue("echo").submit_many(range(300))
        await nursery.start((ambient := AmbientAgent.from_handler(echo, store=store)).run)
        assert [await each.result() for each in handles[::-50]] == list(range(300)[::-50])
        await ambient.drain()


@pytest.mark.parametrize(
    ("payloads", "ids", "error"), [("ab", None, TypeError), ([1, 2], ["a"], ValueError)]
)
async def test_submit_many_refuses_a_mistake_before_it_queues_anything(payloads, ids, error):
    with pytest.raises(error, match="payloads"):
        await AmbientAgent.from_handler(echo).submit_many(payloads, ids=ids)


async def test_a_channel_s_buffer_goes_in_at_once_and_no_further_than_there_is_room(nursery):
    send, receive = trio.open_memory_channel(100)
    for number in range(100):
        send.send_nowait(number)
    ambient = AmbientAgent.from_handler(echo, ChannelSource("c", receive), max_pending=60)
    ambient.pause()
    await nursery.start(ambient.run)
    await trio.lowlevel.checkpoint()
    assert ambient.statistics().accepted == 60
    await wait_all_tasks_blocked()
    assert receive.statistics().current_buffer_used == 39  # and one waits for room


async def test_from_agent_takes_another_framework_s_invoker(location_or_none, nursery):
    class Foreign:
        async def invoke(self, user_id, session_id, content, *, emit, trigger, invocation_id):
            await emit(f"{user_id} in {session_id}")

    ambient = AmbientAgent.from_agent(Foreign(), name="f", session="s", store=location_or_none)
    await nursery.start(ambient.run)
    assert await (await ambient.submit(1)).result() == "system in s"


async def test_a_runner_keeps_the_sessions_that_it_was_given(location, nursery):
    async def agent(ctx):
        return "said"

    given = Runner(FunctionAgent("agent", agent), app_name="app").sessions
    runner = Runner(FunctionAgent("agent", agent), app_name="app", sessions=given)
    ambient = AmbientAgent.from_agent(runner, store=location, session="s")
    await nursery.start(ambient.run)
    await (handle := await ambient.submit(1)).result()
    assert len((await given.get("app", "system", "s")).events) == 2
    assert len(await ambient.inspector.events_of(await handle.record())) == 2
