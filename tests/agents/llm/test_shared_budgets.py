"""Named budgets, the limit on requests, and budgets that change between restarts."""

from collections import Counter
from datetime import timedelta
from unittest.mock import Mock

import pytest
import trio

from tests.queues import eventually, record_when, result_of, serving, store_at
from tests.runs.world import World
from trio_ambient import (
    AmbientAgent,
    Budget,
    LlmAgent,
    ParallelAgent,
    Runner,
    Spending,
    Tenants,
    Usage,
    current_run,
    open_store,
)
from trio_ambient.queue import budgets
from trio_ambient.testing import MockWallClock, ScriptedModel
from trio_ambient.worker import dispatcher

from .chat import call
from .test_in_runs import HOUR, bot, is_out_of_budget


def ambient_of(name, store, budget=None, **options):
    return AmbientAgent.from_agent(bot(*"123456", name=name), store=store, budget=budget, **options)


@pytest.mark.parametrize("limit", [{"tokens": 200}, {"requests": 2}, {"usd": 2}], ids=str)
async def test_budgets_of_one_name_are_one(location_or_none, mock_clock, limit):
    def budget(name):
        return Budget(timedelta(hours=1), name=name, prices={"scripted": (1e4, 1e4)}, **limit)

    mock_clock.rate = 1
    async with store_at(location_or_none, clock=MockWallClock()) as store:
        a, b = ambient_of("a", store, budget("ours")), ambient_of("b", store, budget("ours"))
        apart = ambient_of("c", store, budget("theirs"))
        async with serving(a, b, apart):
            for ambient in (a, b, apart):
                await result_of(await ambient.submit("first"))
            assert await is_out_of_budget(second := await a.submit("second"))
            assert await b.inspector.spending() == Spending(200, 2.0, 2)
            assert await apart.inspector.spending() == Spending(100, 1.0, 1)
            mock_clock.jump(HOUR + 60)
            assert await result_of(second) == "2"


async def test_a_name_is_shared_between_memory_and_a_store_and_each_has_its_own_limit(location):
    stored = ambient_of("a", location, Budget(HOUR, requests=2, name="ours"))
    in_memory = ambient_of("b", None, Budget(HOUR, tokens=300, name="ours"))
    async with serving(stored, in_memory):
        for ambient in (in_memory, stored):
            await result_of(await ambient.submit(1))
        assert await is_out_of_budget(await stored.submit(2))
        await result_of(await in_memory.submit(2))
        assert await is_out_of_budget(await in_memory.submit(3))


async def test_a_tenants_named_budget_is_its_own_in_every_queue(location_or_none):
    tenants = Tenants(lambda trigger: trigger.payload, budget=Budget(HOUR, requests=1, name="n"))
    async with store_at(location_or_none) as store:
        a, b = (ambient_of(name, store, tenants=tenants) for name in "ab")
        async with serving(a, b):
            await result_of(await a.submit("ana"))
            await result_of(await b.submit("bo"))
            assert await is_out_of_budget(await b.submit("ana"))


@pytest.mark.parametrize(("limit", "overshoot"), [({"tokens": 2000}, 15), ({"requests": 20}, 0)])
async def test_two_agents_on_two_replicas_keep_to_one_budget(location, limit, overshoot):
    """Each replica has a Trio of its own, so that they share nothing but the store."""
    requests, slots, runs = [], 4, 15

    async def reply(request):
        requests.append(request)
        await trio.sleep(0.02)
        return "ok"

    async def replica():
        async def all_are_at_rest():
            records = await store.runs(limit=4 * runs)
            waits = {
                run.waiting_for and run.waiting_for.reason
                for run in records
                if run.status != "completed"
            }
            return len(records) == 4 * runs and waits == {"budget"}

        async with open_store(location) as store:
            agents = [
                AmbientAgent.from_agent(
                    LlmAgent(name, ScriptedModel(*[reply] * 2 * runs, usage=Usage(80, 20))),
                    store=store,
                    budget=Budget(HOUR, name="provider", **limit),
                    max_concurrent_triggers=slots,
                )
                for name in ("a", "b")
            ]
            async with serving(*agents):
                for agent in agents:
                    await agent.submit_many(range(runs))
                await eventually(all_are_at_rest, 60)
                assert await agents[0].inspector.spending() == Spending(
                    100 * len(requests), 0, len(requests)
                )

    async with open_store(location), trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(trio.to_thread.run_sync, trio.run, replica)
    assert 20 <= len(requests) <= 20 + overshoot < 20 + 4 * slots


@pytest.mark.parametrize("given_to", ["the agents", "their tenants"])
async def test_one_unnamed_budget_for_two_running_agents_is_refused(location_or_none, given_to):
    budget = Budget(HOUR, tokens=100)
    options = (
        {"budget": budget} if given_to == "the agents" else {"tenants": Tenants(str, budget=budget)}
    )
    async with store_at(location_or_none) as store:
        a, b = (ambient_of(name, store, **options) for name in "ab")
        async with serving(a):
            with pytest.raises(ValueError, match="'b' and 'a' were given the same Budget"):
                await b.run()
        async with serving(b):
            assert await result_of(await b.submit(1)) == "1"


async def test_one_name_with_two_lengths_is_refused():
    a, b = (ambient_of(str(per), None, Budget(per, tokens=1, name="n")) for per in (60, HOUR))
    async with serving(a):
        with pytest.raises(ValueError, match="'n' has per=3600"):
            await b.run()


@pytest.mark.parametrize(
    "arguments",
    [{"requests": 0}, {"requests": 1.5}, {"tokens": 1, "name": 7}],
)
def test_a_bad_name_or_number_of_requests(arguments):
    with pytest.raises((TypeError, ValueError), match=list(arguments)[-1]):
        Budget(60, **arguments)


async def ask(agent):
    await Runner(agent, app_name="app").invoke("user", "session", "go", emit=ignore)


async def ignore(event):
    pass


@pytest.mark.parametrize(
    ("per", "where", "loads", "requests"),
    [
        (0.9, "agent", 1, 3),
        (0.9, "step", 1, 3),
        (HOUR, "step", 2, 3),  # only its first request starts it over
        (HOUR, "step that is not repeatable", 1, 3),
        (HOUR, "agent", 4, 3),
    ],
)
async def test_a_short_wait_does_not_unload_a_run_and_no_wait_repeats_a_request(
    location_or_none, mock_clock, per, where, loads, requests
):
    async def work():
        pass

    async def handler(trigger):
        await current_run().step("ask", ask, agent, repeatable=where == "step")

    def count_loads(run):
        counts[run.trigger.payload] += 1
        return trio.CancelScope()

    counts, world = Counter(), World()
    agent = bot("first", call("work"), call("work"), "done", tools=[work])
    async with store_at(location_or_none, clock=world.clock) as world.store:
        queue = world.store and world.store.queue("q", lease=1e9)
        options = {"name": "q", "queue": queue, "budget": Budget(per, requests=1)}
        if where == "agent":
            ambient = AmbientAgent.from_agent(agent, **options)
        else:
            ambient = AmbientAgent.from_handler(handler, **options)
        ambient.wrap_runs(count_loads)
        async with serving(ambient):
            await (await ambient.submit("spends it")).result()
            handle = await ambient.submit("waits")
            await world.settle()
            for made in range(requests):
                assert len(agent.model.requests) == 1 + made
                await world.wait(per + 0.01)
            assert (await handle.record()).status == "completed"
    assert (counts["waits"], len(agent.model.requests)) == (loads, 1 + requests)


@pytest.mark.parametrize("max_idle", [dispatcher.MAX_IDLE, 5])
async def test_a_backlog_keeps_to_a_rate_limit_at_little_cost(
    autojump_clock, monkeypatch, max_idle
):
    async def reply(request):
        times.append(trio.current_time())
        await trio.sleep(0.3)
        return "ok"

    times, runs = [], 100
    monkeypatch.setattr(dispatcher, "MAX_IDLE", max_idle)
    monkeypatch.setattr(budgets, "admit_request", asked := Mock(wraps=budgets.admit_request))
    ambient = AmbientAgent.from_agent(bot(*[reply] * runs), budget=Budget(1, requests=5))
    async with serving(ambient):
        for handle in await ambient.submit_many(range(runs)):
            await handle.result()
    assert min(later - time for time, later in zip(times, times[5:], strict=False)) > 0.999
    assert times[-1] - times[0] < runs / 5
    assert asked.call_count < 5 * runs


async def test_a_drain_does_not_wait_for_the_line(location, mock_clock):
    world, agent = World(), bot(*["ok"] * 20)
    async with open_store(location, clock=world.clock) as world.store:
        ambient = AmbientAgent.from_agent(agent, store=world.store, budget=Budget(0.9, requests=1))
        async with serving(ambient):
            await ambient.submit_many(range(20))
            await world.settle()
            ambient.request_drain(HOUR)
            await world.wait(1)
            assert (ambient.status, len(agent.model.requests)) == ("stopped", 2)


@pytest.mark.parametrize("later", [Budget(HOUR, tokens=10**9), None], ids=["raised", "removed"])
async def test_runs_go_on_after_a_restart_with_another_budget(location, later):
    async with open_store(location) as store:
        async with serving(ambient_of("a", store, Budget(HOUR, tokens=100))) as before:
            await result_of(await before.submit("spends it"))
            delayed = await before.submit("for later", delay=HOUR / 2)
            assert await is_out_of_budget(waiting := await before.submit("waits"))
        async with serving(ambient_of("a", store, later)):
            assert await result_of(waiting) == "1"
            assert (await delayed.record()).waiting_for.reason == "delay"


async def test_a_branch_goes_on_under_a_raised_budget_while_another_waits_for_a_person(location):
    async def confirm():
        return await current_run().ask("Go on?")

    async def after_the_first(request):
        await eventually(ambient.approvals)
        return call("work")

    async def work():
        pass

    def version(requests, *replies):
        team = [bot(call("confirm"), name="asks", tools=[confirm]), bot(*replies, tools=[work])]
        budget = Budget(HOUR, requests=requests)
        return AmbientAgent.from_agent(ParallelAgent("team", team), store=location, budget=budget)

    async with serving(ambient := version(2, after_the_first)):
        handle = await ambient.submit("go")
        await record_when(handle, lambda run: run.status == "suspended")
    async with serving(version(3, "done")):
        await record_when(handle, lambda run: run.usage.output_tokens == 60)


async def test_runs_that_an_old_worker_puts_to_sleep_during_a_deploy_go_on(location, mock_clock):
    world = World()
    async with open_store(location, clock=world.clock) as world.store:
        old, new = (
            AmbientAgent.from_agent(
                bot(*["ok"] * 300, name="a"),
                queue=world.store.queue("a", lease=1e9),
                budget=Budget(HOUR, requests=requests),
                max_concurrent_triggers=32,
            )
            for requests in (1, 1000)
        )
        new.pause()
        async with serving(new):
            async with serving(old):
                await old.submit_many(range(300))  # more than one transaction wakes
                await world.settle()
            new.resume()
            await world.settle()
            assert (await new.inspector.statistics()).pending > 0
            await world.wait(61)
            assert (await new.inspector.statistics()).completed == 300
