"""What holds for every queue: in memory, on SQLite and on PostgreSQL."""

from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing

from tests.harness import Script, first_letter, running, until
from trio_ambient import (
    AmbientAgent,
    ChannelSource,
    FunctionAgent,
    IntakeClosed,
    Retry,
    Runner,
    RunnerTriggerConfig,
    Throttle,
    TriggerSessionPolicy,
    WhenBusy,
    current_run,
    open_store,
)


@pytest.fixture
async def queue(location_or_none):
    if location_or_none is None:
        yield None
    else:
        async with open_store(location_or_none) as store:
            yield store.queue("test", max_backlog=50)


@pytest.fixture
def start(queue):
    @asynccontextmanager
    async def start(handler=None, **options):
        async with running(handler, queue=queue, max_pending=50, **options) as ambient:
            yield ambient

    return start


async def completed(ambient, count):
    await until(lambda: ambient.statistics().completed == count)


async def test_a_trigger_arrives_whole(start):
    payload = {"big": 123456789012345678901234567890, "odd": "\0\ud83d'?%s", "none": None}
    fields = {"principal": "ci", "id": "\0\ud83d" + "x" * 9000, "headers": {"a": "é"}}
    seen = []

    async def handler(trigger, agent):
        seen.append((trigger, current_run().key))

    async with start(handler, key=lambda trigger: trigger.id) as ambient:
        await ambient.send(payload, **fields)
        await completed(ambient, 1)
    [(trigger, key)] = seen
    assert (trigger.source, trigger.payload, key) == ("manual", payload, fields["id"])
    assert {name: getattr(trigger, name) for name in fields} == fields


async def test_run_returns_once_an_ended_source_s_triggers_have_finished(queue):
    send, receive = trio.open_memory_channel(20)
    with send:
        for number in range(20):
            send.send_nowait(number)
    script = Script(fail=[3])
    retry = Retry(2, initial_delay=0.02)
    source = ChannelSource("numbers", receive)
    await AmbientAgent(None, source, handler=script, queue=queue, retry=retry).run()
    assert sorted(script.ended) == sorted([3, *range(20)])


async def test_concurrency_is_bounded(start):
    script = Script(hold=range(5))
    async with start(script, max_concurrent_triggers=2) as ambient:
        await ambient.send(*range(5))
        await until(lambda: len(script.started) == 2)
        script.release(0)
        await until(lambda: len(script.started) == 3)
        assert (ambient.statistics().running, sorted(script.started)) == (2, [0, 1, 2])


async def test_a_duplicate_is_committed_but_not_run(start):
    script, commits = Script(), []

    async def commit():
        commits.append(True)

    async with start(script) as ambient:
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(lambda: ambient.send("a", id="1", commit=commit))
        await completed(ambient, 1)
        await ambient.send("again", id="1")
        await ambient.send("b", id="2")
        await completed(ambient, 2)
    assert (script.started, len(commits), ambient.statistics().duplicates) == (["a", "b"], 3, 3)


async def test_a_failed_delivery_may_come_again(start):
    script = Script(fail=["bad"])
    async with start(script) as ambient:
        await ambient.send("bad", id="1")
        await until(lambda: ambient.statistics().failed)
        await ambient.send("mended", id="1")
        await completed(ambient, 1)
    assert script.started == ["bad", "mended"]


async def test_a_full_queue_makes_deliver_wait_and_a_drain_refuses_it(start):
    async with start(Script(hold=range(60))) as ambient:
        ambient.pause()
        await ambient.send(*range(49))
        await ambient.send(49, id="last")
        with trio.move_on_after(0.05) as waited:
            await ambient.send("too many")
        assert waited.cancelled_caught
        await ambient.send("needs no room", id="last")

        async def refused():
            with pytest.raises(IntakeClosed):
                await ambient.send("too many")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(refused)
            await trio.testing.wait_all_tasks_blocked()
            ambient.request_drain(0.01)


async def test_a_key_runs_in_order_and_delays_no_other(start):
    script = Script(hold=["a1"])
    async with start(script, key=first_letter, max_concurrent_triggers=2) as ambient:
        await ambient.send("a1", "a2", "a3", "a4", "b1", "b2", "c1")
        await completed(ambient, 3)
        assert sorted(script.started) == ["a1", "b1", "b2", "c1"]
        script.release("a1")
        await completed(ambient, 7)
    assert script.started[4:] == ["a2", "a3", "a4"]


async def test_a_trigger_waits_for_both_its_key_and_its_session(start):
    script = Script(hold=["ax", "by"])
    agent = FunctionAgent("a", lambda ctx: script(ctx.trigger, None))
    policy = TriggerSessionPolicy.keyed(lambda trigger: trigger.payload[1])
    config = RunnerTriggerConfig("user", session_policy=policy)
    options = {"config": config, "key": first_letter, "max_concurrent_triggers": 3}
    async with start(invoker=Runner(agent, app_name="app"), **options) as ambient:
        await ambient.send("ax", "by", "ay", "cz")
        await completed(ambient, 1)
        script.release("ax")
        await completed(ambient, 2)
        await ambient.send("dz")
        await completed(ambient, 3)
        assert ("ay" in script.started, ambient.statistics().running) == (False, 1)
        script.release("by")
        await completed(ambient, 5)


@pytest.mark.parametrize(
    ("when_busy", "ran", "counts"),
    [
        (WhenBusy.QUEUE, ["a1", "a2", "a3"], (0, 0)),
        (WhenBusy.SKIP, ["a1"], (2, 0)),
        (WhenBusy.KEEP_LATEST, ["a1", "a3"], (1, 1)),
    ],
)
async def test_when_busy(start, when_busy, ran, counts):
    script = Script(hold=["a1"])
    async with start(script, key=first_letter, when_busy=when_busy) as ambient:
        await ambient.send("a1")
        await until(lambda: script.started)
        await ambient.send("a2", "a3")
        script.release("a1")
        await completed(ambient, len(ran))
        await ambient.send("a4")
        await completed(ambient, len(ran) + 1)
    assert script.started == [*ran, "a4"]
    assert (ambient.statistics().skipped, ambient.statistics().merged) == counts


async def test_replace_starts_the_newest_only_after_the_clean_up(start):
    log, cleaned = [], trio.Event()

    async def handler(trigger, agent):
        log.append(trigger.payload)
        if trigger.payload == "a1":
            try:
                await trio.sleep_forever()
            finally:
                with trio.move_on_after(10, shield=True):
                    await cleaned.wait()
                log.append("cleaned")

    async with start(handler, key=first_letter, when_busy=WhenBusy.REPLACE) as ambient:
        await ambient.send("a1")
        await until(lambda: log)
        await ambient.send("a2", "a3", "b1")
        await completed(ambient, 1)
        cleaned.set()
        await completed(ambient, 2)
    stats = ambient.statistics()
    assert log == ["a1", "b1", "cleaned", "a3"]
    assert (stats.cancelled, stats.replaced, stats.merged) == (1, 1, 1)


async def test_debounce_runs_the_last_of_each_burst(start):
    script = Script()
    async with start(script, key=first_letter, debounce=0.5) as ambient:
        await ambient.send("a1", "b1", "a2")
        sent = trio.current_time()
        await ambient.send("a3")
        await completed(ambient, 2)
    assert sorted(script.started) == ["a3", "b1"]
    assert script.times[script.started.index("a3")] >= sent + 0.5
    assert ambient.statistics().merged == 2


async def test_throttle_delays_and_drops_nothing(start):
    script = Script()
    async with start(script, throttle=Throttle(2, 0.1)) as ambient:
        began = trio.current_time()
        await ambient.send(*range(6))
        await completed(ambient, 6)
    assert all(time >= began + n // 2 * 0.1 for n, time in enumerate(script.times))


async def test_a_retry_keeps_its_place_in_line_but_holds_no_slot(start):
    script = Script(fail=["a1"])
    options = {"retry": Retry(3, initial_delay=0.1), "max_concurrent_triggers": 1}
    async with start(script, key=first_letter, **options) as ambient:
        ambient.pause()
        await ambient.send("a1", "a2", "b1")
        ambient.resume()
        await completed(ambient, 2)
    assert script.started == ["a1", "b1", "a1", "a1", "a2"]
    assert script.attempts == [1, 1, 2, 3, 1]
    assert script.times[3] >= script.times[0] + 0.3
    assert ambient.statistics().retries == 2


async def test_a_filtered_trigger_is_counted_and_committed(start):
    script, committed = Script(), trio.Event()

    async def commit():
        committed.set()

    async with start(script, accept=lambda trigger: trigger.payload != "mine") as ambient:
        await ambient.send("mine", commit=commit)
        await ambient.send("theirs")
        await completed(ambient, 1)
    assert (script.started, ambient.statistics().filtered) == (["theirs"], 1)
    assert committed.is_set()


async def test_a_key_function_that_raises_fails_that_trigger_alone(start):
    script = Script()
    async with start(script, key=first_letter, retry=Retry(3), outputs=True) as ambient:
        await ambient.send("")
        assert isinstance((await ambient.outputs.receive()).error, IndexError)
        await ambient.send("a1")
        await completed(ambient, 1)
    assert (script.started, ambient.statistics().failed) == (["a1"], 1)
