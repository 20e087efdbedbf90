"""After an option is added, changed or removed, the backlog follows the new options."""

import random
from collections import Counter
from datetime import UTC, datetime
from functools import partial

import pytest
import trio

from tests.journal.system import Log, System
from trio_ambient import (
    Batch,
    Budget,
    FailRun,
    FunctionAgent,
    LlmAgent,
    PollSource,
    Retry,
    Tenants,
    Throttle,
    TriggerEvent,
    WhenBusy,
    current_run,
)
from trio_ambient.testing import ScriptedModel

LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


@pytest.fixture
def system(location):
    return System(location)


def first_letter(trigger):
    return trigger.payload[0]


class Handler:
    """Takes a second, and notes what overlapped by the first letter of its payload."""

    def __init__(self):
        self.seen, self.overlapped, self._busy = [], [], Counter()

    async def __call__(self, given):
        payloads = [each.payload for each in (given if isinstance(given, tuple) else [given])]
        self.seen += payloads
        self.overlapped += payloads if self._busy[letter := payloads[0][0]] else []
        self._busy[letter] += 1
        try:
            await trio.sleep(1)
        finally:
            self._busy[letter] -= 1
        return payloads


async def backlog(system, payloads, handler=None, **options):
    """Queued under these options by a replica that has since stopped."""
    old = await system.start(handler or Handler(), "q", **options)
    if handler is None:
        old.pause()
    handles = await old.submit_many(payloads)
    await system.wait(0.5)
    await system.stop(old)
    return handles


async def test_a_new_key_applies_to_the_backlog_and_to_interrupted_runs_in_order(system):
    payloads, handler = [f"{letter}{n}" for n in range(70) for letter in "ab"], Handler()
    async with system:
        await backlog(system, payloads, Handler())
        new = await system.start(handler, "q", key=first_letter)
        await system.result_of(await new.submit("a70"))
    assert not handler.overlapped
    assert [each for each in handler.seen if each[0] == "a"] == [f"a{n}" for n in range(71)]


async def test_runs_that_an_old_replica_is_running_hold_their_new_key(system):
    async def handler(trigger):
        started.append(trigger.payload)
        await trio.sleep(2)
        if trigger.payload == "a0":
            await current_run().call("child", "a: its child")

    async with system:
        started, old = [], await system.start(handler, "q", max_concurrent_triggers=1)
        handles = await old.submit_many(["a0", "a1"])
        await system.wait(1)
        await system.start(handler, "q", key=first_letter)
        await system.result_of(handles[0])
        await system.result_of(handles[1])
    assert [each for each in started if each != "a0"] == ["a: its child", "a1"]


async def test_a_run_whose_key_stays_keeps_its_place_when_other_labels_change(system):
    async with system:
        old = await system.start(Handler(), "q", key=first_letter)
        old.pause()
        handles = await old.submit_many([f"a{n}" for n in range(3)])
        await system.stop(old)
        new = {"tenants": Tenants(lambda each: "t" if each.payload == "a0" else None)}
        await system.start(handler := Handler(), "q", key=first_letter, **new)
        await system.result_of(handles[2])
    assert (handler.seen, handler.overlapped) == (["a0", "a1", "a2"], [])


async def test_a_key_that_changed_only_by_what_it_calls_is_noticed(system):
    helper, handler = [str], Handler()

    def key(trigger):
        return helper[0](trigger.payload)

    async with system:
        handles = await backlog(system, ["a1", "a2"], key=key)
        helper[0] = lambda text: text[0]
        await system.start(handler, "q", key=key)
        await system.result_of(handles[1])
    assert not handler.overlapped


@pytest.mark.parametrize(
    "old",
    [
        {"key": first_letter},
        {"key": lambda each: each.payload, "debounce": 1000},
        {"key": lambda each: each.payload, "batch": Batch(5, max_wait=1000)},
        {"throttle": Throttle(1, per=1000)},
        {"tenants": Tenants(first_letter, max_running=1, throttle=Throttle(1, per=1000))},
    ],
    ids=lambda options: list(options)[-1],
)
@pytest.mark.parametrize("raised", [False, True], ids=["removed", "raised"])
async def test_a_limit_that_is_gone_holds_nothing_back(system, old, raised):
    roomy = Throttle(100, per=1000)
    new = {"throttle": roomy, "tenants": Tenants(first_letter, throttle=roomy)} if raised else {}
    async with system:
        handles = await backlog(system, ["a1", "a2", "a3"], Handler(), **old)
        await system.start(Handler(), "q", **new)
        await system.wait(1.1)
        assert {(await each.record()).status for each in handles} == {"completed"}


async def test_a_new_priority_and_a_new_batch_apply_to_the_backlog(system):
    async with system:
        handles = await backlog(system, ["a1", "b1", "a2", "b2", "a3"])
        await system.start(
            handler := Handler(),
            "q",
            key=first_letter,
            batch=Batch(2, quiet=1),
            priority=lambda each: 100 * (each.payload[0] == "b"),
            max_concurrent_triggers=1,
        )
        assert await system.result_of(handles[4]) == ["a3"]
        assert await system.result_of(handles[2]) == ["a1", "a2"]
    assert handler.seen == ["b1", "b2", "a1", "a2", "a3"]


async def test_a_worker_with_no_batch_gives_each_member_to_its_handler(system):
    async def handler(trigger):
        assert current_run().trigger is trigger
        await current_run().sleep("nap", 2)
        return trigger.payload

    async with system:
        handles = await backlog(system, ["a1", "a2", "a3"], batch=Batch(3))
        await system.start(handler, "q")
        assert await system.result_of(handles[0]) == ["a1", "a2", "a3"]


@pytest.mark.parametrize("began_whole", [True, False])
@pytest.mark.parametrize("as_child", [False, True])
async def test_a_batch_does_not_repeat_work_when_batching_changes(system, began_whole, as_child):
    log, batch = Log(), {"batch": Batch(2)}

    async def charge(given):
        for each in given if isinstance(given, tuple) else [given]:
            if as_child:
                await current_run().call(f"charge {each.payload}", each.payload, to=bank)
            else:
                await current_run().step(f"charge {each.payload}", log.do, each.payload)
        await current_run().wait_for("go")

    before, after = (batch, {}) if began_whole else ({}, batch)
    async with system:
        bank = await system.start(lambda trigger: log.do(trigger.payload), "bank")
        handle, _ = await backlog(system, ["a1", "a2"], **batch)
        old = await system.start(charge, "q", **before)
        await system.wait(5)
        await system.stop(old)
        new = await system.start(charge, "q", **after)
        await new.signal("go"), await new.signal("go")  # one at a time, each member waits for one
        assert "restore the option" in await system.error_of(handle)
        await system.stop(new)
        await (await system.start(charge, "q", **before)).inspector.retry(handle.id)
        await system.result_of(handle)
    assert log == ["a1", "a2"]


async def test_a_poll_repeats_nothing_when_tenants_are_added_changed_or_removed(system):
    async def fetch(cursor):
        return [TriggerEvent("orders", "a1", id="1001")], None

    handler = Handler()
    async with system:
        for tenants in (None, Tenants(first_letter), Tenants(lambda each: each.payload), None):
            source = PollSource("orders", fetch, every=10)
            worker = await system.start(handler, "q", sources=source, tenants=tenants)
            await system.wait(15)
            await system.stop(worker)
    assert handler.seen == ["a1"]


async def test_a_worker_with_no_batch_shows_every_member_to_its_agent(system):
    async with system:
        handles = await backlog(system, ["a1", "a2"], batch=Batch(2))
        model = ScriptedModel("ok")
        await system.start(LlmAgent("q", model), prompt=lambda each: each.payload)
        await system.result_of(handles[0])
    assert [part.text for part in model.requests[0].contents[0].parts] == ["a1", "a2"]


async def test_a_run_that_waits_for_a_signal_gets_its_new_tenants(system):
    async def handler(trigger):
        return (await current_run().wait_for("go")).payload

    async with system:
        [handle] = await backlog(system, ["a1"], handler)
        new = await system.start(handler, "q", tenants=Tenants(first_letter))
        await new.signal("go", "for a", tenant="a")
        assert await system.result_of(handle) == "for a"


async def hear_twice(trigger):
    return [(await current_run().wait_for("go")).payload for _ in range(2)]


@pytest.mark.parametrize("has_begun", [True, False])
@pytest.mark.parametrize(("old", "new"), [(None, "a"), ("a", None), ("a", "b")])
async def test_a_run_keeps_the_signals_that_were_sent_before_its_tenant_changed(
    system, old, new, has_begun
):
    def all_under(tenant):
        return tenant and Tenants(lambda each: tenant)

    async with system:
        worker = await system.start(hear_twice, "q", tenants=all_under(old))
        if not has_begun:
            worker.pause()
        handle, queue = await worker.submit(None), system.store.queue("q")
        await system.wait(5)
        await system.stop(worker)
        await queue.signal("go", "before", tenant=old)
        await system.start(hear_twice, "q", tenants=all_under(new))
        await system.wait(5)
        if new is not None:
            await queue.signal("go", "no longer its own", tenant=old or Tenants.NONE)
        await queue.signal("go", "after", tenant=new)
        assert await system.result_of(handle) == ["before", "after"]


async def test_a_run_hears_its_old_tenant_only_until_there_are_tenants_again(system):
    async with system:
        [handle] = await backlog(system, ["b1"], hear_twice, tenants=Tenants(lambda each: "a"))
        worker, queue = await system.start(hear_twice, "q"), system.store.queue("q")
        await queue.signal("go", "a sender that lags", tenant="a")
        await system.wait(5)
        await system.stop(worker)
        await system.start(hear_twice, "q", tenants=Tenants(first_letter))
        await system.wait(5)
        await queue.signal("go", "another's", tenant="a")
        await queue.signal("go", "its own", tenant="b")
        assert await system.result_of(handle) == ["a sender that lags", "its own"]


async def test_erasing_a_run_takes_the_signals_of_its_former_tenant_that_it_waited_for(system):
    async with system:
        await backlog(system, ["b1"], hear_twice, tenants=Tenants(lambda each: "a"))
        await system.store.queue("q").signal("go", "private", tenant="a")
        worker = await system.start(hear_twice, "q", tenants=Tenants(first_letter))
        await system.wait(5)
        system.start_soon(partial(system.store.erase, tenant="b"))
        await system.wait(60)
        await system.stop(worker)

        async def look_back(trigger):
            return await current_run().wait_for("go", timeout=1, since=LONG_AGO)

        worker = await system.start(look_back, "q", tenants=Tenants(first_letter))
        assert await system.result_of(await worker.submit("a1")) is None


async def parent_of_a_sleeper(trigger):
    if trigger.payload == "a child":
        return await current_run().sleep("nap", 20)
    await current_run().call("child", "a child")
    return await hear_twice(trigger)


async def agent_that_waits(ctx):
    return " ".join(await hear_twice(ctx.trigger))


@pytest.mark.parametrize(
    ("work", "result"),
    [(parent_of_a_sleeper, ["1", "2"]), (FunctionAgent("w", agent_that_waits), "1 2")],
    ids=["an open child", "a session"],
)
async def test_a_run_that_must_keep_its_labels_hears_its_new_tenant(system, work, result):
    async with system:
        [handle] = await backlog(system, ["a1"], work)
        new = await system.start(work, "q", tenants=Tenants(first_letter))
        await system.wait(5)
        for payload, tenant in [("another's", "b"), ("1", "a"), ("2", "a")]:
            await new.signal("go", payload, tenant=tenant)
        assert await system.result_of(handle) == result


async def test_a_dead_letter_that_is_retried_gets_the_new_key(system):
    async def fail(trigger):
        raise FailRun("not yet")

    async with system:
        [dead] = await backlog(system, ["a1"], fail)
        new = await system.start(handler := Handler(), "q", key=first_letter)
        await new.submit("a2")
        await new.inspector.retry(dead.id)
        await system.result_of(dead)
    assert (handler.seen, handler.overlapped) == (["a2", "a1"], [])


OPTIONS = {
    "key": [first_letter, lambda each: each.payload[:2]],
    "batch": [Batch(3, max_wait=2), Batch(9, quiet=1)],
    "tenants": [Tenants(first_letter, max_running=1), Tenants(lambda each: each.payload[-1])],
    "throttle": [Throttle(3, per=1), Throttle(50, per=60)],
    "priority": [lambda each: int(each.payload[1:])],
    "budget": [Budget(60, tokens=10)],
    "retry": [Retry(2)],
    "timeout": [5],
    "payload": [str],
    "max_concurrent_triggers": [1, 8],
    "max_pending": [40],
}
# These drop triggers on purpose as they arrive, but never one that was accepted under others.
DROPPING = {
    "accept": [lambda each: False],
    "signal": [lambda each: "a signal"],
    "debounce": [1],
    "when_busy": [WhenBusy.SKIP, WhenBusy.KEEP_LATEST, WhenBusy.REPLACE],
}


def random_options(rng, choices):
    options = {name: rng.choice(each) for name, each in choices.items() if rng.random() < 0.4}
    if "debounce" in options or "when_busy" in options:
        options.pop("batch", None)
    return options


async def test_every_accepted_trigger_reaches_a_handler_through_any_rolling_deploy(system):
    async with system:
        for seed in range(14):
            rng, handler, name = random.Random(seed), Handler(), f"seed {seed}"
            may_drop = bool(seed % 2)
            before = random_options(rng, OPTIONS)
            after = random_options(rng, OPTIONS | DROPPING if may_drop else OPTIONS)
            payloads = [f"{rng.choice('abc')}{number}" for number in range(20)]

            old = await system.start(handler, name, **before)
            handles = await old.submit_many(payloads[:10])
            await system.wait(rng.choice([0, 1.5]))
            new = await system.start(handler, name, **after)
            for payload in payloads[10:]:
                handles.append(await (old if may_drop else rng.choice([old, new])).submit(payload))
                await system.wait(0.1)
            await system.stop(old)
            handler.overlapped.clear()
            for handle in handles:
                await system.end_of(handle)
            context = (seed, before, after)
            assert {(await each.record()).status for each in handles} == {"completed"}, context
            assert set(handler.seen) == set(payloads), context
            if after.get("key") is first_letter and "batch" not in before:
                assert not handler.overlapped, context
            totals = await new.inspector.statistics()
            assert (totals.pending, totals.running) == (0, 0), context
            await system.stop(new)
