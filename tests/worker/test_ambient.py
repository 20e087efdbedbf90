"""Construction, the life cycle and outputs, in memory and on a mock clock."""

import contextvars
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.harness import Manual, Script, running
from trio_ambient import (
    AmbientAgent,
    AmbientError,
    AmbientStatus,
    ChannelSource,
    IntakeClosed,
    Outcome,
    Statistics,
    TriggerEvent,
    current_run,
)


def ended_source(*payloads):
    send, receive = trio.open_memory_channel(len(payloads))
    with send:
        for payload in payloads:
            send.send_nowait(payload)
    return ChannelSource("channel", receive)


async def test_without_a_handler_run_says_what_to_pass(autojump_clock):
    ambient = AmbientAgent(None, Manual())
    outputs = ambient.take_output()
    with pytest.raises(AmbientError, match=r"invoker=.*handler=") as raised:
        await ambient.run()
    assert raised.value.code == "agent.ambient.no_handler"
    assert [output async for output in outputs] == []


async def async_key(trigger):
    return "a"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": [Manual(), Manual()]}, "named 'manual'"),
        ({"source": "0 3 * * *"}, "EventSource"),
        ({"invoker": object()}, "not both"),
        ({"timeout": 0}, "timeout"),
        ({"retry": 3}, "Retry"),
        ({"key": async_key}, "plain function"),
        ({"when_busy": "drop"}, "WhenBusy"),
        ({"debounce": -1}, "debounce"),
        ({"intake_only": True}, "queue"),
    ],
)
def test_a_mistake_fails_at_construction(options, message):
    with pytest.raises((AmbientError, TypeError, ValueError), match=message):
        AmbientAgent(None, **{"source": Manual(), "handler": Script(), **options})


@pytest.mark.parametrize(("limit", "seconds"), [(0, 8), (1, 8), (4, 2), (100, 1)])
async def test_the_concurrency_limit(autojump_clock, limit, seconds):
    source = ended_source(*range(8))
    await AmbientAgent(None, source, handler=Script(takes=1), max_concurrent_triggers=limit).run()
    assert trio.current_time() == seconds


async def test_a_shared_limiter_is_not_held_by_an_idle_agent(autojump_clock):
    limiter, script = trio.CapacityLimiter(1), Script(takes=1)
    options = {"max_concurrent_triggers": limiter}
    async with running(script, **options) as one, running(script, **options) as two:
        await wait_all_tasks_blocked()
        assert limiter.borrowed_tokens == 0
        await one.send(1, 2)
        await two.send(3, 4)
        await trio.sleep(10)
    assert (script.times, limiter.borrowed_tokens) == ([0, 1, 2, 3], 0)


async def test_outputs_are_each_event_and_then_the_outcome(autojump_clock, caplog):
    async def handler(trigger, agent):
        yield "first"
        await current_run().emit("second")
        if trigger.payload == "bad":
            raise KeyError("lost")
        if trigger.payload == "slow":
            await trio.sleep(6)

    source = ended_source("bad", "slow", "good")
    ambient = AmbientAgent(None, source, handler=handler, timeout=5, max_concurrent_triggers=1)
    outputs = ambient.take_output(64)
    await ambient.run()
    seen = [output async for output in outputs]
    assert [o.outcome or o.event.content_text() for o in seen] == [
        *("first", "second", Outcome.FAILED),
        *("first", "second", Outcome.FAILED),
        *("first", "second", Outcome.COMPLETED),
    ]
    assert isinstance(seen[2].error, KeyError)
    assert isinstance(seen[5].error, trio.TooSlowError)
    assert seen[5].error.code == "agent.ambient.run_timeout"
    assert ambient.statistics() == Statistics(accepted=3, completed=1, failed=2)
    assert "KeyError('lost')" in caplog.text
    assert "timeout of 5" in caplog.text


async def test_an_unread_output_channel_holds_runs_back_and_a_closed_one_does_not(autojump_clock):
    async with running(lambda *_: current_run().emit("x"), outputs=1) as ambient:
        await ambient.send(*range(10))
        await trio.sleep(100)
        assert ambient.statistics().pending == 6
        ambient.outputs.close()
        await wait_all_tasks_blocked()
        assert ambient.statistics().completed == 10


async def test_an_unread_output_channel_holds_runs_only_within_their_timeout(
    autojump_clock, caplog
):
    source = ended_source(*range(3))
    ambient = AmbientAgent(None, source, handler=lambda *_: current_run().emit("x"), timeout=1)
    with ambient.take_output(0):
        await ambient.run()
    assert (ambient.statistics().failed, trio.current_time()) == (3, 2)
    assert "outputs are not read" in caplog.text


async def test_pause_stops_new_runs_while_intake_goes_on(autojump_clock):
    script = Script(takes=1)
    async with running(script, max_concurrent_triggers=1) as ambient:
        await ambient.send(1, 2)
        await wait_all_tasks_blocked()
        ambient.pause()
        await ambient.send(3)
        await trio.sleep(10)
        assert (ambient.status, script.started) == (AmbientStatus.PAUSED, [1])
        ambient.resume()
        await trio.sleep(10)
        assert (ambient.status, script.started) == (AmbientStatus.RUNNING, [1, 2, 3])
    assert ambient.status is AmbientStatus.STOPPED


async def test_a_drain_ends_when_the_work_does(autojump_clock):
    async with running(Script(takes=5)) as ambient:
        ambient.pause()
        await ambient.send(1)
        ambient.request_drain(30)
        assert ambient.status is AmbientStatus.DRAINING
        with pytest.raises(IntakeClosed):
            await ambient.send(2)
        with trio.move_on_after(1):
            await ambient.drain(60)
        await ambient.drain(60)
        await ambient.drain(60)
    assert (trio.current_time(), ambient.statistics()) == (5, Statistics(accepted=1, completed=1))


async def test_a_drain_cancels_the_rest_at_its_earliest_deadline(autojump_clock, caplog):
    async with running(Script(takes=2), max_concurrent_triggers=1, outputs=True) as ambient:
        await ambient.send(*range(5))
        ambient.request_drain(30)
        await ambient.drain(3)
    assert ambient.statistics() == Statistics(accepted=5, completed=1, cancelled=4)
    assert [o.outcome async for o in ambient.outputs] == [Outcome.COMPLETED, Outcome.CANCELLED]
    assert trio.current_time() == 3
    assert "dropped 3" in caplog.text


async def test_a_drain_lets_a_commit_under_way_finish(autojump_clock):
    class Committing(Manual):
        async def run(self, deliver, *, task_status):
            task_status.started()
            await deliver(TriggerEvent(self.name, "tick"), commit=partial(trio.sleep, 0.5))
            await trio.sleep_forever()

    script = Script()
    ambient = AmbientAgent(None, Committing(), handler=script)
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        await trio.sleep(0.1)
        await ambient.drain(10)
    assert script.ended == ["tick"]


async def test_commit_comes_once_there_is_room_and_its_failure_accepts_nothing(autojump_clock):
    commits = []

    async def commit():
        commits.append(trio.current_time())
        raise OSError("disk")

    async with running(Script(takes=5), max_pending=1, max_concurrent_triggers=1) as ambient:
        await ambient.send(1, 2)
        with pytest.raises(OSError, match="disk"):
            await ambient.send(3, commit=commit)
        await ambient.send(4)
        assert (commits, trio.current_time(), ambient.statistics().accepted) == ([5], 5, 3)


async def test_a_fast_sender_does_not_starve_a_waiting_one(autojump_clock):
    script = Script(takes=1)
    async with running(script, max_pending=1, max_concurrent_triggers=1) as ambient:
        async with trio.open_nursery() as senders:
            senders.start_soon(ambient.send, *range(20))
            await wait_all_tasks_blocked()
            await ambient.send("polite")
        assert script.started.index("polite") == 3


async def test_a_source_s_failure_ends_run_with_that_error(autojump_clock):
    class Failing(Manual):
        async def run(self, deliver, *, task_status):
            task_status.started()
            await deliver(TriggerEvent(self.name, 1))
            await trio.sleep(1)
            raise KeyError("lost")

    ambient = AmbientAgent(None, [Manual("other"), Failing()], handler=Script(takes=5))
    with pytest.raises(KeyError):
        await ambient.run()
    assert ambient.statistics() == Statistics(accepted=1, cancelled=1)


async def test_with_no_sources_it_lasts_until_drained_and_can_run_again(autojump_clock, nursery):
    ambient = AmbientAgent(None, [], handler=Script())
    for _ in range(2):
        await nursery.start(ambient.run)
        await trio.sleep(100)
        with pytest.raises(AmbientError, match="already running"):
            await ambient.run()
        await ambient.drain(1)
        assert ambient.status is AmbientStatus.STOPPED


async def test_a_channel_item_that_was_not_accepted_goes_first_in_the_next_run(autojump_clock):
    script = Script()
    source = ended_source("a", TriggerEvent("elsewhere", "b"), "c")
    ambient = AmbientAgent(None, source, handler=script, max_pending=1, max_concurrent_triggers=1)
    ambient.pause()
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        await wait_all_tasks_blocked()
        await ambient.drain(1)
    assert (script.ended, source.undelivered.payload) == (["a"], "b")
    await ambient.run()
    assert (script.ended, ambient.statistics().accepted) == (["a", "b", "c"], 2)


async def test_no_context_variable_leaks_between_runs(autojump_clock):
    variable, seen = contextvars.ContextVar("variable"), []

    async def handler(trigger, agent):
        seen.append(variable.get())
        variable.set(trigger.payload)

    variable.set("the host's")
    async with running(handler, max_concurrent_triggers=1) as ambient:
        variable.set("the sender's")
        await ambient.send(1, 2, 3)
        await ambient.drain(1)
    assert seen == ["the host's"] * 3
    with pytest.raises(AmbientError, match="outside a run"):
        current_run()


async def test_the_memory_of_duplicates_is_bounded(autojump_clock):
    script = Script()
    async with running(script, max_remembered=2, max_concurrent_triggers=1) as ambient:
        for name in "abacab":
            await ambient.send(name, id=name)
        await ambient.drain(1)
    assert script.started == list("abcab")
