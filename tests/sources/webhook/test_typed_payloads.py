"""A webhook with `payload=`, and bodies as senders really write them."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime

import pydantic
import pytest

from tests.harness import until
from tests.http_client import post
from tests.queues import serving
from trio_ambient import AmbientAgent, WebhookTrigger


@dataclass
class Order:
    count: int
    at: datetime
    note: str = ""


class OrderModel(pydantic.BaseModel):
    count: int
    at: datetime
    note: str = ""


WANTED = {"count": 12, "at": datetime(2030, 4, 3, 9, 30, tzinfo=UTC), "note": ""}


def body(**changes):
    return json.dumps({"count": 12, "at": "2030-04-03T09:30:00Z"} | changes).encode()


SAME = [
    body(),
    b"\xef\xbb\xbf" + body(),
    body(extra={"ignored": 1}),
    body(count=12.0),
    body(count="12"),
    body(at="2030-04-03 09:30Z"),
    body(at="2030-04-03T11:30:00.000+02:00"),
    body(at="2030-04-03T04:30:00-0500"),
]
REFUSED = [
    (body(count=12.5), ["$.count"]),
    (body(at="03/04/2030"), ["$.at"]),
    (body(at="3 April 2030"), ["$.at"]),
    (body(note=None), ["$.note"]),
    (b'{"count": "hunter2"}', ["$.count", "$.at"]),
    (b"[]", ["$"]),
]


def shop(hook, got, **options):
    async def handle(trigger):
        got.append(vars(trigger.payload))

    return AmbientAgent.from_handler(handle, hook, **options)


@pytest.mark.parametrize("kind", [Order, OrderModel])
async def test_each_spelling_gives_the_same_value_or_a_422_that_names_the_field(
    engine, kind, location_or_none, caplog
):
    hook, got = WebhookTrigger(0, "/hook", engine=engine), []
    async with serving(shop(hook, got, payload=kind, store=location_or_none)) as ambient:
        for sent, fields in REFUSED:
            reply = await post(hook.port, sent)
            assert reply.status == 422
            assert all(f"{name}: " in reply.body.decode() for name in fields)
        assert not (await ambient.inspector.find_runs()).runs
        for sent in SAME:
            assert (await post(hook.port, sent)).status == 200
        await until(lambda: len(got) == len(SAME))
    assert got == [WANTED] * len(SAME)
    assert "hunter2" not in caplog.text


async def test_a_form_fills_the_class():
    hook, got = WebhookTrigger(0, "/hook", accept_forms=True), []
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    async with serving(shop(hook, got, payload=Order)):
        await post(hook.port, b"count=12&at=2030-04-03T09%3A30Z", headers=headers)
        await until(lambda: got)
    assert got == [WANTED]


async def test_an_event_that_does_not_fit_costs_a_batch_no_other():
    @dataclass
    class CloudEvent:
        data: Order

    event = {"specversion": "1.0", "source": "s", "type": "t"}
    events = [
        event | {"id": str(n), "data": json.loads(each)}
        for n, each in enumerate([body(), body(count=None), body()])
    ]
    hook, got = WebhookTrigger(0, "/hook", envelope="cloudevents"), []
    headers = {"Content-Type": "application/cloudevents-batch+json"}
    async with serving(shop(hook, got, payload=CloudEvent)):
        reply = await post(hook.port, json.dumps(events).encode(), headers=headers)
        assert reply.status == 422
        assert b"event 1: the payload does not fit CloudEvent: $.data.count" in reply.body
        await until(lambda: len(got) == 2)
