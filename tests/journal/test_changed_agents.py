"""A deploy that would make an agent repeat its work fails the run, and a rollback resumes it."""

import pytest

from trio_ambient import (
    FunctionAgent,
    FunctionCall,
    FunctionTool,
    LlmAgent,
    SequentialAgent,
    ToolError,
    current_run,
)
from trio_ambient.testing import ScriptedModel

from .system import Log

pytest.importorskip("pydantic")

BOOK = FunctionCall("book", {"city": "Oslo"})


async def charge_and_wait(log):
    await current_run().step("charge", log.do, "charge", undo=log.undo)
    await current_run().wait_for("confirmed")
    return "booked"


def desk(log, *replies, name="desk", tool="book", with_nights=False):
    async def book(city: str):
        """Book a room."""
        return await charge_and_wait(log)

    async def book_nights(city: str, nights: int):
        """Book a room."""
        return await charge_and_wait(log)

    tools = [FunctionTool(book_nights if with_nights else book, name=tool)]
    return LlmAgent(name, ScriptedModel(*replies), tools=tools)


def team(log, name="team"):
    return SequentialAgent(name, [FunctionAgent("clerk", lambda ctx: charge_and_wait(log))])


def team_of(log, *names):
    """Those members, and then one that waits."""
    members = [FunctionAgent(name, lambda ctx: Log().do("done")) for name in names]
    return SequentialAgent("team", [*members, *team(log).sub_agents])


def one_desk(log):
    return desk(log, BOOK, "booked")


DEPLOYS = {
    "a tool renamed": (one_desk, lambda log: desk(log, BOOK, tool="reserve"), "tool 'book'"),
    "a parameter added": (one_desk, lambda log: desk(log, BOOK, with_nights=True), "tool 'book'"),
    "an agent renamed": (one_desk, lambda log: desk(log, BOOK, name="help"), "agent 'desk'"),
    "an agent in a team": (one_desk, lambda log: SequentialAgent("t", [one_desk(log)]), "'desk'"),
    "a member put first": (
        lambda log: team_of(log, "draft"),
        lambda log: team_of(log, "check", "draft"),
        "'check' comes before 'draft'",
    ),
    "a team renamed": (team, lambda log: team(log, "crew"), "agent 'team'"),
}


@pytest.mark.parametrize("deploy", DEPLOYS)
async def test_finished_steps_are_not_repeated(stored, deploy):
    log, (before, after, blamed) = Log(), DEPLOYS[deploy]
    async with stored:
        handle = await (old := await stored.start(agent := before(log), "q")).submit("go")
        await stored.wait(5)
        await stored.stop(old)
        await (new := await stored.start(after(log), "q")).signal("confirmed")
        assert blamed in await stored.error_of(handle)
        await new.inspector.retry(handle.id)  # with no rollback
        assert blamed in await stored.error_of(handle)
        await stored.stop(new)
        await (await stored.start(agent, "q")).inspector.retry(handle.id)
        assert await stored.result_of(handle) == "booked"
    assert log == ["charge"]


async def test_the_model_hears_of_a_replay_that_fails_with_no_work_at_stake(system):
    is_open = [True, False]

    async def book(city: str):
        """Book a room."""
        if not is_open.pop(0):
            raise ToolError("the hotel has closed")
        await current_run().sleep("think it over", 10)

    agent = LlmAgent("desk", model := ScriptedModel(BOOK, "sorry"), tools=[book])
    async with system:
        assert await system.result_of(await (await system.start(agent)).submit("go")) == "sorry"
    assert "the hotel has closed" in repr(model.requests[-1].contents[-1])
