"""`from_handler`, `from_agent`, `run_once` and `drain_all`."""

import threading
from datetime import UTC, datetime

import pytest
import trio

from tests.harness import Manual, first_letter, until
from trio_ambient import (
    AmbientAgent,
    AmbientError,
    Batch,
    ChannelSource,
    CronTrigger,
    Defer,
    Event,
    FunctionAgent,
    IntakeClosed,
    MissedTickPolicy,
    Retry,
    RunnerTriggerConfig,
    RunTimedOut,
    SequentialAgent,
    WebhookTrigger,
    current_run,
    drain_all,
    open_store,
)
from trio_ambient.testing import run_once

from .world import code_of


async def double(trigger):
    return trigger.payload * 2


async def count_turns(ctx):
    ctx.state["turns"] = ctx.state.get("turns", 0) + 1
    return f"{ctx.user_content.text()} {ctx.state['turns']}"


async def test_run_opens_and_closes_a_location_and_handles_outlive_it(location):
    threads, ambient = threading.active_count(), AmbientAgent.from_handler(double, store=location)
    early = await ambient.submit(2)
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        assert await early.result() == 4
        await ambient.drain()
    await until(lambda: threading.active_count() <= threads)
    assert (await ambient.handle(early.id).record()).queue == ambient.name == "double"


@pytest.mark.parametrize(
    ("session", "turns"), [(None, [1, 1, 1]), ("all", [1, 2, 3]), (first_letter, [1, 1, 2])]
)
async def test_an_agent_s_sessions(location_or_none, session, turns):
    ambient = AmbientAgent.from_agent(
        FunctionAgent("bot", count_turns),
        store=location_or_none,
        session=session,
        prompt="turn",
        user_id="me",
    )
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        handles = [await ambient.submit(payload) for payload in ("a1", "b1", "a2")]
        assert [await each.result() for each in handles] == [f"turn {n}" for n in turns]
        await ambient.drain()
    if location_or_none:
        async with open_store(location_or_none) as store:
            assert len(await store.sessions.list("bot", "me")) == turns.count(1)


async def test_the_store_gives_a_schedule_its_watermark(location):
    ticks = []

    async def note(trigger):
        ticks.append(trigger.payload["missed_count"])

    for hour in (0, 5):
        cron = CronTrigger(
            "@hourly",
            missed_tick_policy=MissedTickPolicy.COALESCE_ONE,
            clock=lambda hour=hour: datetime(2030, 1, 1, hour, 30, tzinfo=UTC),
        )
        ambient = AmbientAgent.from_handler(note, cron, store=location)
        async with trio.open_nursery() as nursery:
            await nursery.start(ambient.run)
            await until(lambda hour=hour: len(ticks) == bool(hour))
            await ambient.drain()
    assert ticks == [5]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_debounce": 5}, ValueError, "without `debounce`"),
        ({"store": "a.db", "max_remembered": 5}, ValueError, "no effect with a store"),
        ({"version": first_letter}, ValueError, "`version` has no effect"),
        ({"config": RunnerTriggerConfig("me")}, TypeError, "'config'"),
        ({"store": 5}, TypeError, "store is"),
        ({"store": "mysql://host/db"}, AmbientError, "store.bad_url"),
        ({"name": ""}, ValueError, "name"),
        ({"batch": 5}, TypeError, "Batch"),
        ({"priority": 5}, TypeError, "plain function"),
    ],
)
def test_the_new_constructors_refuse_what_has_no_effect(options, error, message):
    with pytest.raises(error, match=message):
        AmbientAgent.from_handler(double, **options)


@pytest.mark.parametrize(
    "unused", [{"max_debounce": 5}, {"config": RunnerTriggerConfig("me")}, {"intake_only": True}]
)
def test_the_plain_constructor_refuses_it_too(unused):
    with pytest.raises(ValueError, match=f"`{next(iter(unused))}`"):
        AmbientAgent(None, handler=double, **unused)


async def test_two_handlers_cannot_share_a_queue_s_name_unnoticed(tmp_path, nursery, caplog):
    def make(fn):
        return AmbientAgent.from_handler(fn, store=tmp_path / "a.db", name="q")

    for ambient in (first := make(double), twin := make(double)):
        await nursery.start(ambient.run)
    assert await code_of(make(count_turns).run()) == "agent.ambient.queue_in_use"
    async with open_store(tmp_path / "a.db") as store:
        older = AmbientAgent(None, handler=count_turns, queue=store.queue("q"))
        await nursery.start(older.run)
        await drain_all([first, twin, older])
    assert "a different handler" in caplog.text


@pytest.mark.parametrize("has_run_before", [False, True])
async def test_a_drain_before_run_has_started_is_not_lost(location_or_none, has_run_before):
    webhook = WebhookTrigger(0, "/hook")
    ambient = AmbientAgent.from_handler(double, webhook, store=location_or_none)
    with trio.fail_after(20):
        if has_run_before:
            ambient.request_drain()
            await ambient.run()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ambient.run)
            await ambient.drain()
            assert ambient.status == "stopped"
        ambient.request_drain()  # for the run that has ended, and so not for the next
        async with trio.open_nursery() as nursery:
            await nursery.start(ambient.run)
            assert await (await ambient.submit(1)).result() == 2
            await ambient.drain()


async def test_in_memory_only_the_latest_finished_runs_are_found_by_id(autojump_clock):
    ambient = AmbientAgent.from_handler(double)
    assert await code_of(ambient.handle("e-1").record()) == "run.not_found"
    with pytest.raises(IntakeClosed, match="not running"):
        await ambient.submit(1)
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        handles = [await ambient.submit(number) for number in range(1010)]
        await ambient.submit("too late for the drain", delay=60)
        await ambient.drain()
    assert trio.current_time() == 0
    assert sum([await each.result() for each in handles]) == 1009 * 1010
    assert await ambient.handle(handles[-1].id).result() == 2018
    assert await code_of(ambient.handle(handles[0].id).result()) == "run.not_found"


async def test_in_memory_a_submitted_id_is_remembered_while_its_run_is_open(nursery):
    ambient = AmbientAgent.from_handler(double, max_remembered=2)
    await nursery.start(ambient.run)
    first = await ambient.submit(1, id="later", delay=60)
    for number in range(5):
        await ambient.submit(number)
    assert (await ambient.submit(1, id="later")).id == first.id


@pytest.mark.parametrize("through", ["submit", "a channel"])
async def test_drain_all_keeps_work_that_is_handed_over_and_back(through, autojump_clock):
    agents, channels, seen = {}, {}, []

    async def relay(trigger):
        seen.append(trigger.payload)
        await trio.sleep(1)
        if (target := {"first": "b", "b": "a"}.get(trigger.payload)) is not None:
            await (agents[target].submit if through == "submit" else channels[target].send)(target)

    for name in "ba":
        channels[name], receive = trio.open_memory_channel(1)
        sources = [ChannelSource("channel", receive), outside := Manual()]
        agents[name] = AmbientAgent.from_handler(relay, sources, name=name)
    async with trio.open_nursery() as nursery:
        for ambient in agents.values():
            await nursery.start(ambient.run)
        await outside.send("first")
        nursery.start_soon(drain_all, agents.values())
        await trio.sleep(0.5)
        for refused in (outside.send, agents["b"].submit):
            with pytest.raises(IntakeClosed):
                await refused("from outside")
    assert (seen, round(trio.current_time())) == (["first", "b", "a"], 3)


async def test_run_once_gives_the_result_or_the_run_s_own_error(tmp_path, autojump_clock):
    attempts = []

    async def handler(batch):
        attempts.append(what := batch[0].payload)
        if what == "slow":
            await trio.sleep(9)
        if what in ("follow", "await"):
            child = await current_run().submit("child")
            return await child.result() if what == "await" else None
        return {"fail": lambda: {}["lost"], "defer": defer}.get(what, what.upper)()

    def defer():
        raise Defer(5)

    options = {"retry": Retry(3), "batch": Batch(), "timeout": 5, "accept": lambda t: t.payload}
    options["key"] = lambda trigger: trigger.payload
    ambient = AmbientAgent.from_handler(handler, Manual(), store=tmp_path / "a.db", **options)
    assert [await run_once(ambient, each) for each in ("ok", "follow", "await")] == [
        "OK",
        None,
        "CHILD",
    ]
    for payload, error in [("fail", KeyError), ("defer", Defer), ("slow", RunTimedOut)]:
        with pytest.raises(error):
            await run_once(ambient, payload)
    assert await code_of(run_once(ambient, "")) == "run.skipped"
    assert attempts == ["ok", "follow", "await", "child", "fail", "defer", "slow"]
    assert not list(tmp_path.iterdir())


async def test_an_agent_s_result_is_its_final_output_or_else_its_final_text():
    async def with_output(ctx):
        yield Event(output={"n": 1})
        yield "done"

    async def with_text(ctx):
        yield "thinking"
        yield "done"

    first, second = FunctionAgent("first", with_output), FunctionAgent("second", with_text)
    for agent, result in [
        (first, {"n": 1}),
        (second, "done"),
        (SequentialAgent("both", [first, second]), "done"),
    ]:
        assert await run_once(AmbientAgent.from_agent(agent), None) == result
