"""What is too large for a queue, or for its disk, holds up nothing else."""

import pytest
import trio

from tests.harness import until
from tests.queues import result_of, serving
from trio_ambient import AmbientAgent, AmbientError, open_store


async def length(trigger):
    return len(trigger.payload)


async def test_on_a_nearly_full_disk_only_the_large_payload_waits(tmp_path, caplog):
    async def allow_pages(count):
        await store._database.read(lambda tx: tx.value(f"PRAGMA max_page_count = {count}"))

    async def send_large():
        assert await result_of(await ambient.submit("x" * 5_000_000)) == 5_000_000

    async with open_store(tmp_path / "a.db") as store:
        await allow_pages(500)
        ambient = AmbientAgent.from_handler(length, store=store)
        async with serving(ambient), trio.open_nursery() as nursery:
            nursery.start_soon(send_large)
            await until(lambda: "has no room for" in caplog.text)
            assert await result_of(await ambient.submit("small")) == 5
            assert nursery.child_tasks
            await allow_pages(100_000)


async def test_a_payload_past_the_limit_is_refused_at_once(location):
    async with serving(AmbientAgent.from_handler(length, store=location)) as ambient:
        with pytest.raises(AmbientError, match=r"limit is 67,108,864.*store.not_json"):
            await ambient.submit("x" * 2**26)
        assert await result_of(await ambient.submit("small")) == 5
