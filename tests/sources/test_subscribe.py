import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.harness import Manual
from trio_ambient import ChannelSource, IntakeClosed


async def test_a_subscription_ends_with_its_source():
    send, receive = trio.open_memory_channel(3)
    with send:
        for payload in "abc":
            send.send_nowait(payload)
    async with ChannelSource("letters", receive).subscribe() as triggers:
        seen = [(trigger.source, trigger.payload) async for trigger in triggers]
    assert seen == [("letters", "a"), ("letters", "b"), ("letters", "c")]


async def test_the_buffer_is_bounded_and_what_it_drops_is_logged(autojump_clock, caplog):
    source = Manual()
    async with source.subscribe():
        await source.send(*range(256))
        with pytest.raises(trio.TooSlowError), trio.fail_after(1):
            await source.send("one more")
    assert "dropped 256 unread" in caplog.text
    with pytest.raises(IntakeClosed):
        await source.send("late")


async def test_a_commit_waits_for_the_reader():
    source, commits = Manual(), []

    async def commit():
        commits.append(len(commits))

    async with source.subscribe() as triggers, trio.open_nursery() as nursery:
        nursery.start_soon(lambda: source.send(0, 1, 2, commit=commit))
        for count in range(3):
            await wait_all_tasks_blocked()
            assert len(commits) == count
            assert (await triggers.receive()).payload == count
