from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

import attrs
import pytest
import trio

from tests.harness import Manual
from trio_ambient import AmbientError, Defer, FailRun, Retry, StepFailed, current_run
from trio_ambient.run import journal

from .system import Log, outline


@attrs.frozen
class Payment:
    amount: Decimal
    at: datetime


async def test_a_finished_step_is_not_repeated_by_a_retry_or_an_unload(system):
    log = Log()

    async def handler(trigger):
        run = current_run()
        log.append("top")
        first = await run.step("first", log.do, "first")
        await run.sleep("nap", 10)
        return [first, await run.step("second", log.fail, "second", 1)]

    async with system:
        ambient = await system.start(handler, retry=Retry(2))
        handle = await ambient.submit(None)
        assert await system.result_of(handle) == ["first", "second"]
        assert log == ["top", "first", "top", "second", "top", "second"]
        assert (await handle.record()).attempts == 2
        assert await outline(handle) == [
            ("step", "first", "completed"),
            ("sleep", "nap", "completed"),
            ("step", "second", "completed"),
        ]


async def test_the_first_call_and_a_replay_give_the_same_value(system):
    payment, seen = Payment(Decimal("1.10"), datetime(2030, 1, 1, tzinfo=UTC)), []

    async def typed() -> Payment:
        return payment

    async def untyped():
        return (1, {2: payment.amount})

    async def handler(trigger):
        run = current_run()
        seen.append((await run.step("typed", typed), await run.step("untyped", untyped)))
        await run.sleep("nap", 10)

    async with system:
        await system.result_of(await (await system.start(handler)).submit(None))
    assert seen == [(payment, [1, {"2": "1.10"}])] * 2


async def test_each_use_of_a_name_in_a_loop_is_an_entry_with_a_key_of_its_own(system):
    keys = []

    async def count():
        keys.append(current_run().step_id)
        if len(keys) == 2:
            raise ConnectionError
        return len(keys)

    async def handler(trigger):
        return [await current_run().step("count", count) for _ in range(3)]

    async with system:
        ambient = await system.start(handler, retry=Retry(2))
        assert await system.result_of(await ambient.submit(None)) == [1, 3, 4]
    assert keys[1] == keys[2] and len(set(keys)) == 3


async def test_a_caught_failure_is_remembered(system):
    log, errors = Log(), []

    async def handler(trigger):
        run = current_run()
        try:
            await run.step("card", log.fail, "card", 1)
        except StepFailed as error:
            errors.append((error.step, error.error_type, error.message, type(error.__cause__)))
        await run.sleep("nap", 10)

    async with system:
        handle = await (await system.start(handler)).submit(None)
        await system.result_of(handle)
        assert (await handle.steps())[0].error == "ConnectionError: card is down"
    assert log == ["card"]
    assert errors == [("card", "ConnectionError", "card is down", ConnectionError)] * 2


async def test_a_failure_in_the_final_group_is_forgotten_with_the_cancels_that_it_caused(system):
    log = Log()

    async def handler(trigger):
        run = current_run()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run.step, "slow", log.slow, "slow", 2)
            nursery.start_soon(run.sleep, "nap", 3)
            nursery.start_soon(run.step, "flaky", log.fail, "flaky", 1)

    async with system:
        ambient = await system.start(handler, retry=Retry(2, on=ConnectionError))
        await system.result_of(await ambient.submit(None))
    assert log == ["flaky", "flaky", "slow"]


async def test_a_step_has_its_own_retry_and_timeout(system):
    log = Log()

    async def handler(trigger):
        run = current_run()
        await run.step("flaky", log.fail, "flaky", 2, retry=Retry(3))
        await run.step("stuck", log.slow, "stuck", 99, retry=Retry(2), timeout=timedelta(seconds=2))

    async with system:
        error = await system.error_of(await (await system.start(handler)).submit(None), 15)
    assert log == ["flaky"] * 3
    assert "'stuck'" in error and "timeout of 2 s" in error


async def test_fail_run_passes_through_a_step(system):
    async def refuse():
        raise FailRun("no such order", retry=False)

    async def handler(trigger):
        await current_run().step("look up", refuse, retry=Retry(5))

    async with system:
        handle = await (await system.start(handler, retry=Retry(5))).submit(None)
        assert "FailRun" in (error := await system.error_of(handle)) and "no such order" in error
        assert (await handle.record()).attempts == 1


@pytest.mark.parametrize("repeatable", [True, False])
async def test_an_interrupted_step_runs_again_only_if_it_is_repeatable(stored, repeatable):
    log = Log()

    async def send():
        log.append("send")
        await trio.sleep(1)

    async def handler(trigger):
        await current_run().step("mail", send, repeatable=repeatable)

    async with stored:
        handle = await (first := await stored.start(handler)).submit(None)
        await stored.settle()
        await stored.stop(first)
        second = await stored.start(handler, retry=Retry(3))
        if not repeatable:
            assert "may or may not have taken effect" in await stored.error_of(handle)
            assert log == ["send"]
            await second.inspector.retry(handle.id)
        await stored.result_of(handle)
    assert log == ["send"] * 2


async def test_a_failed_step_that_is_not_repeatable_is_not_retried(system):
    log = Log()

    async def handler(trigger):
        await current_run().step("mail", log.fail, "mail", 1, repeatable=False)

    async with system:
        await system.error_of(await (await system.start(handler, retry=Retry(3))).submit(None))
    assert log == ["mail"]


async def test_other_arguments_fail_the_run_until_its_dead_letter_is_retried(system):
    log, amounts = Log(), iter([1, 2, 3, 3])

    async def charge(client, amount):
        return await log.do(amount)

    async def handler(trigger):
        run = current_run()
        await run.step("look up", log.do, "look up")
        try:
            charged = await run.step("charge", charge, object(), next(amounts))
        except AmbientError:
            charged = "a guess"
        await run.sleep("nap", 10)
        return charged

    async with system:
        ambient = await system.start(handler, retry=Retry(5))
        handle = await ambient.submit(None)
        assert "'charge' was recorded with other arguments" in await system.error_of(handle)
        await ambient.inspector.retry(handle.id)
        assert await system.result_of(handle) == 3
    assert log == ["look up", 1, 3]


async def test_a_replay_of_changed_code_fails_rather_than_hangs(system):
    log, names = Log(), ["a", "b", "c"]

    async def handler(trigger):
        run = current_run()
        async with trio.open_nursery() as nursery:
            for delay, name in enumerate(names):
                nursery.start_soon(run.step, name, log.slow, name, delay if name == "a" else 1)
        names.remove("a")
        await run.sleep("nap", 5)

    async with system:
        error = await system.error_of(await (await system.start(handler)).submit(None))
    assert "no longer comes to 'a'" in error and len(log) == 3


async def test_a_defer_from_a_step_keeps_the_journal(system):
    log = Log()

    async def busy():
        if await log.do("busy") and log.count("busy") < 3:
            raise Defer(5)

    async def handler(trigger):
        await current_run().step("first", log.do, "first")
        await current_run().step("busy", busy)

    async with system:
        record = await system.end_of(await (await system.start(handler)).submit(None))
    assert (record.status, record.attempts, log) == ("completed", 1, ["first", *["busy"] * 3])


async def nothing(*_):
    pass


async def one_name_in_two_tasks(run):
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(run.step, "same", nothing)


async def under_a_deadline(run):
    with trio.move_on_after(5):
        await run.sleep("nap", 10)


async def defer_after_a_step(run):
    await run.step("first", nothing)
    raise Defer(1)


async def too_many_steps(run):
    for _ in range(21):
        await run.step("again", nothing)


async def give(value):
    return value


async def huge():
    return "x" * 2**21


MISTAKES = {
    "two tasks use the name 'same'": one_name_in_two_tasks,
    "pass `timeout=`": under_a_deadline,
    "use `run.sleep`": defer_after_a_step,
    "at most 20 steps": too_many_steps,
    "must be text, not int": lambda run: run.step(7, nothing),
    "1 to 1,000 characters": lambda run: run.sleep("", 1),
    "is not async": lambda run: run.step("plain", len, "text"),
    "without calling them": lambda run: run.step("called", None),
    "takes no `retry`": lambda run: run.step("a", nothing, retry=Retry(2), repeatable=False),
    "may not wait": lambda run: run.step("outer", partial(run.sleep, "inner", 1)),
    "hold another step": lambda run: run.step("outer", partial(run.step, "inner", nothing)),
    "object": lambda run: run.step("no value", give, object()),
    "the limit is 1,048,576": lambda run: run.step("huge", huge),
    "cannot be negative": lambda run: run.sleep("nap", -1),
    "with a time zone": lambda run: run.sleep("nap", datetime(2030, 1, 1)),
    "to must be": lambda run: run.call("child", 1, to="warehouse"),
    "not one str": lambda run: run.map("children", "abc"),
}


async def test_each_mistake_makes_a_dead_letter_that_names_it(system, monkeypatch):
    monkeypatch.setattr(journal, "MAX_ENTRIES", 20)

    async def handler(trigger):
        await MISTAKES[trigger.payload](current_run())

    async with system:
        ambient = await system.start(handler)
        for expected in MISTAKES:
            assert expected in await system.error_of(await ambient.submit(expected))


async def test_deadlines_inside_a_step_and_around_the_agent_are_fine(system):
    async def hurried():
        with trio.move_on_after(1):
            await trio.sleep_forever()

    async def handler(trigger):
        await current_run().step("hurried", hurried)
        await current_run().sleep("nap", 8)

    async with system:
        ambient = await system.start(handler, timeout=3)
        ambient.wrap_runs(lambda run: trio.move_on_after(60))
        await system.result_of(await ambient.submit(None))


@pytest.mark.parametrize("is_undone", [True, False])
async def test_a_dead_letter_is_delivered_again_only_if_that_repeats_no_step(system, is_undone):
    log, source = Log(), Manual()

    async def handler(trigger):
        await current_run().step("charge", log.do, "charge", undo=log.undo if is_undone else None)
        await current_run().step("mail", log.fail, "mail", 1)

    async with system:
        ambient = await system.start(handler, sources=source)
        for _ in range(2):
            await source.send(None, id="same")
            await system.wait(5)
        if not is_undone:
            assert log == ["charge", "mail"]
            [dead] = (await ambient.inspector.find_runs()).runs
            await ambient.inspector.retry(dead.id)
            await system.result_of(ambient.handle(dead.id))
    assert log == ["charge", "mail", *["undo charge", "charge"] * is_undone, "mail"]
