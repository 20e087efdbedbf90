"""Mistake: a checkpoint between two changes that belong together."""

import trio

from trio_ambient import FunctionAgent, Runner
from trio_ambient.testing import SweepFailure, sweep_cancellation


async def transfer(accounts):
    accounts["alice"] = -10
    await trio.lowlevel.checkpoint()  # any await: a call to a model, a line in an audit log
    accounts["bob"] = 10


async def in_a_dict(cancellable):
    accounts = {}
    with cancellable:
        await transfer(accounts)
    assert sum(accounts.values()) == 0, "money vanished"


async def in_a_session(cancellable):
    # Writes to `ctx.state` are stored together, with the next event, or not at all.
    runner = Runner(FunctionAgent("bank", lambda ctx: transfer(ctx.state)), app_name="bank")
    await runner.sessions.create("bank", "user", "ledger")
    with cancellable:
        async with runner.run("user", "ledger", "pay Bob") as events:
            async for _ in events:
                pass
    session = await runner.sessions.get("bank", "user", "ledger")
    assert sum(session.state.values()) == 0, "money vanished"


try:
    sweep_cancellation(in_a_dict)
except SweepFailure as failure:
    print(failure)
print("in a session: sound at", sweep_cancellation(in_a_session).points, "points")
