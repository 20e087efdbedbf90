"""`GET <path>/runs/<id>/events`."""

import json
from contextlib import asynccontextmanager

import httpx
import hypercorn.trio
import pytest
import trio

from tests.harness import until
from tests.http_client import connect, post, request_bytes
from tests.queues import eventually, result_of, serving
from tests.runs.test_events import Puppet, piece
from trio_ambient import (
    AmbientAgent,
    Batch,
    Content,
    Event,
    EventActions,
    FailRun,
    FunctionAgent,
    FunctionCall,
    FunctionResponse,
    Part,
    WebhookMount,
    WebhookRejected,
    WebhookServer,
    WebhookTrigger,
    WebhookVerifier,
    open_store,
)
from trio_ambient.sources.webhook import streams


class ByName(WebhookVerifier):
    def verify(self, request):
        if not (name := request.header("x-name")):
            raise WebhookRejected("no name")
        return name


ANN = {"x-name": "ann"}


def replica(puppet, where, store=None, **options):
    hook = WebhookTrigger(where, "/hook", verifier=ByName(), receipts=True, name="hook")
    agent = FunctionAgent("puppet", puppet.turn)
    return AmbientAgent.from_agent(agent, hook, store=store, prompt="SECRET", **options)


def port_of(ambient):
    return ambient.sources[0].port


async def start_run(port, headers=ANN):
    return json.loads((await post(port, headers=headers)).body)["run"]


async def get(port, run, headers=ANN, method="GET"):
    return await post(port, b"", path=f"/hook/runs/{run}/events", method=method, headers=headers)


class Listener:
    """Parses a stream as a browser does."""

    def __init__(self, response):
        self._lines, self.last_id, self.comments = response.aiter_lines(), None, 0

    async def next(self):
        fields = {}
        with trio.fail_after(20):
            async for line in self._lines:
                name, _, value = line.partition(":")
                if name:
                    fields[name] = value.removeprefix(" ")
                elif line:
                    self.comments += 1
                elif fields:
                    self.last_id = fields.get("id", self.last_id)
                    return fields["event"], json.loads(fields["data"])
        return None

    async def rest(self):
        found = []
        while event := await self.next():
            found.append(event)
        return found


@asynccontextmanager
async def listening(port, run, after=None, **options):
    headers = ANN | ({"last-event-id": after} if after else {})
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=20, **options) as http:
        url = f"http://127.0.0.1:{port}/hook/runs/{run}/events"
        async with http.stream("GET", url, headers=headers) as response:
            assert response.status_code == 200
            assert response.headers["content-type"] == "text/event-stream"
            yield Listener(response)


def said(role, *parts):
    return Event(content=Content(role, parts))


async def test_the_sender_gets_the_answer_and_nothing_else(engine):
    puppet = Puppet()
    async with serving(replica(puppet, WebhookServer(0, engine=engine))) as ambient:
        run = await start_run(port := port_of(ambient))
        async with listening(port, run) as stream:
            puppet.tell(
                said("model", Part(text="SECRET", thought=True)),
                said("model", Part(function_call=FunctionCall(name="SECRET"))),
                said("user", Part(function_response=FunctionResponse(name="SECRET", response={}))),
                Event(actions=EventActions(state_delta={"SECRET": 1})),
                Event(error_code="x", content=Content.from_text("SECRET", role="model")),
                piece("wrong"),
                Event(partial=True, interrupted=True),
                piece("two\n\nid: lines"),
                "two\n\nid: lines 字",
                None,
            )
            assert await stream.rest() == [
                ("partial", {"text": "wrong"}),
                ("restart", {}),
                ("partial", {"text": "two\n\nid: lines"}),
                ("message", {"text": "two\n\nid: lines 字"}),
                ("end", {"run": run, "status": "completed", "result": "two\n\nid: lines 字"}),
            ]
        assert (await get(port, run, ANN | {"last-event-id": stream.last_id})).status == 204


async def test_a_stream_that_is_cut_goes_on_from_another_replica(engine, location):
    def message(n):
        return "message", {"text": str(n)}

    puppet = Puppet()
    async with open_store(location) as one, open_store(location) as two:
        worker = replica(puppet, WebhookServer(0, engine=engine), one)
        front = replica(puppet, WebhookServer(0, engine=engine), two, intake_only=True)
        async with serving(worker, front):
            run = await start_run(port_of(front))
            async with listening(port_of(front), run) as stream:
                puppet.tell(*map(str, range(5)))
                got = [await stream.next() for _ in range(5)]
                puppet.tell(*map(str, range(5, 20)))
                await front.drain()
                got += await stream.rest()
            async with listening(port_of(worker), run, stream.last_id) as stream:
                puppet.tell(*map(str, range(20, 30)), FailRun("out of ink", retry=False))
                got += await stream.rest()
    end = ("end", {"run": run, "status": "dead", "error": "out of ink"})
    assert got == [*map(message, range(30)), end]


async def test_the_rules_of_access_are_those_of_a_receipt(engine):
    async with serving(replica(Puppet(), WebhookServer(0, engine=engine))) as ambient:
        run = await start_run(port := port_of(ambient))
        assert (await get(port, run, {})).status == 401
        assert (await get(port, run, {"x-name": "bo"})).status == 404
        assert (await get(port, "unknown")).status == 404
        assert (await get(port, run, ANN | {"last-event-id": "unknown"})).status == 400
        assert (await get(port, run, method="DELETE")).status == 405
        assert (await get(port, run, method="HEAD")).status == 200
        assert (await ambient.handle(run).record()).status == "running"


async def test_a_batch_that_another_sender_joins_says_nothing():
    puppet = Puppet()
    async with serving(replica(puppet, 0, batch=Batch(2))) as ambient:
        run = await start_run(port := port_of(ambient))
        async with listening(port, run) as stream:
            await start_run(port, {"x-name": "bo"})
            puppet.tell(piece("of bo"), "of bo", None)
            assert await stream.rest() == [
                ("end", {"run": run, "status": "completed", "shared": True})
            ]


async def test_streams_are_bounded_and_one_that_is_left_frees_its_place(engine):
    async def has_room():
        async with connect(port) as client:
            await client.send(request_bytes(b"", path=path, method="GET", headers=ANN))
            return b" 200 " in await client.stream.receive_some()

    server = WebhookServer(0, engine=engine, max_connections=3)
    async with serving(replica(Puppet(), server)) as ambient:
        run = await start_run(port := port_of(ambient))
        path = f"/hook/runs/{run}/events"
        async with listening(port, run):
            assert (await get(port, run)).status == 503
        await eventually(has_room, streams.HEARTBEAT_SECONDS - 5)


async def test_a_client_that_reads_nothing_holds_up_neither_the_run_nor_a_drain(engine):
    puppet = Puppet()
    async with serving(
        replica(puppet, WebhookServer(0, engine=engine, reply_timeout=99))
    ) as ambient:
        run = await start_run(port := port_of(ambient))
        async with connect(port) as client:
            path = f"/hook/runs/{run}/events"
            await client.send(request_bytes(b"", path=path, method="GET", headers=ANN))
            await client.stream.receive_some()
            puppet.tell(*[piece("x" * 2**20)] * 24, "done", None)
            assert await result_of(ambient.handle(run)) == "done"
            with trio.fail_after(20):
                await ambient.drain(99)


async def test_a_quiet_stream_has_heartbeats(monkeypatch):
    monkeypatch.setattr(streams, "HEARTBEAT_SECONDS", 0.01)
    puppet = Puppet()

    async def end_after_heartbeats():
        await until(lambda: stream.comments > 3)
        puppet.tell(None)

    async with serving(replica(puppet, 0)) as ambient:
        run = await start_run(port := port_of(ambient))
        async with listening(port, run) as stream, trio.open_nursery() as nursery:
            nursery.start_soon(end_after_heartbeats)
            assert [kind for kind, _ in await stream.rest()] == ["end"]


async def test_it_streams_over_http_2():
    pytest.importorskip("h2")
    puppet = Puppet()
    async with serving(replica(puppet, 0)) as ambient:
        run = await start_run(port := port_of(ambient))
        async with listening(port, run, http1=False, http2=True) as stream:
            puppet.tell("one")
            assert await stream.next() == ("message", {"text": "one"})
            puppet.tell(None)
            assert [kind for kind, _ in await stream.rest()] == ["end"]


async def test_a_drain_ends_a_stream_in_a_mount():
    puppet, mount = Puppet(), WebhookMount()
    config = hypercorn.Config.from_mapping(bind="127.0.0.1:0", errorlog=None)
    async with serving(replica(puppet, mount)) as ambient, trio.open_nursery() as nursery:
        [url] = await nursery.start(hypercorn.trio.serve, mount, config)
        run = await start_run(port := int(url.rpartition(":")[2]))
        async with listening(port, run) as stream:
            puppet.tell("one")
            assert await stream.next() == ("message", {"text": "one"})
            ambient.request_drain()
            assert await stream.rest() == []
        nursery.cancel_scope.cancel()
