from functools import partial

import attrs
import pytest
import trio

from trio_ambient import (
    AmbientAgent,
    AmbientError,
    Batch,
    Retry,
    Tenants,
    WhenBusy,
    current_run,
    open_store,
)

from .system import Log, race


@attrs.frozen
class Doubled:
    value: int


async def double(trigger) -> Doubled:
    await current_run().sleep("think", abs(trigger.payload))
    if trigger.payload < 0:
        raise ValueError("it is negative")
    return Doubled(2 * trigger.payload)


async def children_of(ambient, handle):
    page = await ambient.inspector.find_runs(parent_id=handle.id)
    return {run.trigger.payload: run.status for run in page.runs}


async def test_children_give_their_results_in_order_as_their_handlers_class(system):
    async def parent(trigger):
        run = current_run()
        results = [await run.call("one", 3, to=worker), *await run.map("all", [5, 0, 2], to=worker)]
        assert await run.map("none", [], to=worker) == []
        return [each.value for each in results]

    async with system:
        worker, ambient = await system.start(double), await system.start(parent)
        handle = await ambient.submit(None)
        await system.wait(2)
        assert (await handle.record()).waiting_for.reason == "children"
        assert await system.result_of(handle) == [6, 10, 0, 4]
        assert await children_of(ambient, handle) == dict.fromkeys([3, 5, 0, 2], "completed")
        assert [len(step.child_ids) for step in await handle.steps()] == [1, 3, 0]
        child = await worker.handle((await handle.steps())[0].child_ids[0]).record()
        assert child.parent_id == handle.id


async def test_a_tree_needs_only_one_slot_and_no_room_in_the_backlog(system):
    async def count(trigger):
        below = [trigger.payload - 1] * 3 if trigger.payload else []
        return 1 + sum(await current_run().map("below", below))

    async with system:
        ambient = await system.start(count, max_concurrent_triggers=1, max_pending=1)
        assert await system.result_of(await ambient.submit(3)) == 40


async def test_a_failed_child_cancels_the_rest_of_its_map(system):
    async def parent(trigger):
        try:
            await current_run().map("all", [0, 50, -2], to=worker)
        except AmbientError as error:
            await current_run().sleep("nap", 5)
            return [error.code, "it is negative" in error.message]

    async with system:
        worker, ambient = await system.start(double), await system.start(parent)
        handle = await ambient.submit(None)
        assert await system.result_of(handle, within=10) == ["run.dead", True]
        assert await children_of(ambient, handle) == {0: "completed", 50: "cancelled", -2: "dead"}


async def test_a_cancelled_or_filtered_child_raises_in_its_parent(system):
    async def parent(trigger):
        try:
            await current_run().call("one", trigger.payload, to=worker)
        except AmbientError as error:
            return error.code

    async with system:
        worker = await system.start(double, accept=lambda each: each.payload != 1)
        filtered, cancelled = await (await system.start(parent)).submit_many([1, 50])
        await system.wait(2)
        await worker.handle((await cancelled.steps())[0].child_ids[0]).cancel()
        assert await system.result_of(filtered) == "run.skipped"
        assert await system.result_of(cancelled) == "run.cancelled"


async def test_a_retry_runs_again_only_the_children_that_did_not_complete(system):
    log = Log()

    async def child(trigger):
        await current_run().sleep("think", trigger.payload)
        return await log.fail(trigger.payload, trigger.payload == 2)

    async def parent(trigger):
        return await current_run().map("all", [1, 2, 6], to=worker)

    async with system:
        worker, ambient = await system.start(child), await system.start(parent, retry=Retry(2))
        assert await system.result_of(await ambient.submit(None)) == [1, 2, 6]
    assert log == [1, 2, 2, 6]


async def test_the_loser_of_a_race_is_cancelled_and_has_ended_before_its_parent(system):
    async def child(trigger):
        try:
            await trio.sleep(trigger.payload)
            return trigger.payload
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(3)

    async def parent(trigger):
        return await race(*(partial(current_run().call, f"c{n}", n, to=worker) for n in (2, 50)))

    async with system:
        worker, ambient = await system.start(child), await system.start(parent)
        handle = await ambient.submit(None)
        assert await system.result_of(handle, within=12) == 2
        assert await children_of(ambient, handle) == {2: "completed", 50: "cancelled"}


async def test_a_cancel_goes_down_a_tree_while_no_worker_is_up_and_a_shutdown_does_not(stored):
    async def node(trigger):
        if trigger.payload:
            await current_run().call("below", trigger.payload - 1)
        await current_run().sleep("nap", 20)

    async with stored:
        first = await stored.start(node)
        cancelled, spared = await first.submit_many([2, 2])
        await stored.wait(0.5)
        await stored.stop(first)
        await cancelled.cancel()
        second = await stored.start(node)
        assert (await stored.end_of(cancelled, within=3)).status == "cancelled"
        await stored.result_of(spared)
        totals = await second.inspector.statistics()
        assert (totals.completed, totals.cancelled) == (3, 3)


@pytest.mark.parametrize(
    "flow", [{"when_busy": WhenBusy.SKIP}, {"when_busy": WhenBusy.REPLACE}, {"debounce": 1}, {}]
)
async def test_children_borrow_their_parents_key_one_at_a_time(system, flow):
    log = Log()

    async def handler(trigger):
        if trigger.payload == "parent":
            return await current_run().map("all", ["a", "b"])
        log.append(f"+{trigger.payload}")
        return await log.slow(f"-{trigger.payload}", 2)

    async with system:
        ambient = await system.start(handler, key=lambda each: "same", **flow)
        handles = [await ambient.submit("parent")]
        if not flow:
            handles.append(await ambient.submit("next"))
        for handle in handles:
            await system.result_of(handle)
    assert log == ["+a", "-a", "+b", "-b", *([] if flow else ["+next", "-next"])]


async def test_children_are_not_batched(system):
    async def count(triggers):
        return len(triggers)

    async def parent(trigger):
        return await current_run().map("all", range(3), to=worker)

    async with system:
        worker = await system.start(count, batch=Batch(10))
        handle = await (await system.start(parent)).submit(None)
        assert await system.result_of(handle, within=2) == [1, 1, 1]


@pytest.mark.parametrize("has_tenants", [True, False])
async def test_a_child_has_its_parents_tenant_and_hears_signals_since_its_root(system, has_tenants):
    async def child(trigger):
        return [current_run().tenant, (await current_run().wait_for("go")).payload]

    async def parent(trigger):
        await current_run().sleep("nap", 3)
        return await current_run().call("one", "another", to=worker)

    async with system:
        tenants = Tenants(lambda each: each.payload, max_running=1)
        worker = await system.start(child, tenants=tenants if has_tenants else None)
        handle = await (await system.start(parent, tenants=tenants)).submit("acme")
        await system.wait(1)
        await worker.signal("go", "early", tenant="acme" if has_tenants else None)
        assert await system.result_of(handle) == ["acme", "early"]


async def test_the_children_of_a_run_with_no_tenant_have_their_own_if_they_name_one(system):
    async def child(trigger):
        return [current_run().tenant, (await current_run().wait_for("go")).payload]

    async def nightly(trigger):
        return await current_run().map("each", [{"team": "a"}, {"team": "b"}, {}], to=worker)

    async with system:
        worker = await system.start(child, tenants=Tenants(lambda each: each.payload["team"]))
        handle = await (await system.start(nightly)).submit(None)
        for number, tenant in enumerate([Tenants.NONE, "a", "b"]):
            await worker.signal("go", number, tenant=tenant)
        assert await system.result_of(handle) == [["a", 1], ["b", 2], [None, 0]]


async def test_a_parent_and_its_child_share_a_tenants_one_slot(system):
    async def handler(trigger):
        return trigger.payload and await current_run().call("below", trigger.payload - 1)

    async with system:
        ambient = await system.start(handler, tenants=Tenants(lambda each: "t", max_running=1))
        assert await system.result_of(await ambient.submit(3), within=0.5) == 0


async def test_two_trees_that_need_each_others_keys_do_not_wait_for_ever(system):
    async def handler(trigger):
        if len(trigger.payload) == 2:
            await current_run().sleep("until both hold a key", 1)
            try:
                await current_run().call("other", trigger.payload[1])
            except AmbientError as error:
                return error.code
        return None

    async with system:
        ambient = await system.start(handler, key=lambda each: each.payload[0])
        results = [await system.result_of(h) for h in await ambient.submit_many(["ab", "ba"])]
    assert "run.deadlock" in results and set(results) <= {"run.deadlock", None}


async def test_a_tree_that_calls_itself_without_end_stops_at_a_depth(system):
    async def handler(trigger):
        await current_run().call("again", trigger.payload + 1)

    async with system:
        ambient = await system.start(handler, retry=Retry(3))
        assert "at most 20 deep" in await system.error_of(await ambient.submit(0))
        assert (await ambient.inspector.statistics()).dead == 21


async def test_a_child_in_another_store_is_refused(system, tmp_path):
    async def parent(trigger):
        await current_run().call("one", 1, to=elsewhere.queue("double"))

    async with open_store(tmp_path / "other.db") as elsewhere, system:
        handle = await (await system.start(parent)).submit(None)
        assert "need the same store" in await system.error_of(handle)
        assert (await elsewhere.queue("double").statistics()).pending == 0


async def test_a_child_of_an_agent_in_memory_that_is_not_running_fails_its_call():
    async def parent(trigger):
        await current_run().call("one", 1, to=AmbientAgent.from_handler(double))

    async with trio.open_nursery() as nursery:
        await nursery.start((ambient := AmbientAgent.from_handler(parent)).run)
        with pytest.raises(AmbientError, match="'double' is not running"):
            await (await ambient.submit(None)).result()
        await ambient.drain()


async def test_a_drain_does_not_sit_out_its_timeout_for_a_parent(system):
    async def handler(trigger):
        if trigger.payload:
            return await current_run().call("below", 0)
        return await current_run().sleep("nap", 10_000)

    async with system:
        ambient = await system.start(handler)
        handle = await ambient.submit(1)
        await system.settle()
        ambient.request_drain(1000)
        await system.wait(3)
        assert ambient.status == "stopped"
        assert (await handle.record()).status == ("suspended" if system.store else "cancelled")
