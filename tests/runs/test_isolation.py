"""One tenant, or one key, cannot see, drop or hold up what is another's."""

import random

import pytest
import trio

from tests.journal.system import System
from tests.queues import serving
from trio_ambient import (
    AmbientAgent,
    Batch,
    Defer,
    FunctionAgent,
    LlmAgent,
    PollSource,
    Retry,
    Tenants,
    TriggerEvent,
    WhenBusy,
    current_run,
    open_store,
)
from trio_ambient.client import Client
from trio_ambient.testing import ScriptedModel


@pytest.fixture
def system(location_or_none):
    return System(location_or_none)


def tenant_of(trigger):
    return trigger.payload["tenant"]


async def invoice(given):
    await trio.sleep(1)
    signal = await current_run().wait_for("paid", timeout=2)
    triggers = given if isinstance(given, tuple) else [given]
    return [[each.payload for each in triggers], signal and signal.payload]


FLOWS = [
    {},
    {"debounce": 1},
    {"batch": Batch(5, quiet=1)},
    *({"when_busy": each} for each in (WhenBusy.SKIP, WhenBusy.KEEP_LATEST, WhenBusy.REPLACE)),
]


async def test_a_tenant_with_the_same_ids_keys_and_signals_changes_nothing_for_another(system):
    async def outcomes_of_acme(seed):
        """Acme sends one trigger for each key, so flow control has no cause to drop any."""
        ambient = await system.start(
            invoice,
            f"seed {seed}",
            tenants=Tenants(tenant_of),
            key=lambda each: each.payload["key"],
            **FLOWS[seed % len(FLOWS)],
        )
        rng, handles = random.Random(seed), []
        for key in range(3):
            sent = [("acme", key), *(("bolt", rng.randrange(3)) for _ in range(3))]
            for tenant, its_key in rng.sample(sent, len(sent)):
                its_id = str(key if tenant == "acme" else rng.randrange(9))
                handle = await ambient.submit({"tenant": tenant, "key": its_key}, id=its_id)
                handles += [handle] * (tenant == "acme")
                await system.wait(rng.choice([0, 0.5]))
        for tenant in ("bolt", "acme"):
            await ambient.signal("paid", f"by {tenant}", id="same", tenant=tenant)
        outcomes = [await system.result_of(each) for each in handles]
        await system.stop(ambient)
        return outcomes

    async with system:
        for seed in range(len(FLOWS) * (1 if system.store else 5)):
            outcomes = await outcomes_of_acme(seed)
            assert [payloads for payloads, _ in outcomes] == [
                [{"tenant": "acme", "key": key}] for key in range(3)
            ]
            assert {signal for _, signal in outcomes} <= {"by acme", None}
            assert outcomes[-1][1] == "by acme"


async def test_a_shared_key_orders_tenants_and_each_displaces_only_its_own(system):
    started = []

    async def handler(trigger):
        started.append(trigger.payload)
        await trio.sleep(1)

    async with system:
        ambient = await system.start(
            handler,
            tenants=Tenants(lambda each: each.payload[0]),
            key=lambda each: "shared",
            when_busy=WhenBusy.KEEP_LATEST,
        )
        for payload in ["a1", "b1", "a2", "b2", "c1", "a3"]:
            handle = await ambient.submit(payload)
            await system.settle()
        await system.wait(2.5)
        assert started == ["a1", "b2", "c1"]
        await system.result_of(handle)


async def test_the_same_session_name_shows_no_other_tenants_text(system):
    model = ScriptedModel("ok", "ok", "ok")
    async with system:
        ambient = await system.start(
            LlmAgent("desk", model), tenants=Tenants(tenant_of), session=lambda each: "ticket"
        )
        for number, tenant in enumerate(["acme", "bolt", "acme"]):
            await system.result_of(await ambient.submit({"tenant": tenant}, id=str(number // 2)))
    assert [len(request.contents) for request in model.requests] == [1, 1, 3]


@pytest.mark.parametrize("has_had_a_worker", [True, False])
async def test_ids_that_no_worker_has_seen_are_each_tenants_own(location, has_had_a_worker):
    seen = []

    async def handler(trigger):
        seen.append(trigger.payload)
        return trigger.payload

    def make():
        tenants = Tenants(lambda each: each.payload[0])
        return AmbientAgent.from_handler(handler, store=location, name="q", tenants=tenants)

    async with trio.open_nursery() as nursery:
        if has_had_a_worker:
            await nursery.start((sender := make()).run)
            await (await sender.submit("a0", id="same")).result()
            await sender.drain()
        handles = [await make().submit(each, id="same") for each in ["b1", "a1", "b2", "a2"]]
        await nursery.start((worker := make()).run)
        first_of_a = "a0" if has_had_a_worker else "a1"
        assert [await each.result() for each in handles] == ["b1", first_of_a] * 2
        totals = await worker.inspector.statistics()
        assert (totals.completed, totals.pending, sorted(seen)) == (2, 0, [first_of_a, "b1"])
        await worker.drain()


@pytest.mark.parametrize("has_tenants", [True, False])
@pytest.mark.parametrize("sender", ["client", "queue"])
async def test_the_first_worker_says_whose_the_ids_before_it_are(location, sender, has_tenants):
    async def handler(trigger):
        return trigger.payload

    async def submit(payload):
        if sender == "queue":
            return (await store.queue("q").submit(payload, id="same")).id
        return await trio.to_thread.run_sync(lambda: client.submit("q", payload, id="same"))

    options = {"tenants": Tenants(lambda each: each.payload[0])} if has_tenants else {}
    with Client(location) as client:
        async with open_store(location) as store, trio.open_nursery() as nursery:
            ids = [await submit(each) for each in ["a1", "b1", "a2", "a1"]]
            assert ids[3] == ids[0]
            worker = AmbientAgent.from_handler(handler, store=store, name="q", **options)
            await nursery.start(worker.run)
            results = [await trio.to_thread.run_sync(client.result, each) for each in ids]
            assert results == ["a1", "b1" if has_tenants else "a1", "a1", "a1"]
            await worker.drain()
            assert len(await store.runs(queue="q")) == 1 + has_tenants


async def test_a_clients_id_leads_to_the_first_run_through_another_duplicate(location):
    async def echo(trigger):
        return trigger.payload

    with Client(location) as client:
        async with open_store(location) as store:
            await store.queue("echo").submit("first", id="same")
            mine = await trio.to_thread.run_sync(lambda: client.submit("echo", "other", id="same"))
            await store.queue("echo").submit("other", id="same")
            await store.runs()  # takes in what the client has sent, still with no worker
            async with serving(AmbientAgent.from_handler(echo, store=store)):
                assert await trio.to_thread.run_sync(client.result, mine) == "first"


async def test_a_repeated_id_does_not_overtake_a_delayed_run_that_no_worker_has_seen(
    location, mock_clock
):
    async def echo(trigger):
        return trigger.payload

    async with System(location) as system:
        queue = system.store.queue("echo")
        await queue.submit("first", id="same", delay=20)
        second = await queue.submit("second", id="same")
        await system.start(echo)
        assert await system.result_of(second) == "first"


@pytest.mark.parametrize("wait", ["ask", "defer"])
async def test_runs_behind_a_long_wait_shut_no_other_key_out(system, wait):
    async def handler(trigger):
        if trigger.payload == "db":
            await trio.sleep(1)
            if wait == "defer":
                raise Defer(86_400)
            await current_run().ask("Page the on-call?")

    async def flood():
        for _ in range(30):
            handles.append(await ambient.submit("db"))

    async with system:
        ambient = await system.start(handler, key=lambda each: each.payload, max_pending=8)
        handles = [await ambient.submit("db")]
        await system.wait(0.5 if system.store is None else 2)
        system.start_soon(flood)
        await system.wait(2)
        assert len(handles) == 31
        await system.result_of(await ambient.submit("web"), within=1)


@pytest.mark.parametrize("how", ["follow-ups", "delay", "bare queue"])
async def test_a_tenant_past_its_limit_shuts_no_other_out(system, how):
    async def handler(trigger):
        if trigger.payload == "a: fan out":
            await ambient.submit_many(["a"] * 30)
        if trigger.payload[0] == "a":
            await trio.sleep_forever()

    async def send_other():
        handles.append(await ambient.submit("b"))

    async with system:
        tenants = Tenants(lambda each: each.payload[0], max_running=1, max_pending=2)
        ambient, handles = await system.start(handler, tenants=tenants, max_pending=8), []
        if how == "follow-ups":
            await ambient.submit("a: fan out")
        elif how == "delay" or system.store is None:
            await ambient.submit_many(["a"] * 8, delay=1)
            await system.wait(2)
            await ambient.submit_many(["a"] * 8, delay=1)
        else:
            await system.store.queue("handler").submit_many(["a"] * 30)
        await system.wait(2)
        system.start_soon(send_other)
        await system.settle()
        await system.result_of(handles[0], within=1)


async def test_a_trigger_that_fails_three_times_is_counted_once(system):
    async def handler(trigger):
        await current_run().sleep("nap", 2)
        raise ValueError("no")

    async with system:
        ambient = await system.start(handler, retry=Retry(3))
        await system.error_of(await ambient.submit(None))
        counts = ambient.statistics()
    assert (counts.accepted, counts.failed, counts.retries, counts.cancelled) == (1, 1, 2, 0)


@pytest.mark.parametrize(
    "flow",
    [{"when_busy": WhenBusy.REPLACE}, {"when_busy": WhenBusy.SKIP}, {"debounce": 5}],
    ids=["replace", "skip", "debounce"],
)
@pytest.mark.parametrize("session", [None, lambda each: "main"], ids=["per trigger", "one name"])
async def test_users_do_not_displace_each_other(system, flow, session):
    async def reply(ctx):
        await trio.sleep(2)
        return ctx.trigger.payload

    async with system:
        options = {"user_id": lambda each: each.payload, "session": session}
        ambient = await system.start(FunctionAgent("chat", reply), **options, **flow)
        ann = await ambient.submit("ann")
        await system.wait(1)
        bob = await ambient.submit("bob")
        assert [await system.result_of(each) for each in (ann, bob)] == ["ann", "bob"]


async def test_a_poll_keeps_each_tenants_ids_apart(system):
    feed, handled = ["a"], []

    async def fetch(cursor):
        return [TriggerEvent("orders", shop, id="1001") for shop in feed], None

    async def note(trigger):
        handled.append(trigger.payload)

    async with system:
        source = PollSource("orders", fetch, every=10)
        await system.start(note, sources=source, tenants=Tenants(lambda each: each.payload))
        await system.wait(15)
        feed.append("b")
        await system.wait(30)
    assert handled == ["a", "b"]
