"""A replay goes on though its classes generate defaults, or a deploy changes their fields."""

import dataclasses
from dataclasses import dataclass, field, make_dataclass
from typing import Any
from uuid import UUID, uuid4

import attrs
import pytest

from trio_ambient import FailRun, Retry, current_run

from .system import Log


@dataclass
class Line:
    ref: UUID = field(default_factory=uuid4)


@attrs.define
class Parcel:
    ref: UUID = attrs.Factory(uuid4)


@dataclass
class Basket:
    lines: list[Line]
    parcels: dict[str, Parcel | None]
    gift: Line = field(default_factory=Line)


def model():
    pydantic = pytest.importorskip("pydantic")

    class Keys(pydantic.BaseModel):
        token: pydantic.SecretStr = pydantic.SecretStr("s3cret")

    class Item(pydantic.BaseModel):
        ref: UUID = pydantic.Field(default_factory=uuid4, alias="Ref")

    class Cart(pydantic.BaseModel):
        items: list[Item] = pydantic.Field(alias="Items")
        keys: Keys = pydantic.Field(default_factory=Keys)

    return Cart


GIVEN = UUID(int=7)


@pytest.mark.parametrize(
    ("kind", "sent"),
    [
        (lambda: Line, {}),
        (lambda: Basket, {"lines": [{}, {"ref": str(GIVEN)}], "parcels": {"a": {}, "b": None}}),
        (model, {"Items": [{}, {"Ref": str(GIVEN)}]}),
    ],
    ids=["flat", "nested", "pydantic"],
)
async def test_every_attempt_gets_the_defaults_that_the_first_generated(system, kind, sent):
    log, seen = Log(), []

    async def handler(trigger):
        seen.append(trigger.payload)
        if len(seen) == 1:
            raise ConnectionError("before any step")
        await current_run().step("charge", log.do, trigger.payload)
        await current_run().sleep("pause", 10)
        if len(seen) == 3:
            raise FailRun("a dead letter", retry=False)

    async with system:
        ambient = await system.start(handler, payload=kind(), retry=Retry(2))
        handle = await ambient.submit(sent)
        assert "a dead letter" in await system.error_of(handle)
        await ambient.inspector.retry(handle.id)
        await system.result_of(handle)
        await system.result_of(await ambient.submit(sent))
        assert (await handle.record()).trigger.payload == sent
    assert seen[:4] == [seen[0]] * 4
    assert seen[4] != seen[0]
    assert (repr(GIVEN) in repr(seen[3])) == bool(sent)
    assert log == [seen[0], seen[4]]


async def test_a_replay_that_undoes_gets_those_defaults_too(system):
    undone = []

    async def handler(trigger):
        async def undo(ref):
            undone.append(ref == str(trigger.payload.ref))

        await current_run().step("charge", Log().do, trigger.payload.ref, undo=undo)
        raise FailRun("no", retry=False)

    async with system:
        await system.error_of(await (await system.start(handler, payload=Line)).submit({}))
    assert undone == [True]


def order_with(*added, name="Order"):
    item = make_dataclass("Item", [("sku", str), *added])
    return make_dataclass(name, [("id", int), ("items", list[item]), *added])


ADDED = {
    "a default": ("note", str, field(default="")),
    "a generated default": ("ref", UUID, field(default_factory=uuid4)),
    "a key that was always sent": ("colour", str),
}
ORDER = {"id": 1, "colour": "red", "items": [{"sku": "tea", "colour": "green"}]}


@pytest.mark.parametrize("counts", [(0, 1, 2), (1, 0, 1)], ids=["forward", "rolled back"])
@pytest.mark.parametrize("added", ADDED)
async def test_nothing_is_done_again_after_deploys_that_add_or_remove_fields(stored, added, counts):
    log, others = Log(), []

    async def other(trigger):
        others.append(trigger.id)

    async def fulfil(trigger):
        run, order = current_run(), trigger.payload
        for deploy in range(3):
            await run.step("charge", log.do, [deploy, order], undo=log.undo)
            await run.map("pack", order.items, to=warehouse)
            await warehouse.submit(order)
            assert await run.ask(order) == deploy
            await run.wait_for("deployed")

    new_fields = [ADDED[added], ("later", Any, field(default=None))]
    async with stored:
        warehouse, handle = await stored.start(other), None
        for deploy, fields in enumerate(new_fields[:count] for count in counts):
            worker = await stored.start(fulfil, payload=order_with(*fields))
            handle = handle or await worker.submit(ORDER)
            await stored.wait(5)
            [approval] = await worker.approvals()
            await approval.approve(answer=deploy)
            await stored.wait(5)
            await stored.stop(worker)
            await stored.store.queue("fulfil").signal("deployed")
        await stored.start(fulfil, payload=order_with(*fields))
        await stored.result_of(handle)
    assert [deploy for deploy, _ in log] == [0, 1, 2]
    assert len(others) == 6


async def test_a_follow_up_is_not_taken_for_one_of_another_class_or_with_other_values(stored):
    got = []

    async def other(trigger):
        got.append(trigger.payload)

    def submitting(*payloads):
        async def handler(trigger):
            await receiver.submit_many(payloads)
            await current_run().wait_for("deployed")

        return handler

    before, after = order_with(), order_with(ADDED["a default"])
    unrelated = order_with(ADDED["a default"], name="Refund")
    async with stored:
        receiver = await stored.start(other, max_concurrent_triggers=1)
        old = await stored.start(submitting(before(1, [])))
        handle = await old.submit(None)
        await stored.wait(5)
        await stored.stop(old)
        new = await stored.start(submitting(unrelated(1, [], "a"), after(2, []), after(1, [], "b")))
        await new.signal("deployed")
        await stored.result_of(handle)
    assert [(each["id"], each.get("note")) for each in got] == [(1, None), (1, "a"), (2, "")]


def charging(log, change, undo=None):
    async def charge(order):
        return await log.do(f"charge {order.id}")

    async def fulfil(trigger):
        order = dataclasses.replace(trigger.payload, **change)
        await current_run().step("charge", charge, order, undo=undo or log.undo)
        await current_run().wait_for("shipped")

    return fulfil


async def test_a_step_is_recognized_though_its_class_was_renamed_as_well(stored):
    async with stored:
        old = await stored.start(handler := charging(log := Log(), {}), payload=order_with())
        handle = await old.submit(ORDER)
        await stored.wait(5)
        await stored.stop(old)
        new = await stored.start(handler, payload=order_with(ADDED["a default"], name="Purchase"))
        await new.signal("shipped")
        await stored.result_of(handle)
    assert log == ["charge 1"]


async def deploy_another_id(stored, log, undo=None):
    """Gives the new worker, and the run that its code has made a dead letter."""
    old = await stored.start(charging(log, {}), payload=order_with())
    handle = await old.submit(ORDER)
    await stored.wait(5)
    await stored.stop(old)
    new = await stored.start(charging(log, {"id": 2}, undo), payload=order_with(ADDED["a default"]))
    await new.signal("shipped")
    assert "run.step_changed" in await stored.error_of(handle)
    return new, handle


async def test_a_step_whose_arguments_really_changed_is_undone_before_it_runs_anew(stored):
    async with stored:
        worker, handle = await deploy_another_id(stored, log := Log())
        assert (await handle.record()).not_undone == ()
        await worker.inspector.retry(handle.id)
        await stored.result_of(handle)
    assert log == ["charge 1", "undo charge 1", "charge 2"]


async def test_a_step_whose_undo_failed_does_not_run_anew_until_that_has_succeeded(stored):
    log = Log()

    async def refund(payment):
        await log.fail("refund", times=2)

    async with stored:
        worker, handle = await deploy_another_id(stored, log, refund)
        for still_charged in (1, 0):
            await worker.inspector.retry(handle.id)
            assert len((await stored.end_of(handle)).not_undone) == still_charged
        await worker.inspector.retry(handle.id)
        await stored.result_of(handle)
    assert log == ["charge 1", "refund", "refund", "refund", "charge 2"]
