"""CloudEvents as their SDK makes them, Pub/Sub pushes, and what google-adk's routes accept."""

import base64
import gzip
import json

import pytest
from cloudevents.core.bindings.http import to_binary_event, to_structured_event
from cloudevents.core.v1.event import CloudEvent

from tests.http_client import post
from trio_ambient import AmbientAgent, GitHubVerifier, TokenVerifier, WebhookTrigger

from .receiver import receiving
from .test_verifiers import SECRET, github

STRUCTURED = {"Content-Type": "application/cloudevents+json; charset=utf-8"}
BATCH = {"Content-Type": "application/cloudevents-batch+json"}
ALL_BYTES = bytes(range(256))
SUBSCRIPTION = "projects/p/subscriptions/s"


def b64(data):
    return base64.b64encode(data).decode()


def cloud_event(data, content_type="application/json", **attributes):
    attributes = {"id": "1", "source": "/shop", "type": "order", "specversion": "1.0"} | attributes
    return CloudEvent(attributes | {"datacontenttype": content_type}, data)


def push(data, **fields):
    message = {"data": b64(data), "messageId": "7", **fields}
    return {"message": message, "subscription": SUBSCRIPTION}


async def send(engine, envelope, body, headers=()):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    async with receiving(engine, envelope=envelope) as (hook, triggers):
        return await post(hook.port, body, headers=headers), triggers


@pytest.mark.parametrize(
    ("data", "content_type", "fields"),
    [
        ({"n": 10**30, "é": None}, "application/json", {"data": {"n": 10**30, "é": None}}),
        ("12", "text/plain", {"data": "12"}),
        (ALL_BYTES, "image/png", {"data_base64": b64(ALL_BYTES)}),
        (b"abc", "application/octet-stream", {"data_base64": "YWJj"}),
        (None, "application/json", {}),
    ],
)
async def test_binary_and_structured_mode_give_the_same_trigger(engine, data, content_type, fields):
    event = cloud_event(data, content_type, subject='Zürich "100%"')
    async with receiving(engine, envelope="cloudevents") as (hook, triggers):
        for message in to_binary_event(event), to_structured_event(event):
            assert (await post(hook.port, message.body, headers=message.headers)).status == 200
    binary, structured = triggers
    assert binary.id == structured.id == "/shop 1"
    assert binary.payload == structured.payload
    assert binary.payload["subject"] == 'Zürich "100%"'
    assert {k: v for k, v in binary.payload.items() if k in ("data", "data_base64")} == fields


async def test_json_inside_data_base64_is_also_parsed(engine):
    message = to_structured_event(cloud_event(b'{"a": 1}'))
    _, [trigger] = await send(engine, "cloudevents", message.body, message.headers)
    assert trigger.payload["data"] == {"a": 1}
    assert base64.b64decode(trigger.payload["data_base64"]) == b'{"a": 1}'


async def test_a_batch_runs_each_distinct_event_once(engine, nursery):
    events = [cloud_event({}), cloud_event({}, id="2"), cloud_event({}, source="/bank")]
    body = b"[%s]" % b",".join(to_structured_event(event).body for event in events)
    hook, runs = WebhookTrigger(0, "/hook", envelope="cloudevents", engine=engine), []

    async def handler(trigger, agent):
        runs.append(trigger.id)

    ambient = AmbientAgent(None, hook, handler=handler, max_concurrent_triggers=1)
    await nursery.start(ambient.run)
    for batch in body, body, b"[]":
        assert (await post(hook.port, batch, headers=BATCH)).status == 200
    await ambient.drain(5)
    assert runs == ["/shop 1", "/shop 2", "/bank 1"]


async def test_a_verifier_guards_an_envelope(engine):
    class BodySignature:
        verify = GitHubVerifier(SECRET).verify

    message = to_structured_event(cloud_event({"n": 1}))
    headers = message.headers | github(message.body)
    changed = message.body.replace(b"order", b"older")
    async with receiving(engine, envelope="cloudevents", verifier=BodySignature()) as (hook, got):
        assert (await post(hook.port, message.body, headers=headers)).status == 200
        assert (await post(hook.port, changed, headers=headers)).status == 401
    assert [trigger.payload["type"] for trigger in got] == ["order"]


async def test_a_token_sent_as_an_attribute_stays_out_of_the_trigger(engine):
    message = to_binary_event(cloud_event({"n": 1}, token="hunter2"))
    verifier = TokenVerifier("hunter2", "ce-token")
    async with receiving(engine, envelope="cloudevents", verifier=verifier) as (hook, got):
        assert (await post(hook.port, message.body, headers=message.headers)).status == 200
    [trigger] = got
    assert (trigger.id, trigger.payload["data"]) == ("/shop 1", {"n": 1})
    assert "hunter2" not in [*trigger.payload.values(), *trigger.headers.values()]


@pytest.mark.parametrize(
    ("data", "fields"),
    [
        (b'{"a": [1]}', {"data": {"a": [1]}}),
        ("héllo".encode(), {"data": "héllo"}),
        (b"NaN", {"data": "NaN"}),
        (b"1\0", {"data": "1\0"}),
        (ALL_BYTES, {"data_base64": b64(ALL_BYTES)}),
        (b"", {"data": None}),
    ],
)
async def test_a_pubsub_push(engine, data, fields):
    sent = push(data, attributes={"k": "v"}, orderingKey="o") | {"deliveryAttempt": 2}
    _, [trigger] = await send(engine, "pubsub", sent)
    assert trigger.id == f"{SUBSCRIPTION} 7"
    assert trigger.payload == {
        "subscription": SUBSCRIPTION,
        "deliveryAttempt": 2,
        "messageId": "7",
        "orderingKey": "o",
        "attributes": {"k": "v"},
        **fields,
    }


async def test_a_gzipped_push_with_a_token_in_its_url(engine):
    body, verifier = gzip.compress(json.dumps(push(b"1")).encode()), TokenVerifier("t", query="k")
    async with receiving(engine, envelope="pubsub", verifier=verifier) as (hook, triggers):
        await post(hook.port, body, path="/hook?k=t", headers={"Content-Encoding": "gzip"})
    assert [(trigger.payload["data"], trigger.principal) for trigger in triggers] == [(1, "token")]


async def test_messages_without_an_id_are_not_duplicates(engine):
    async with receiving(engine, envelope="pubsub") as (hook, triggers):
        for _ in range(2):
            await post(hook.port, b'{"message": {}}')
    first, second = triggers
    assert first.payload == {"data": None, "attributes": {}}
    assert first.id != second.id


@pytest.mark.parametrize("encode", [to_binary_event, to_structured_event])
async def test_a_pubsub_message_through_eventarc_is_decoded_too(engine, encode):
    kind = "google.cloud.pubsub.topic.v1.messagePublished"
    message = encode(cloud_event(push(b'{"a": 1}'), type=kind))
    _, [trigger] = await send(engine, "cloudevents", message.body, message.headers)
    assert (trigger.id, trigger.payload["data"]["data"]) == ("/shop 1", {"a": 1})


async def test_other_data_with_a_message_is_left_alone(engine):
    message = to_binary_event(cloud_event({"message": {"data": "text"}}))
    _, [trigger] = await send(engine, "cloudevents", message.body, message.headers)
    assert trigger.payload["data"] == {"message": {"data": "text"}}


@pytest.mark.parametrize(
    ("body", "id", "data"),
    [
        ({"id": "1", "source": "/shop", "data": {"a": 1}}, "/shop 1", {"a": 1}),
        ({"id": "1", "bucket": "b"}, "1", {"id": "1", "bucket": "b"}),
        (
            push(b"hi"),
            f"{SUBSCRIPTION} 7",
            {"subscription": SUBSCRIPTION, "messageId": "7", "data": "hi", "attributes": {}},
        ),
    ],
)
async def test_the_plain_json_that_adks_eventarc_route_takes(engine, body, id, data):
    _, [trigger] = await send(engine, "cloudevents", body, {"Content-Type": "application/json"})
    assert (trigger.id, trigger.payload["data"]) == (id, data)


@pytest.mark.parametrize(
    ("envelope", "body", "headers", "complaint"),
    [
        ("pubsub", b"{", {}, "JSON"),
        ("pubsub", {"data": "aGk="}, {}, "'message'"),
        ("pubsub", {"message": {"data": "*"}}, {}, "'message.data' is not base64"),
        ("pubsub", {"message": {"messageId": []}}, {}, "'messageId' must be a string"),
        ("cloudevents", [], STRUCTURED, "JSON object"),
        ("cloudevents", {"id": {}}, STRUCTURED, "'id' must be a string"),
        ("cloudevents", {"data_base64": 5}, STRUCTURED, "'data_base64' is not base64"),
        ("cloudevents", {}, BATCH, "array"),
        ("cloudevents", [{"id": "1"}, 2], BATCH, "JSON object"),
        ("cloudevents", [{}] * 5001, BATCH, "at most 5000"),
        ("cloudevents", {}, {"ce-id": "%FF"}, "'ce-id'"),
    ],
)
async def test_a_bad_envelope_gets_400_and_no_trigger(engine, envelope, body, headers, complaint):
    response, triggers = await send(engine, envelope, body, headers)
    assert (response.status, triggers) == (400, [])
    assert complaint in response.body.decode()


async def test_without_the_option_nothing_is_unwrapped(engine):
    _, [trigger] = await send(engine, None, push(b"hi"))
    assert trigger.payload == push(b"hi")


@pytest.mark.parametrize("envelope", ["pubsub", "cloudevents"])
async def test_the_default_limit_leaves_room_for_base64(engine, envelope):
    response, [trigger] = await send(engine, envelope, push(b"a" * 2**20))
    message = trigger.payload if envelope == "pubsub" else trigger.payload["data"]
    assert (response.status, len(message["data"])) == (200, 2**20)
    status = (await send(engine, envelope, push(b"a" * 10_000_000)))[0].status
    assert status == (200 if envelope == "pubsub" else 413)


async def test_event_grids_largest_batch(engine):
    response, triggers = await send(engine, "cloudevents", [{"id": "1"}] * 5000, BATCH)
    assert (response.status, len(triggers)) == (200, 5000)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        ({"order": 1}, {}),
        (b"plain words", {}),
        ({"message": {"text": "hi"}}, {"X-Goog-Pubsub-Message-Id": "2070443601311540"}),
    ],
)
async def test_an_unwrapped_push_is_told_what_to_set(engine, body, headers, caplog):
    response, triggers = await send(engine, "pubsub", body, headers)
    assert (response.status, triggers) == (400, [])
    for advice in "payload unwrapping", "id_header='x-goog-pubsub-message-id'":
        assert advice in response.body.decode() and advice in caplog.text


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ('"a b"', "a b"),
        (r'"say \"hi\" \\ %C3%A9"', 'say "hi" \\ é'),
        ("%22a%22", '"a"'),
        ('"a" or "b"', '"a" or "b"'),
    ],
)
async def test_a_quoted_attribute_loses_its_quotes(engine, sent, meant):
    _, [trigger] = await send(engine, "cloudevents", {}, {"ce-id": '"1"', "ce-subject": sent})
    assert (trigger.id, trigger.payload["subject"]) == ("1", meant)


async def test_an_event_of_another_type_is_not_taken_for_pubsub(engine):
    data = {"message": {"id": 5, "data": "abcd"}, "subscription": "monthly"}
    message = to_binary_event(cloud_event(data, type="com.shop.notice"))
    _, [trigger] = await send(engine, "cloudevents", message.body, message.headers)
    assert trigger.payload["data"] == data
