import json

import trio_ambient as ta

from ..queues import result_of, serving
from .in_process import cli


async def test_erase_says_what_it_deleted_and_what_it_could_not_check(location):
    async def echo(ctx):
        return ctx.trigger.payload

    options = {"store": location, "tenants": ta.Tenants(lambda trigger: trigger.payload)}
    ambient = ta.AmbientAgent.from_agent(ta.FunctionAgent("echo", echo), **options)
    async with serving(ambient):
        for handle in await ambient.submit_many(["ann", "ann", "bob", "cy"]):
            await result_of(handle)
        assert await cli(location, "erase", "--tenant", "ann") == (0, "runs: 2\nsessions: 2\n")
        code, printed = await cli(location, "erase", "--tenant=bob", "--user=system", "--json")
        assert (code, json.loads(printed)) == (
            0,
            {"runs": 1, "sessions": 1, "unchecked": 0, "signals_left": 0, "unlabelled": 0},
        )
        code, printed = await cli(location, "erase", "--queue", "echo")
        assert code == 1 and "say what to erase" in printed
        assert [run.tenant for run in (await ambient.inspector.find_runs()).runs] == ["cy"]
    await cli(location, "submit", "elsewhere", "1")
    code, printed = await cli(location, "erase", "--key", "k")
    assert code == 0 and "no worker has seen: 1" in printed
