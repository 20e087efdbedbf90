"""No query's work grows with what else the store holds, whatever the planner's statistics say.

SQLite counts the steps of its virtual machine. PostgreSQL counts rows, and pages, since only pages
show a scan of a whole index.
"""

import itertools
import logging

import pytest
import trio

from tests.runs.world import World
from trio_ambient import (
    AmbientAgent,
    Batch,
    Budget,
    FunctionAgent,
    Retry,
    Tenants,
    Throttle,
    Usage,
    current_run,
    open_store,
)
from trio_ambient.agents.metering import current_meter

DAY = 86_400
POSTGRES_COSTS = """
SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables)::bigint
    + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)::bigint,
    (SELECT sum(idx_blks_hit + idx_blks_read) FROM pg_statio_user_tables)::bigint
"""


async def act(ctx):
    what = ctx.trigger.payload["do"]
    await current_meter.get().check()
    current_meter.get().record(Usage(1, 1))
    ctx.state["did"] = what
    if what == "hang":
        await trio.sleep_forever()
    if what == "ask":
        await current_run().ask("go on?")
    assert what != "fail"
    return what


def field(name):
    return lambda trigger: trigger.payload.get(name)


class Workload:
    def __init__(self, store, world, gathering):
        self.store, self.world, self.names = store, world, map(str, itertools.count())
        limits = {"throttle": Throttle(10**6, DAY), "budget": Budget(DAY, tokens=10**9)}
        self.ambient = AmbientAgent.from_agent(
            FunctionAgent("q", act),
            store=store,
            queue=store.queue("q", lease=1e9),
            session=field("session"),
            key=field("key"),
            tenants=Tenants(field("tenant"), max_running=64, max_pending=10**6, **limits),
            retry=Retry(2, 0.5),
            max_concurrent_triggers=64,
            **limits | gathering,
        )

    async def clutter(self, count):
        """Some of everything that a long-lived store collects."""

        async def add(number):
            name = next(self.names)
            await self.ambient.submit(
                {"do": "hang", "key": "hot", "session": "hot", "tenant": "hot"}
            )
            await self.ambient.submit({"do": "finish", "key": name, "tenant": "busy"})
            await self.ambient.submit({"do": "ask", "key": f"{name}?", "tenant": name})
            await self.ambient.submit({"do": "finish"}, delay=DAY)

        async with trio.open_nursery() as nursery:
            for number in range(count):
                nursery.start_soon(add, number)
        await self.world.wait(1)

    async def one_of_each(self):
        """Every hot path, one request at a time so that the groups are always the same."""
        name, handles = next(self.names), []
        for payload, options in [
            ({"do": "finish"}, {}),
            ({"do": "finish", "key": "cold", "session": name, "tenant": "busy"}, {"id": name}),
            ({"do": "finish", "key": "cold", "tenant": name}, {"id": name}),
            ({"do": "finish", "key": "hot", "session": "hot", "tenant": "hot"}, {}),
            ({"do": "finish", "key": "later"}, {"delay": 1}),
            ({"do": "fail", "key": "failing"}, {}),
            ({"do": "ask", "key": name}, {}),
        ]:
            handles.append(await self.ambient.submit(payload, **options))
            await self.world.settle()
        handles.append(await self.store.queue("q").submit({"do": "finish", "key": "bare"}))
        for _ in range(3):
            await self.world.settle()
            await self.world.wait(1)
        [approval] = await self.store.approvals(run_id=handles[6].id)
        await approval.approve()
        await self.world.settle()
        await handles[3].cancel()
        statuses = [(await handle.record()).status for handle in handles]
        assert statuses == [
            *["completed"] * 3,
            "cancelled",
            "completed",
            "dead",
            *["completed"] * 2,
        ]
        await self.store.discard(handles[5].id)
        await self.store.runs(limit=5)
        await self.store.approvals(limit=5)
        await self.store.queues()

    async def cost(self):
        await self.one_of_each()  # the first visit also clears away dead index entries
        before = await self._counters()
        await self.one_of_each()
        return [after - first for first, after in zip(before, await self._counters(), strict=True)]

    async def analyze(self):
        await self.store._database.run(lambda tx: tx.script("ANALYZE"))

    async def _counters(self):
        database = self.store._database
        if await database.read(lambda tx: tx.is_postgres):
            await database.read(lambda tx: tx.all("SELECT pg_stat_force_next_flush() IS NULL"))
            return await database.read(lambda tx: tx.one(POSTGRES_COSTS))
        if not hasattr(self, "steps"):
            self.steps = itertools.count()
            watch = lambda: next(self.steps) < 0  # noqa: E731
            await database.read(lambda tx: tx._connection.set_progress_handler(watch, 1))
            return [0]
        await database.read(lambda tx: tx._connection.set_progress_handler(None, 1))
        return [next(vars(self).pop("steps"))]


@pytest.mark.parametrize(
    ("gathering", "analyzed_empty"),
    [({}, False), ({"batch": Batch(1, max_wait=0.5)}, True)],
    ids=["keys", "batches, planned while empty"],
)
async def test_ten_times_the_rows_cost_no_more(location, gathering, analyzed_empty, mock_clock):
    world, costs = World(), {}
    logging.disable(logging.ERROR)
    try:
        async with open_store(location, clock=world.clock) as store, trio.open_nursery() as nursery:
            world.store, workload = store, Workload(store, world, gathering)
            if analyzed_empty:
                await workload.analyze()
            await nursery.start(workload.ambient.run)
            await workload.clutter(50)
            costs["small"] = await workload.cost()
            await workload.clutter(450)
            costs["large"] = await workload.cost()
            await workload.analyze()
            costs["analyzed"] = await workload.cost()
            assert (await store.queue("q").statistics()).suspended == 500
            nursery.cancel_scope.cancel()
    finally:
        logging.disable(logging.NOTSET)
    print(costs)
    for larger in (costs["large"], costs["analyzed"]):
        rows, *pages = (cost / small for small, cost in zip(costs["small"], larger, strict=True))
        assert rows < 1.25, costs
        assert all(ratio < 2 for ratio in pages), costs  # a B-tree gains a level
