"""Waits and signals that were dated while the store's clock was a year ahead."""

import pytest
import trio

from trio_ambient import AmbientError, current_run

YEAR = 365 * 86_400


async def put_right(stored):
    await stored.jump_wall_clock(-YEAR)
    await stored.store.queue("work").submit("a write, by which the queue notices", delay=YEAR)
    await stored.settle()


@pytest.mark.parametrize("is_loaded", [False, True], ids=["unloaded", "loaded"])
@pytest.mark.parametrize("kind", ["sleep", "wait_for", "ask"])
async def test_a_wait_counts_from_when_the_clock_is_right(stored, kind, is_loaded):
    async def work(trigger):
        run = current_run()
        if kind == "sleep":
            await run.sleep("nap", 100)
        elif kind == "wait_for":
            await run.wait_for("go", timeout=100)
        else:
            with pytest.raises(AmbientError, match="expired"):
                await run.ask("sure?", timeout=100)

    async with stored:
        await stored.jump_wall_clock(YEAR)
        handle = await (await stored.start(work)).submit(None)
        await stored.wait(0 if is_loaded else 5)
        await put_right(stored)
        began = trio.current_time()
        await stored.result_of(handle, within=103)
        assert trio.current_time() - began >= 99


async def test_signals_keep_their_order_and_their_audience(stored):
    async def work(trigger):
        heard = []
        while signal := await current_run().wait_for("news", timeout=100):
            heard.append(signal.payload)
        return heard

    async with stored:
        await stored.jump_wall_clock(YEAR)
        ambient, handles = await stored.start(work), []
        for number in range(3):
            handles.append(await ambient.submit(None))
            await stored.wait(2)
            if number == 2:
                await put_right(stored)
                handles.append(await ambient.submit(None))
            await ambient.signal("news", number)
            await stored.wait(2)
        heard = [await stored.result_of(handle, within=110) for handle in handles]
    assert heard == [[0, 1, 2], [1, 2], [2], [2]]
