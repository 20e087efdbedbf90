"""Charges for an order, packs its items, and waits up to a week for it to ship.

    trio-ambient run docs/examples/orders.py
    trio-ambient submit orders '{"id": 7, "email": "ana@example.com", "items": ["tea", "pot"]}'
    trio-ambient signal orders 'shipped 7'

Kill it anywhere, and it carries on where it was. Or `trio-ambient cancel` the order before it has
shipped, even while no worker is up: the stock is released, and then the card is refunded.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial

import trio

import trio_ambient as ta


@dataclass
class Order:
    id: int
    email: str
    items: list[str]


@dataclass
class Payment:
    id: str


@dataclass
class Receipt:
    payment_id: str


async def request(action: str, *, idempotency_key: str) -> str:
    """Stands in for another company's API. Each key is one file in ledger/, however often sent."""
    await trio.Path("ledger").mkdir(exist_ok=True)
    await trio.Path("ledger", idempotency_key).write_text(action)
    print(action, flush=True)
    return idempotency_key


async def charge(order: Order) -> Payment:
    key = ta.current_run().step_id
    return Payment(await request(f"charge order {order.id}", idempotency_key=key))


async def refund(payment: Payment) -> None:
    await request(f"refund {payment.id}", idempotency_key=ta.current_run().step_id)


async def reserve(item: str) -> str:
    await request(f"reserve {item}", idempotency_key=ta.current_run().step_id)
    return item


async def release(item: str) -> None:
    await request(f"release {item}", idempotency_key=ta.current_run().step_id)


async def send_mail(address: str) -> None:
    """A mail server takes no idempotency key, so a second call would be a second mail."""
    async with await trio.open_file("outbox.txt", "a") as outbox:
        await outbox.write(f"{address}: your order has shipped\n")


async def pack(trigger: ta.TriggerEvent[str]) -> None:
    await ta.current_run().step("reserve", reserve, trigger.payload, undo=release)


async def fulfil(trigger: ta.TriggerEvent[Order]) -> Receipt:
    run, order = ta.current_run(), trigger.payload
    payment = await run.step("charge", charge, order, undo=refund)

    async with trio.open_nursery() as nursery:  # a plain Trio nursery
        for n, item in enumerate(order.items):
            nursery.start_soon(partial(run.call, f"pack {n}", item, to=warehouse))

    if await run.wait_for(f"shipped {order.id}", timeout=timedelta(days=7)) is None:
        raise ta.FailRun("it never shipped", retry=False)
    with suppress(ta.StepFailed):  # a mail that may be lost is no reason to refund the order
        await run.step("mail", send_mail, order.email, repeatable=False)
    return Receipt(payment.id)


orders = ta.AmbientAgent.from_handler(fulfil, store="ambient.db", name="orders", payload=Order)
warehouse = ta.AmbientAgent.from_handler(pack, store="ambient.db", name="warehouse", payload=str)
app = [orders, warehouse]
