"""A replay goes on though a deploy adds fields to its classes, or removes some."""

import dataclasses
from dataclasses import field, make_dataclass
from typing import Any
from uuid import UUID, uuid4

import pytest

from trio_ambient import Retry, current_run

from .system import Log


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


def charging(log, change):
    async def charge(order):
        return await log.do(f"charge {order.id}")

    async def fulfil(trigger):
        order = dataclasses.replace(trigger.payload, **change)
        await current_run().step("charge", charge, order, undo=log.undo)
        await current_run().wait_for("shipped")

    return fulfil


async def test_a_step_whose_arguments_changed_is_not_done_again_while_it_stands(stored):
    log = Log()
    async with stored:
        old = await stored.start(charging(log, {}), payload=order_with())
        handle = await old.submit(ORDER)
        await stored.wait(5)
        await stored.stop(old)
        kind = order_with(ADDED["a default"])
        new = await stored.start(charging(log, {"id": 2}), payload=kind)
        await new.signal("shipped")
        for _ in range(2):
            assert "run.step_changed" in await stored.error_of(handle)
            assert "same arguments" in (await handle.record()).not_undone[0]
            await new.inspector.retry(handle.id)
        await stored.error_of(handle)
        await stored.stop(new)
        rolled_back = await stored.start(charging(log, {}), payload=kind)
        await rolled_back.inspector.retry(handle.id)
        await stored.result_of(handle)
    assert log == ["charge 1"]


Freeze = make_dataclass("Freeze", [("account", int)])
Close = make_dataclass("Close", [("account", int), ("reason", str)])
Mail = make_dataclass("Mail", [("to", str)])
Noted = make_dataclass("Freeze", [("account", int), ("to", str)])


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ([Freeze(1)], [Close(1, "fraud")], "dead"),
        ([[Freeze(1), Mail("a")]], [[Mail("a"), Freeze(1)]], "dead"),
        ([Freeze(1), Mail("a")], [Noted(1, "b"), Mail("a")], "completed"),
    ],
    ids=["another class", "another order", "a field that another argument has"],
)
async def test_only_arguments_of_the_same_classes_are_alike(stored, before, after, status):
    async def act(*arguments):
        pass

    async def handler(trigger):
        await current_run().step("act", act, *arguments)
        await current_run().wait_for("deployed")

    async with stored:
        arguments = before
        handle = await (worker := await stored.start(handler)).submit(None)
        await stored.wait(5)
        arguments = after
        await worker.signal("deployed")
        assert (await stored.end_of(handle)).status == status


@pytest.mark.parametrize("is_answered_first", [True, False])
async def test_an_open_question_is_not_asked_again_when_it_gains_a_field(stored, is_answered_first):
    async def handler(trigger):
        return await current_run().ask(trigger.payload)

    async with stored:
        handle = await (old := await stored.start(handler, payload=order_with())).submit(ORDER)
        await stored.wait(5)
        [approval] = await old.approvals()
        await stored.stop(old)
        if is_answered_first:
            await approval.approve(answer="yes")
        await stored.start(handler, payload=order_with(ADDED["a default"]))
        if not is_answered_first:
            await approval.approve(answer="yes")
        assert await stored.result_of(handle) == "yes"


async def test_a_signal_is_not_sent_again_when_its_payload_gains_a_field(stored):
    async def count_payments(trigger):
        return [bool(await current_run().wait_for("paid", timeout=60)) for _ in range(2)]

    async def pay(trigger):
        await books.signal("paid", trigger.payload)
        assert current_run().attempt > 1

    async with stored:
        counting = await (books := await stored.start(count_payments)).submit(None)
        old = await stored.start(pay, payload=order_with(), retry=Retry(2, initial_delay=20))
        paying = await old.submit(ORDER)
        await stored.wait(5)
        await stored.stop(old)
        await stored.start(pay, payload=order_with(ADDED["a default"]))
        await stored.result_of(paying)
        assert await stored.result_of(counting) == [True, False]
