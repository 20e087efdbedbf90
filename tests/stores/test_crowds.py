"""Many tasks that wait for one thing cost in proportion to their number, not to its square."""

import trio

from tests.queues import result_of, serving
from trio_ambient import AmbientAgent, Batch
from trio_ambient.stores.queue import operations, rows


def count_calls(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(None) or original(*args))
    return calls


async def test_senders_at_a_full_queue_try_only_a_few_times_each(location, monkeypatch):
    async def handle(trigger):
        await trio.lowlevel.checkpoint()

    tries = count_calls(monkeypatch, operations, "put")
    async with serving(AmbientAgent.from_handler(handle, store=location, max_pending=8)) as ambient:
        async with trio.open_nursery() as senders:
            for number in range(600):
                senders.start_soon(ambient.submit, number)
    assert 600 <= len(tries) < 10 * 600


async def test_each_member_of_a_batch_reads_its_result_without_the_others(location, monkeypatch):
    async def count(triggers):
        return len(triggers)

    ambient = AmbientAgent.from_handler(count, store=location, batch=Batch(50, quiet=60))
    async with serving(ambient):
        handles = await ambient.submit_many(range(50))
        await result_of(handles[0])
        decoded = count_calls(monkeypatch, rows, "trigger_of")
        assert [await result_of(each) for each in handles] == [50] * 50
    assert 0 < len(decoded) <= 50
