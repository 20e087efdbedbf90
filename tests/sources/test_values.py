"""Items that are not plain JSON, from the sources that have no sender to refuse."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
import trio

from tests.harness import until
from tests.queues import eventually, serving
from trio_ambient import AmbientAgent, ChannelSource, PollSource


@dataclass
class Row:
    price: Decimal


def polled(items):
    async def fetch(last):
        return items[last or 0 :], len(items)

    return PollSource("rows", fetch, every=60)


def sent(items):
    send, receive = trio.open_memory_channel(len(items))
    for item in items:
        send.send_nowait(item)
    return ChannelSource("rows", receive)


@pytest.mark.parametrize("source_of", [polled, sent])
async def test_a_store_takes_values_and_what_is_none_is_a_dead_letter(source_of, location):
    items = [1, {"paid": date(2030, 1, 2)}, {"lock": object()}, Row(Decimal("1.10")), 5]
    got = []

    async def handle(trigger):
        got.append(trigger.payload)

    async def dead_letters():
        page = await ambient.inspector.find_runs(status="dead", source="rows")
        return page.runs and page

    async with serving(
        AmbientAgent.from_handler(handle, source_of(items), store=location, key=lambda _: "one")
    ) as ambient:
        await until(lambda: 5 in got)
        [dead] = (await eventually(dead_letters)).runs
    assert got == [1, {"paid": "2030-01-02"}, {"price": "1.10"}, 5]
    assert ".lock: this object cannot be written as JSON" in dead.failures[0].error
