"""Orders that take steps, have children in another queue, wait for a signal and are undone."""

from contextlib import asynccontextmanager

import trio

import trio_ambient as ta
from trio_ambient.console import Console

from .scene import client_of, until


class Shop:
    def __init__(self, store):
        self.warehouse = ta.AmbientAgent.from_handler(self.pack, store=store, name="warehouse")
        tenants = ta.Tenants(lambda trigger: trigger.payload.get("tenant", "acme"))
        self.orders = ta.AmbientAgent.from_handler(
            self.fulfil, store=store, name="orders", tenants=tenants
        )
        self.ambients = [self.orders, self.warehouse]

    async def fulfil(self, trigger):
        run, order = ta.current_run(), trigger.payload
        await run.step("charge", self.charge, order.get("euros", 120), undo=self.refund)
        await run.map("pack", order.get("items", []), to=self.warehouse)
        return (await run.wait_for("shipped", "lost", timeout=7 * 86_400)).payload

    async def charge(self, euros):
        await trio.sleep(0.02)
        return {"payment": "pay_17", "euros": euros}

    async def refund(self, payment):
        if payment["euros"] > 1000:
            raise ConnectionError("the bank said no")

    async def pack(self, trigger):
        if isinstance(item := trigger.payload, list):
            return await ta.current_run().map("part", item)
        if item == "ghost":
            raise LookupError("no ghost in stock")
        if item == "gift":
            return (await ta.current_run().wait_for("wrapped")).payload
        if item == "cheese":
            await ta.current_run().sleep("ripen", 86_400)
        return f"packed {item}"

    async def order(self, status, **order):
        handle = await self.orders.submit(order)
        if status == "waiting":
            await until_step(handle, "signal", "waiting")
        await until(handle, "suspended" if status == "waiting" else status)
        return handle


async def until_step(handle, kind, status, count=1):
    with trio.fail_after(20):
        while [(s.kind, s.status) for s in await handle.steps()].count((kind, status)) < count:  # noqa: ASYNC110
            await trio.sleep(0.01)


@asynccontextmanager
async def open_shop(store=None, **options):
    shop = Shop(store)
    async with trio.open_nursery() as nursery:
        for ambient in shop.ambients:
            await nursery.start(ambient.run)
        shop.url = await nursery.start(Console(shop.ambients, **options).serve, 0)
        async with client_of(shop.url) as shop.client:
            yield shop
        nursery.cancel_scope.cancel()
