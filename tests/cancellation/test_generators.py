import pytest
import trio

from trio_ambient import AmbientAgent, ChannelSource, FunctionAgent, Runner


async def run_each(agent_fn, *payloads, read_after=0):
    """Each payload's texts and last output. The reader is late, so that every `yield` waits."""
    send, receive = trio.open_memory_channel(len(payloads))
    with send:
        for payload in payloads:
            send.send_nowait(payload)
    runner = Runner(FunctionAgent("agent", agent_fn), app_name="app")
    ambient = AmbientAgent(None, ChannelSource("host", receive), invoker=runner)
    outputs, texts, endings = ambient.take_output(0), {payload: [] for payload in payloads}, {}
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ambient.run)
        await trio.sleep(read_after)
        async for output in outputs:
            if output.event:
                texts[output.trigger.payload].append(output.event.content_text())
            else:
                endings[output.trigger.payload] = output
    return texts, endings


async def test_an_agent_may_yield_inside_its_own_timeout(autojump_clock):
    async def agent(ctx):
        with trio.move_on_after(1):
            yield "nobody reads this in time"
        yield f"gave up at {trio.current_time():g}"

    texts, endings = await run_each(agent, "a", read_after=5)
    assert (texts["a"], endings["a"].outcome) == (["gave up at 1"], "completed")


async def test_an_agent_may_yield_inside_its_own_nursery(autojump_clock):
    async def failing_tool():
        await trio.sleep(1)
        raise ValueError

    async def agent(ctx):
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(failing_tool)
                yield "nobody reads this in time"
        except* ValueError:
            yield "the tool failed"

    texts, endings = await run_each(agent, "a", read_after=5)
    assert (texts["a"], endings["a"].outcome) == (["the tool failed"], "completed")


async def yields_in_timeout():
    with trio.move_on_after(1):
        yield "piece"


async def yields_in_nursery():
    async def failing_tool():
        await trio.sleep(1)
        raise ValueError

    async with trio.open_nursery() as nursery:
        nursery.start_soon(failing_tool)
        yield "piece"


KEPT = []  # from the garbage collector, which would report the same mistake in its own way


@pytest.mark.parametrize("helper", [yields_in_timeout, yields_in_nursery])
async def test_a_helper_generator_fails_only_its_own_run(helper, autojump_clock):
    async def agent(ctx):
        if ctx.trigger.payload == "wrong":
            KEPT.append(helper())
            async for piece in KEPT[-1]:
                await trio.sleep(2)
                yield piece
        await trio.sleep(3)
        yield "unharmed"

    texts, endings = await run_each(agent, "wrong", "sibling")
    assert (texts["sibling"], endings["sibling"].outcome) == (["unharmed"], "completed")
    assert endings["wrong"].error.code == "agent.yield_in_cancel_scope"
    assert "trio.as_safe_channel" in str(endings["wrong"].error)


def reading_safely(helper):
    async def agent(ctx):
        async with trio.as_safe_channel(helper)() as pieces:
            async for piece in pieces:
                await trio.sleep(2)
                yield piece

    return agent


async def test_as_safe_channel_cures_a_yield_in_a_nursery(autojump_clock):
    _, endings = await run_each(reading_safely(yields_in_nursery), "a")
    assert isinstance(endings["a"].error, ValueError)  # the tool's own error


async def test_as_safe_channel_does_not_cure_a_yield_in_a_timeout(autojump_clock):
    """Trio's behaviour, which the docs warn of: the reader's block ends early, with no error."""
    texts, endings = await run_each(reading_safely(yields_in_timeout), "a")
    assert (texts["a"], endings["a"].outcome) == ([], "completed")
