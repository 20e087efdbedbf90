"""`payload=`, typed results, and what a run sees of its payload."""

import enum
import json
from collections import namedtuple
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Literal

import attrs
import pydantic
import pytest
import trio

from tests.queues import eventually, record_when, result_of, serving, store_at
from trio_ambient import (
    AmbientAgent,
    AmbientError,
    Batch,
    Budget,
    ChannelSource,
    Defer,
    Event,
    FunctionAgent,
    Retry,
    Tenants,
    Throttle,
    TriggerEvent,
    current_run,
    open_store,
)
from trio_ambient.client import Client


@dataclass
class Order:
    id: int
    due: date
    items: list[str] = field(default_factory=list)
    kind: Literal["order"] = "order"


@attrs.frozen
class Refund:
    id: int
    amount: Decimal
    kind: Literal["refund"] = "refund"


class Receipt(pydantic.BaseModel):
    id: int
    at: datetime


ORDER = Order(1, date(2030, 1, 2), ["ink"])
AS_JSON = {"id": 1, "due": "2030-01-02", "items": ["ink"], "kind": "order"}
NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)


async def describe(trigger):
    return repr(trigger.payload)


async def bill(trigger: TriggerEvent[Order]) -> Receipt:
    return Receipt(id=trigger.payload.id, at=NOON)


async def test_the_handler_and_every_function_get_the_class(location_or_none):
    seen = {}

    def noting(name, answer):
        return lambda trigger: seen.update({name: trigger.payload}) or answer

    ambient = AmbientAgent.from_handler(
        describe,
        store=location_or_none,
        payload=Order | Refund,
        accept=noting("accept", True),
        key=noting("key", "k"),
        priority=noting("priority", 0),
        signal=noting("signal", None),
        tenants=Tenants(noting("tenant", "t")),
    )
    refund = Refund(2, Decimal("1.10"))
    async with serving(ambient):
        for sent, wanted in [(ORDER, ORDER), (AS_JSON, ORDER), (refund, refund)]:
            run = await ambient.submit(sent)
            assert await result_of(run) == repr(wanted)
            assert list(seen.values()) == [wanted] * 5
        stored = (await run.record()).trigger.payload
    assert stored == {"id": 2, "amount": "1.10", "kind": "refund"}


async def test_an_agent_and_a_batch_get_the_class(location_or_none):
    async def turn(ctx):
        assert [each.payload for each in ctx.triggers] == [ORDER, ORDER]
        return ctx.user_content.parts[0].text

    ambient = AmbientAgent.from_agent(
        FunctionAgent("desk", turn),
        store=location_or_none,
        payload=Order,
        session=lambda trigger: trigger.payload.id,
        batch=Batch(2),
    )
    async with serving(ambient):
        run, _ = await ambient.submit_many([ORDER, AS_JSON])
        assert (await result_of(run)).count(json.dumps(AS_JSON)) == 2


async def test_submit_names_each_field_and_queues_nothing(location_or_none):
    ambient = AmbientAgent.from_handler(describe, store=location_or_none, payload=Order)
    bad = {"id": "hunter2", "items": [None]}
    with pytest.raises(ValueError, match="does not fit Order") as stopped:
        await ambient.submit(bad)
    async with serving(ambient):
        with pytest.raises(ValueError, match=r"\$\.id: .*\$\.due: missing.*\$\.items\[0\]"):
            await ambient.submit_many([bad])
        with pytest.raises(ValueError, match=r"\$\.id: this object cannot be written"):
            await ambient.submit({"id": object()})
        assert not (await ambient.inspector.find_runs()).runs
    assert "hunter2" not in str(stopped.value)


async def test_from_a_source_that_cannot_refuse_it_is_a_dead_letter_at_once(location_or_none):
    send, receive = trio.open_memory_channel(3)
    for item in ({"id": 1}, ORDER, AS_JSON | {"due": ORDER.due}):
        send.send_nowait(item)
    ambient = AmbientAgent.from_handler(
        describe, ChannelSource("c", receive), store=location_or_none, payload=Order, retry=Retry(9)
    )

    async def all_three():
        runs = (await ambient.inspector.find_runs()).runs
        return len(runs) == 3 and all(run.finished_at for run in runs) and runs

    async with serving(ambient):
        *good, bad = await eventually(all_three)
    assert [run.result for run in good] == [repr(ORDER)] * 2
    assert (bad.status, bad.attempts, bad.trigger.payload) == ("dead", 1, {"id": 1})
    assert "$.due: missing" in bad.failures[0].error


async def test_a_client_sends_values_and_what_does_not_fit_is_a_dead_letter(location):
    def submit_both():
        with Client(location) as client:
            return [client.submit("q", each) for each in (ORDER, Refund(2, Decimal(1)))]

    ambient = AmbientAgent.from_handler(bill, store=location, name="q", payload=Order)
    good, bad = map(ambient.handle, await trio.to_thread.run_sync(submit_both))
    async with serving(ambient):
        assert await result_of(good) == Receipt(id=1, at=NOON)
        with pytest.raises(AmbientError, match=r"\$\.due: missing.*run\.dead"):
            await result_of(bad)


async def test_a_backlog_meets_the_class_that_a_deploy_adds(location):
    async with open_store(location) as store:
        before = AmbientAgent.from_handler(describe, store=store, name="q", intake_only=True)
        async with serving(before):
            good, bad = await before.submit_many([AS_JSON, 7])
        after = AmbientAgent.from_handler(
            describe, store=store, name="q", payload=Order, retry=Retry(9)
        )
        async with serving(after):
            assert await result_of(good) == repr(ORDER)
            dead = await record_when(bad, lambda run: run.status == "dead")
        assert "expected an object, not a number" in dead.failures[0].error


async def test_children_and_follow_ups_are_typed_both_ways(location_or_none):
    async def parent(trigger):
        run = current_run()
        with pytest.raises(ValueError, match=r"\$\.due: missing"):
            await run.map("bad", [ORDER, {"id": 1}], to=billing)
        with pytest.raises(ValueError, match="does not fit int"):
            await run.submit("many")
        results = [
            await run.call("one", ORDER, to=billing),
            *await run.map("two", [ORDER, AS_JSON], to=billing),
            await (await billing.submit(ORDER)).result(),
        ]
        return results == [Receipt(id=1, at=NOON)] * 4

    async with store_at(location_or_none) as store:
        billing = AmbientAgent.from_handler(partial(bill), store=store, payload=Order)
        shop = AmbientAgent.from_handler(parent, store=store, payload=int)
        async with serving(shop, billing):
            assert await result_of(await shop.submit(1)) is True
            assert (await billing.inspector.statistics()).completed == 4


async def test_a_result_is_of_its_class_from_the_agent_and_json_from_elsewhere(location):
    async with open_store(location) as store:
        async with serving(AmbientAgent.from_handler(bill, store=store, payload=Order)) as ambient:
            run = await ambient.submit(ORDER)
            assert await result_of(run) == Receipt(id=1, at=NOON)
            as_json = {"id": 1, "at": "2030-01-02T12:00:00Z"}
            assert await store.handle(run.id).result() == (await run.record()).result == as_json


class Size(enum.Enum):
    BIG = "big"


@pytest.mark.parametrize(
    ("annotation", "returned", "given"),
    [
        (list[Order] | None, [ORDER], [ORDER]),
        (Size, Size.BIG, Size.BIG),
        (dict[str, int], {"n": "not checked"}, {"n": "not checked"}),
        (None, 3, 3),
        (Event | None, Event(output=[1]), [1]),
    ],
)
async def test_only_an_annotation_that_names_a_class_converts(annotation, returned, given):
    async def handle(trigger) -> annotation:
        return returned

    async with serving(AmbientAgent.from_handler(handle)) as ambient:
        assert await result_of(await ambient.submit(None)) == given


async def test_a_result_that_does_not_fit_its_annotation_says_so():
    async def handle(trigger) -> Order:
        return await current_run().call("child", None) if trigger.payload else {"id": 1}

    async with serving(AmbientAgent.from_handler(handle)) as ambient:
        with pytest.raises(AmbientError, match=r"not fit Order: \$\.due: missing.*run\.bad_result"):
            await result_of(await ambient.submit(None))
        with pytest.raises(AmbientError, match=r"not fit Order.*run\.bad_result.*run\.dead"):
            await result_of(await ambient.submit("as a parent"))


@pytest.mark.parametrize("kind", [ORDER, "Order", bytes, OSError])
def test_a_class_that_json_cannot_be_read_as_is_refused_at_once(kind):
    with pytest.raises(TypeError, match="payload"):
        AmbientAgent.from_handler(describe, payload=kind)


@pytest.mark.parametrize("kind", [None, Order])
async def test_every_attempt_sees_the_payload_as_it_was_submitted(location_or_none, kind):
    seen = []

    async def use_up(trigger):
        items = trigger.payload.items if kind else trigger.payload["items"]
        seen.append(items.copy())
        items.clear()
        assert current_run().attempt == 2

    ambient = AmbientAgent.from_handler(
        use_up, store=location_or_none, payload=kind, retry=Retry(2, 0)
    )
    ambient.pause()
    async with serving(ambient):
        sent = AS_JSON | {"items": ["ink"]}
        runs = [await ambient.submit(sent), *await ambient.submit_many([sent])]
        sent["items"].append("added later")
        ambient.resume()
        for run in runs:
            await result_of(run)
            assert (await run.record()).trigger.payload == AS_JSON
    assert seen == [["ink"]] * 4


async def test_in_memory_records_are_copied_and_other_objects_are_passed_as_they_are():
    async def handle(trigger):
        order, done = trigger.payload.order, trigger.payload.done
        order.items.clear()
        done.set()

    sent, done = Order(1, ORDER.due, ["ink"]), trio.Event()
    async with serving(AmbientAgent.from_handler(handle)) as ambient:
        await result_of(await ambient.submit(namedtuple("Job", "order done")(sent, done)))
    assert done.is_set()
    assert sent == ORDER


async def test_a_store_refuses_an_object_such_as_an_event(location):
    with pytest.raises(AmbientError, match=r"this Event cannot be written.*store\.not_json"):
        await AmbientAgent.from_handler(describe, store=location).submit([trio.Event()])


async def test_every_duration_may_be_a_timedelta(start):
    minute = timedelta(minutes=1)
    assert Retry(2, minute, max_delay=2 * minute) == Retry(2, 60, max_delay=120)
    assert Throttle(1, minute) == Throttle(1, 60)
    assert Batch(quiet=minute, max_wait=minute) == Batch(quiet=60, max_wait=60)
    assert Budget(minute, tokens=1) == Budget(60, tokens=1)
    options = {"debounce": minute, "max_debounce": minute, "priority": lambda _: minute}
    async with start(timeout=minute, **options) as world:
        run = await world.submit("a", delay=minute, priority=minute)
        for _ in ("delay", "debounce"):
            await world.wait(59)
            assert not world.running
            await world.wait(1.5)
        await world.finish("a", Defer(minute))
        await world.wait(61)
        await world.wait(61)
        assert "timeout of 60.0 s" in (await run.record()).failures[0].error
        period = await world.ambient.inspector.throughput(minute)
        assert period.until - period.since == minute
        await world.ambient.drain(minute)
