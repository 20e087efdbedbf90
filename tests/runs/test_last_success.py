"""The time of each queue's and each schedule's last success."""

import httpx
import pytest

from tests.harness import until
from tests.queues import eventually, result_of, serving, store_at
from trio_ambient import AmbientAgent, CronTrigger, open_store

EVERY_SECOND, RARELY = "* * * * * *", "0 0 29 2 *"
TOKEN = "sixteen-or-more-characters"


async def handle(trigger):
    assert "failing" not in trigger.source


def sweeper(store, **options):
    crons = [CronTrigger(EVERY_SECOND, name=name) for name in ("sweep", "failing")]
    return AmbientAgent.from_handler(handle, crons, store=store, name="q", **options)


async def successes_once(ambient, *sources):
    async def look():
        found = await ambient.last_successes()
        return all(map(found.get, sources)) and found

    return await eventually(look)


async def scrape(*ambients, **options):
    console = pytest.importorskip("trio_ambient.console").Console(*ambients, token=TOKEN, **options)
    transport, headers = httpx.ASGITransport(console), {"Authorization": f"Bearer {TOKEN}"}
    async with httpx.AsyncClient(transport=transport, headers=headers) as http:
        lines = (await http.get("http://localhost/metrics")).text.splitlines()
    samples = (line.rpartition(" ") for line in lines if "last_success" in line and line[0] != "#")
    return {name.removeprefix("trio_ambient_"): float(value) for name, _, value in samples}


async def test_only_a_completed_run_moves_the_queues_time(start):
    async def last():
        return (await world.ambient.inspector.statistics()).last_success

    async with start() as world:
        good, _ = await world.submit_all("good", "bad")
        assert await last() is None
        await world.finish("good")
        ended = (await good.record()).finished_at
        await world.wait(30 * 86_400)  # past a store's retention
        await world.finish("bad", ValueError())
        assert await last() == ended


async def test_each_schedule_has_its_own_and_the_console_shows_them(location_or_none):
    async with store_at(location_or_none) as store, serving(sweeper(store)) as ambient:
        for name in ("often", "gone", "paused"):
            await ambient.schedules.add(name, EVERY_SECOND)
        await ambient.schedules.add("rare", RARELY)
        await successes_once(ambient, "sweep", "schedule:often", "schedule:gone")
        await ambient.schedules.remove("gone")
        await ambient.schedules.pause("paused")
        await ambient.drain()
        found = await ambient.last_successes()
        assert {source for source, time in found.items() if time} == {"sweep", "schedule:often"}
        assert found.keys() == {"sweep", "failing", "schedule:often", "schedule:rare"}
        last = (await ambient.inspector.statistics()).last_success
        name = 'schedule_last_success_timestamp_seconds{{queue="q",source="{}"}}'.format
        assert await scrape(ambient) == {
            'last_success_timestamp_seconds{queue="q"}': last.timestamp(),
            **{name(source): time.timestamp() if time else 0 for source, time in found.items()},
        }
        if store is not None:
            alone = await scrape(store=store)
            assert alone[name("schedule:often")] == found["schedule:often"].timestamp()
            await ambient.schedules.add("gone", RARELY)
            assert (await ambient.last_successes())["schedule:gone"] is None


def measured(ambient):
    sdk = pytest.importorskip("opentelemetry.sdk.metrics")
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    from trio_ambient.integrations.opentelemetry import instrument

    reader = InMemoryMetricReader()
    instrument(ambient, meter_provider=sdk.MeterProvider([reader], shutdown_on_exit=False))

    def collect():
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        gauges = [each for each in scope.metrics if each.name.endswith(".last_success")]
        points = [point for gauge in gauges for point in gauge.data.data_points]
        return {p.attributes.get("trio_ambient.trigger.source"): p.value for p in points}

    return collect


async def test_opentelemetry_has_a_success_at_once():
    collect = measured(ambient := AmbientAgent.from_handler(handle))
    async with serving(ambient):
        await until(lambda: collect() == {None: 0})
        await result_of(run := await ambient.submit(None))
        assert collect()[None] == pytest.approx((await run.record()).finished_at.timestamp(), abs=5)


async def test_opentelemetry_has_the_successes_of_a_worker_that_has_no_such_source(location):
    async with open_store(location) as store:
        worker = AmbientAgent.from_handler(handle, store=store, name="q")
        async with serving(sweeper(store, intake_only=True), worker) as front:
            await successes_once(front, "sweep")
            await worker.drain()
        found = await front.last_successes()
        collect = measured(front := sweeper(store, intake_only=True))
        async with serving(front):
            await until(collect)
            assert (collect()["sweep"], collect()["failing"]) == (found["sweep"].timestamp(), 0)
            assert collect()[None] >= collect()["sweep"] - 5
