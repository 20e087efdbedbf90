import pytest

from trio_ambient import LlmAgent, LoopAgent, ParallelAgent, Part, SequentialAgent
from trio_ambient.testing import ScriptedModel

from .chat import Chat, assert_well_formed, call, transcript


async def look():
    return "seen"


@pytest.mark.parametrize("bound", range(8))
async def test_the_bound_never_parts_a_call_from_its_response_or_cuts_the_turn(bound):
    model = ScriptedModel(*[call("look"), "done"] * 3)
    chat = Chat(LlmAgent("bot", model, tools=[look], max_history=bound))
    for word in ("one", "two", "three"):
        await chat.say(word)
    for request in model.requests:
        assert_well_formed(request)
    said = [m[1] for m in transcript(model.requests[-1]) if m[1] in ("one", "two", "three")]
    assert said == ["one", "two", "three"][2 - bound // 3 :]  # a turn is three messages
    assert transcript(model.requests[-1])[-1] == ("user", {"result": "seen"})


async def test_a_branch_sees_above_and_below_but_not_beside():
    models = {name: ScriptedModel(name) for name in ("before", "a", "ab", "deep", "next", "after")}
    agent = {name: LlmAgent(name, model) for name, model in models.items()}
    side = SequentialAgent("side", [ParallelAgent("inner", [agent["deep"]]), agent["next"]])
    fan = ParallelAgent("fan", [agent["a"], agent["ab"], side])
    await Chat(SequentialAgent("all", [agent["before"], fan, agent["after"]])).say()

    def heard_by(name):
        [(_, _, *context)] = transcript(models[name].requests[0])
        return {line.split()[-1] for line in context}

    assert heard_by("a") == heard_by("ab") == heard_by("deep") == {"before"}
    assert heard_by("next") == {"before", "deep"}
    assert heard_by("after") == {"before", "a", "ab", "deep", "next"}


async def test_another_agents_calls_are_retold_and_its_thoughts_are_not():
    first = ScriptedModel([Part(text="secret", thought=True), call("look")], "found it")
    second = ScriptedModel("ok")
    team = [LlmAgent("first", first, tools=[look]), LlmAgent("second", second)]
    await Chat(SequentialAgent("team", team)).say()
    assert transcript(first.requests[1])[1] == ("model", "secret", "look()")
    assert transcript(second.requests[0]) == [
        (
            "user",
            "hello",
            "[first] called look with {}",
            '[first] got from look: {"result": "seen"}',
            "[first] said: found it",
        )
    ]


async def test_a_model_that_spoke_last_is_asked_to_continue():
    model = ScriptedModel("one", "two")
    await Chat(LoopAgent("loop", [LlmAgent("bot", model)], max_iterations=2)).say()
    assert transcript(model.requests[1])[1:] == [("model", "one"), ("user", "Continue.")]
