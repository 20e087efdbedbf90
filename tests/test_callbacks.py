"""An async function is refused wherever it would not be awaited."""

from contextlib import asynccontextmanager
from functools import partial

import pytest

import trio_ambient as ta
from tests.queues import serving
from trio_ambient.testing import ScriptedModel


async def answer(*_):
    return "yes"


class Answerer:
    async def __call__(self, *_):
        return "yes"


@asynccontextmanager
async def manager(*_):
    yield


def agent(**options):
    return ta.AmbientAgent.from_agent(ta.LlmAgent("bot", ScriptedModel("ok")), **options)


TAKERS = {
    "accept": lambda fn: agent(accept=fn),
    "key": lambda fn: agent(key=fn),
    "session": lambda fn: agent(session=fn),
    "tenant": lambda fn: agent(tenants=ta.Tenants(fn)),
    "priority": lambda fn: agent(priority=fn),
    "version": lambda fn: agent(version=fn, when_busy=ta.WhenBusy.KEEP_LATEST),
    "prompt": lambda fn: agent(prompt=fn),
    "on": lambda fn: ta.Retry(2, on=fn),
    "wrapper": lambda fn: agent().wrap_runs(fn),
    "clock": lambda fn: ta.CronTrigger("@daily", clock=fn),
}


@pytest.mark.parametrize("name", TAKERS)
def test_it_is_refused_at_construction(name):
    for fn in (answer, partial(answer, 1), Answerer(), manager):
        with pytest.raises(TypeError, match=f"{name} must be a plain function"):
            TAKERS[name](fn)


@pytest.mark.parametrize("name", ["accept", "key", "session", "tenant"])
async def test_one_behind_a_lambda_fails_the_run(name):
    async with serving(TAKERS[name](lambda trigger: answer())) as ambient:
        with pytest.raises(ta.AmbientError, match=f"{name}.* returned a coroutine"):
            await (await ambient.submit(1)).result()
