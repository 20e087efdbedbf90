"""``ambient.inspector`` gives the same answers in memory, on SQLite and on PostgreSQL."""

from contextlib import asynccontextmanager

import pytest
import trio

import trio_ambient as ta
from tests.harness import Manual, adds_up, until_totals
from trio_ambient.testing import ScriptedModel


async def echo(trigger):
    if trigger.payload.get("fail"):
        raise ValueError("told to fail")
    return trigger.payload


@asynccontextmanager
async def started(ambient):
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        yield ambient.inspector
        nursery.cancel_scope.cancel()
    assert adds_up(ambient.statistics())


async def all_pages(inspector, **filters):
    page = await inspector.find_runs(**filters)
    runs = page.runs
    while page.older is not None:
        page = await inspector.find_runs(**filters, before=page.older)
        runs += page.runs
    return [run.trigger.payload["n"] for run in runs]


async def test_every_filter_alone_and_combined_page_by_page(location_or_none):
    sources = [Manual("even"), Manual('"odd"')]
    ambient = ta.AmbientAgent.from_handler(
        echo,
        sources,
        store=location_or_none,
        key=lambda trigger: ["", "é\0", None][trigger.payload["n"] % 3],
        tenants=ta.Tenants(lambda trigger: "big" if trigger.payload["n"] < 8 else None),
    )
    async with started(ambient) as inspector:
        for n in range(12):
            await sources[n % 2].send({"n": n, "fail": n % 5 == 0}, id=f"t{n}")
        await until_totals(inspector, completed=9, dead=3)
        for filters, expected in [
            ({}, list(range(11, -1, -1))),
            ({"status": "dead"}, [10, 5, 0]),
            ({"source": '"odd"'}, [11, 9, 7, 5, 3, 1]),
            ({"key": ""}, [9, 6, 3, 0]),
            ({"key": "é\0"}, [10, 7, 4, 1]),
            ({"tenant": "big"}, [7, 6, 5, 4, 3, 2, 1, 0]),
            ({"trigger_id": "t4"}, [4]),
            ({"trigger_id": "t4", "status": "dead"}, []),
            ({"source": "even", "status": "dead"}, [10, 0]),
            ({"source": "even", "key": "", "tenant": "big", "status": "completed"}, [6]),
            ({"source": "nowhere"}, []),
        ]:
            assert await all_pages(inspector, **filters, limit=2) == expected, filters
        assert sum((await inspector.throughput()).counts) == 9
        with pytest.raises(ValueError, match="status is one of"):
            await inspector.find_runs(status="asleep")


async def test_a_search_with_common_filters_stops_early_and_can_go_on(location):
    sources = [Manual("a"), Manual("b")]
    ambient = ta.AmbientAgent.from_handler(
        echo, sources, store=location, intake_only=True, key=lambda trigger: trigger.payload["key"]
    )
    async with started(ambient) as inspector:
        await sources[0].send({"n": -1, "key": "b"})
        async with trio.open_nursery() as nursery:
            for n in range(1200):
                nursery.start_soon(sources[n % 2].send, {"n": n, "key": "ab"[n % 2]})
        first = await inspector.find_runs(source="a", key="b")
        assert (first.runs, first.older is None) == ([], False)
        assert await all_pages(inspector, source="a", key="b") == [-1]


async def test_a_batch_is_listed_once_and_found_by_any_member(location_or_none):
    async def count(triggers):
        return len(triggers)

    source = Manual()
    ambient = ta.AmbientAgent.from_handler(count, source, store=location_or_none, batch=ta.Batch(3))
    async with started(ambient) as inspector:
        for n in range(9):
            await source.send({"n": n}, id=f"t{n}")
        await until_totals(inspector, completed=3)
        assert await all_pages(inspector, source="manual", limit=1) == [8, 5, 2]
        assert await all_pages(inspector, trigger_id="t3") == [5]


async def test_dead_letters_are_retried_or_discarded(location_or_none):
    broken = {"handler": True, "key": True}

    async def handler(trigger):
        if broken["handler"]:
            raise ValueError("not yet")
        return ta.current_run().key

    def key(trigger):
        return 1 / 0 if trigger.payload == "odd" and broken["key"] else trigger.payload

    ambient = ta.AmbientAgent.from_handler(handler, Manual(), store=location_or_none, key=key)
    async with started(ambient) as inspector:
        kept, odd, dropped = [await ambient.submit(each) for each in ("kept", "odd", "dropped")]
        await until_totals(inspector, dead=3, oldest_age=None)
        broken.update(handler=False, key=False)
        number = await inspector.retry(kept.id)
        await inspector.retry(odd.id)
        await inspector.discard(dropped.id)
        assert (await kept.result(), await odd.result()) == ("kept", "odd")
        assert (await inspector.get_run(number)).id == kept.id
        await until_totals(inspector, completed=2, cancelled=1, dead=0)
        for act in (inspector.retry, inspector.discard):
            with pytest.raises(ta.AmbientError, match=r"store\.not_dead"):
                await act(kept.id)
            for unknown in ("nothing", 99):
                with pytest.raises(ta.AmbientError, match=r"run\.not_found"):
                    await act(unknown)
    counts = ambient.statistics()
    assert (counts.accepted, counts.failed, counts.completed, counts.cancelled) == (5, 3, 2, 0)


async def test_a_stopped_agent_in_memory_still_answers_but_retries_nothing():
    ambient = ta.AmbientAgent.from_handler(echo, Manual(), max_remembered=3)
    assert (await ambient.inspector.find_runs()).runs == []
    async with started(ambient) as inspector:
        for n in range(5):
            await (await ambient.submit({"n": n})).result()
        dead = await ambient.submit({"n": 5, "fail": True})
        await until_totals(inspector, dead=1)
    assert await all_pages(inspector) == [5, 4, 3]
    recent = await inspector.throughput(86_400)
    assert sum(recent.counts) == 2
    assert (recent.until - recent.since).total_seconds() < 3600  # only as far as it remembers
    with pytest.raises(ta.IntakeClosed):
        await inspector.retry(dead.id)


async def test_a_runs_events_and_what_it_spent(location_or_none):
    model = ScriptedModel("one", "two", usage=ta.Usage(300, 100))
    budget = ta.Budget(3600, tokens=10_000, usd=1, prices={"scripted": (10, 20)})
    ambient = ta.AmbientAgent.from_agent(
        ta.LlmAgent("talker", model), Manual(), store=location_or_none, session="s", budget=budget
    )
    async with started(ambient) as inspector:
        assert await inspector.spending() == ta.Spending(0, 0)
        for n in range(2):
            await (handle := await ambient.submit(n)).result()
        events = await inspector.events_of(await handle.record())
        assert [event.content_text() for event in events] == ["Trigger from submit:\n1", "two"]
        assert await inspector.spending() == ta.Spending(800, pytest.approx(0.01))


async def test_spending_leaves_the_window(location_or_none):
    agent = ta.LlmAgent("talker", ScriptedModel("one", usage=ta.Usage(3, 1)))
    budget = ta.Budget(0.01, tokens=100)
    ambient = ta.AmbientAgent.from_agent(agent, Manual(), store=location_or_none, budget=budget)
    async with started(ambient) as inspector:
        await (await ambient.submit(0)).result()
        await trio.sleep(0.02)
        assert await inspector.spending() == ta.Spending(0, 0)


async def test_a_store_searches_every_queue_and_an_inspector_only_its_own(location):
    async with ta.open_store(location) as store:
        mine, theirs = [await store.queue(name).submit(0, id="same") for name in ("echo", "other")]
        await store.queue("quiet").schedules.add("nightly", "@daily")
        assert await store.queue_names() == ["echo", "other", "quiet"]
        found = await store.find_runs(trigger_id="same")
        assert [run.id for run in found.runs] == [theirs.id, mine.id]
        inspector = ta.AmbientAgent.from_handler(echo, store=store).inspector
        assert [run.id for run in (await inspector.find_runs(trigger_id="same")).runs] == [mine.id]
        assert (await inspector.statistics()).oldest_age >= 0
        with pytest.raises(ta.AmbientError, match=r"run\.not_found"):
            await inspector.get_run(theirs.id)
