import pytest
import trio

from tests.agents.llm.chat import Chat, call, texts
from trio_ambient import (
    Event,
    EventActions,
    FunctionAgent,
    LlmAgent,
    LoopAgent,
    NodeInfo,
    ParallelAgent,
    SequentialAgent,
    ToolContext,
    wire,
)
from trio_ambient.testing import ScriptedModel, sweep_cancellation

ESCALATE = EventActions(escalate=True)


def step(name, make=None, *, takes=0):
    """An agent that emits `make(ctx)`, or else its name."""

    async def run(ctx):
        await trio.sleep(takes)
        return make(ctx) if make else name

    return FunctionAgent(name, run)


def counter(name="count"):
    return step(name, lambda ctx: Event(output=(ctx.input or 0) + 1))


async def test_a_sequence_hands_each_output_on():
    steps = [
        counter(),
        step("silent", lambda ctx: None),
        step("say", lambda ctx: f"got {ctx.input}"),
        LlmAgent("bot", ScriptedModel("bye")),
    ]
    events = await Chat(SequentialAgent("team", steps)).say()
    assert [(e.author, e.node_info.path, e.output) for e in events if e.node_info.output_for] == [
        ("count", "team@1/count@1", 1),
        ("silent", "team@1/silent@1", None),
        ("say", "team@1/say@1", "got 1"),
        ("bot", "team@1/bot@1", "bye"),
        ("team", "team@1", "bye"),
    ]
    path = "team@1/bot@1"
    assert events[-2].node_info == NodeInfo(path, output_for=[path], message_as_output=True)
    assert [wire.loads(wire.dumps(e, "adk-python"), "adk-python") for e in events] == events


async def test_each_turn_starts_afresh():
    chat = Chat(SequentialAgent("team", [step("a"), step("b")]))
    assert texts(await chat.say()) == texts(await chat.say()) == ["a", "b"]


async def test_a_retry_goes_on_at_the_step_that_failed():
    ran = []
    steps = [
        step("mail", lambda ctx: ran.append("mail")),
        counter(),
        LlmAgent("bot", ScriptedModel(ConnectionError(), "ok"), instruction=lambda c: f"{c.input}"),
    ]
    chat = Chat(SequentialAgent("team", steps))
    with pytest.raises(ConnectionError):
        await chat.say(turn="t")
    assert [event.author for event in await chat.say(turn="t")] == ["bot", "team"]
    assert ran == ["mail"] and steps[2].model.requests[1].instruction == "1"


async def test_a_loop_ends_at_its_bound():
    events = await Chat(LoopAgent("loop", [counter()], max_iterations=3)).say()
    assert (events[-2].node_info.path, events[-1].output) == ("loop@1/count@3", 3)


async def test_a_loop_ends_when_a_tool_escalates_and_keeps_the_last_output():
    async def accept(ctx: ToolContext):
        ctx.escalate()

    writer = LlmAgent("writer", ScriptedModel("draft 1", "draft 2"))
    critic = LlmAgent("critic", ScriptedModel("again", call("accept")), tools=[accept])
    events = await Chat(LoopAgent("loop", [writer, critic])).say()
    assert events[-2].actions.escalate
    assert (events[-1].author, events[-1].output) == ("loop", "draft 2")


async def test_escalation_passes_through_other_teams_and_ends_the_nearest_loop_only():
    stop = step("stop", lambda ctx: Event(actions=ESCALATE))
    body = SequentialAgent("body", [ParallelAgent("fan", [stop, step("beside")]), step("skipped")])
    outer = LoopAgent("outer", [LoopAgent("inner", [body]), step("after")], max_iterations=2)
    assert texts(await Chat(outer).say()) == ["beside", "after"] * 2


async def test_a_loop_of_agents_that_never_wait_can_be_cancelled():
    async def cancel(ctx):
        scope.cancel()

    with trio.CancelScope() as scope:
        await Chat(LoopAgent("loop", [FunctionAgent("a", cancel)], max_iterations=10**9)).say()
    assert scope.cancelled_caught


async def test_branches_run_at_once(autojump_clock):
    inner = ParallelAgent("inner", [step("c", takes=3)])
    chat = Chat(ParallelAgent("fan", [step("a", takes=2), step("b", takes=1), inner]))
    events = await chat.say()
    assert trio.current_time() == 3
    assert [(e.content_text(), e.branch) for e in events if e.content] == [
        ("b", "fan.b"),
        ("a", "fan.a"),
        ("c", "fan.inner.inner.c"),
    ]
    assert (events[-1].branch, events[-1].output) == (
        None,
        {"a": "a", "b": "b", "inner": {"c": "c"}},
    )
    assert (await chat.session()).events[1:] == events


async def test_a_failed_branch_cancels_the_rest_and_its_error_is_unwrapped(autojump_clock):
    team = ParallelAgent("fan", [step("slow", takes=99), step("bad", lambda ctx: 1 / 0, takes=1)])
    with pytest.raises(ZeroDivisionError):
        await Chat(team).say()
    assert trio.current_time() == 1


async def test_an_agent_of_your_own_can_run_a_team():
    team = SequentialAgent("team", [step("a")])
    events = await Chat(FunctionAgent("outer", team.run)).say()
    assert (events[-1].author, events[-1].node_info.path) == ("team", "outer@1/team@1")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SequentialAgent("team", []), "at least one"),
        (lambda: ParallelAgent("team", [step("a"), step("a")]), "two sub-agents are named 'a'"),
        (lambda: ParallelAgent("team", [step("a.b")]), "cannot name a branch"),
        (lambda: LoopAgent("team", [step("a")], max_iterations=0), "at least 1"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_parallel_branches_all_end_and_a_retry_finishes_each_step_once(record_property):
    async def scenario(cancellable):
        inside = set()

        async def branch(ctx):
            inside.add(ctx.path)
            try:
                yield "working"
                yield Event(output=ctx.agent.name)
            finally:
                inside.remove(ctx.path)

        loop = LoopAgent("loop", [FunctionAgent("b", branch)], max_iterations=2)
        bot = LlmAgent("bot", ScriptedModel("an answer", "an answer"))
        chat = Chat(ParallelAgent("fan", [FunctionAgent("a", branch), loop, bot]))
        with cancellable:
            await chat.say(turn="t")
        assert not inside
        retried = await chat.say(turn="t")
        assert retried[-1].output == {"a": "a", "loop": "b", "bot": "an answer"}
        events = (await chat.session()).events[1:]
        finished = [path for e in events for path in e.node_info.output_for if path != "fan@1"]
        assert len(finished) == len(set(finished)) == 5

    report = sweep_cancellation(scenario)
    record_property("points", report.points)
    assert report.points > 50
