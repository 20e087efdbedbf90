"""Receipts: who may read or cancel a run, and how long a reply is held."""

import json
from contextlib import asynccontextmanager

import httpx
import pytest
import trio

from tests.harness import until
from tests.http_client import post
from trio_ambient import (
    AmbientAgent,
    Batch,
    FailRun,
    WebhookMount,
    WebhookRejected,
    WebhookServer,
    WebhookTrigger,
    WebhookVerifier,
    open_store,
)


class ByName(WebhookVerifier):
    def verify(self, request):
        if (name := request.header("x-name")) is None:
            raise WebhookRejected("no name")
        return name


async def work(trigger):
    if trigger.payload == "hang":
        await trio.sleep_forever()
    if trigger.payload == "fail":
        raise ValueError('no luck\nTraceback (most recent call last):\n  File "secret.py"')
    if trigger.payload == "refuse":
        raise FailRun("out of stock", retry=False)
    return {"saw": trigger.payload}


async def gather(triggers):
    return [trigger.payload for trigger in triggers]


@pytest.fixture(params=["hypercorn", "httptools", "mount"])
def server(request):
    return WebhookMount() if request.param == "mount" else WebhookServer(0, engine=request.param)


def hook_on(server, path="/hook", **options):
    return WebhookTrigger(server, path, verifier=ByName(), receipts=True, **options)


@asynccontextmanager
async def serving(sources, handler=work, **options):
    ambient = AmbientAgent.from_handler(handler, sources, **options)
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        yield ambient
        nursery.cancel_scope.cancel()


async def ask(server, method, path, payload=None, *, name="ann", headers=(), **more):
    """The status, and the body: parsed, if it is JSON."""
    headers = {**({"x-name": name} if name else {}), **dict(headers), **more}
    body = b"" if payload is None else json.dumps(payload).encode()
    if isinstance(server, WebhookMount):
        transport = httpx.ASGITransport(server, root_path="/app")
        async with httpx.AsyncClient(transport=transport, base_url="http://test/app") as client:
            got = await client.request(method, path, content=body, headers=headers)
        status, body = got.status_code, got.content
    else:
        got = await post(server.port, body, path=path, method=method, headers=headers)
        status, body = got.status, got.body
    return status, json.loads(body) if got.headers.get("content-type", "")[-4:] == "json" else body


async def start(server, payload, path="/hook", **options):
    status, receipt = await ask(server, "POST", path, payload, **options)
    assert status == 200
    return receipt


async def test_a_sender_reads_awaits_and_cancels_its_runs(server, location_or_none):
    async with serving(hook_on(server), store=location_or_none) as ambient:
        first = await start(server, 1)
        assert first.keys() == {"run", "status"}
        done = {"run": first["run"], "status": "completed", "result": {"saw": 1}}
        address = f"/hook/runs/{first['run']}"
        assert await ask(server, "GET", address, prefer="wait=20") == (200, done)
        assert await ask(server, "DELETE", address) == (200, done)
        assert (await start(server, 2, prefer='x, WAIT="20"'))["result"] == {"saw": 2}

        failed = await start(server, "fail", prefer="wait=20")
        assert (failed["status"], failed["error"]) == ("dead", "the run failed")
        assert (await start(server, "refuse", prefer="wait=20"))["error"] == "out of stock"

        address = f"/hook/runs/{(await start(server, 'hang'))['run']}"
        await until(lambda: ambient.statistics().running)
        assert (await ask(server, "GET", address))[1]["status"] == "running"
        status, cancelled = await ask(server, "DELETE", address, prefer="wait=20")
        assert (status, cancelled["status"]) == (200, "cancelled")
        assert cancelled["error"] == "the run was cancelled"


class OutOfStock(FailRun):
    pass


class NoFailRun(Exception):
    pass


async def test_a_sender_is_told_all_that_a_fail_run_said_and_nothing_else(location_or_none):
    noted = FailRun("no: never")
    noted.add_note("a secret")
    told = {
        FailRun("two problems:\n- no name\n- no address"): "two problems:\n- no name\n- no address",
        OutOfStock("none left"): "none left",
        noted: "no: never",
        NoFailRun("a secret"): "the run failed",
        RuntimeError(f"a secret: {noted}"): "the run failed",
    }

    async def fail(trigger):
        raise list(told)[trigger.payload] from ValueError("a secret")

    async with serving(hook_on(server := WebhookServer(0)), fail, store=location_or_none):
        for number, expected in enumerate(told.values()):
            assert (await start(server, number, prefer="wait=20"))["error"] == expected


async def test_others_runs_look_like_unknown_ones(server, location_or_none):
    hooks = [hook_on(server, id_header="x-id"), hook_on(server, "/other")]
    async with serving(hooks, store=location_or_none) as ambient:
        run = (await start(server, "hang", headers={"x-id": "1"}))["run"]
        submitted = await ambient.submit("hang")
        unknown = await ask(server, "GET", "/hook/runs/e-0")
        assert unknown[0] == 404
        for method in ("GET", "DELETE"):
            assert await ask(server, method, f"/hook/runs/{run}", name="bob") == unknown
            for path in (f"/other/runs/{run}", f"/hook/runs/{submitted.id}", "/hook/runs/1%00"):
                assert await ask(server, method, path, prefer="wait=30") == unknown
            assert await ask(server, method, f"/hook/runs/{run}", name=None) == (401, b"")

        assert (await start(server, 2, headers={"x-id": "1"}))["run"] == run
        repeat = await start(server, 2, name="bob", headers={"x-id": "1"}, prefer="wait=30")
        assert repeat == {"run": None, "status": "duplicate"}
        await until(lambda: ambient.statistics().running == 2)
        assert ambient.statistics().cancelled == 0


async def test_another_queue_of_the_store_is_out_of_reach(engine, location):
    ours, theirs = WebhookServer(0, engine=engine), WebhookServer(0, engine=engine)
    async with open_store(location) as store, serving(hook_on(ours), store=store, name="ours"):
        async with serving(hook_on(theirs), store=store, name="theirs"):
            address = f"/hook/runs/{(await start(theirs, 'hang'))['run']}"
            assert [(await ask(ours, how, address))[0] for how in ("GET", "DELETE")] == [404, 404]
            assert (await ask(theirs, "GET", address))[1]["status"] in ("pending", "running")
        async with serving(hook_on(theirs), store=store, name="theirs"):  # after a restart
            assert (await ask(theirs, "GET", address))[0] == 200


async def test_a_shared_batch_shows_only_its_status(server, location_or_none):
    async with serving(hook_on(server), gather, store=location_or_none, batch=Batch(2)) as ambient:
        ambient.pause()
        run = (await start(server, "ann's"))["run"]
        address = f"/hook/runs/{run}"
        assert (await ask(server, "DELETE", address))[0] == 409  # anyone may still join
        assert (await start(server, "bob's", name="bob"))["run"] == run
        assert (await ask(server, "DELETE", address, name="bob"))[0] == 409
        ambient.resume()
        shared = {"run": run, "status": "completed", "shared": True}
        assert await ask(server, "GET", address, prefer="wait=20") == (200, shared)
        assert (await ask(server, "GET", address, name="eve"))[0] == 404
        await start(server, 1)
        assert (await start(server, 2, prefer="wait=20"))["result"] == [1, 2]


async def test_a_batch_that_gathers_behind_a_running_one_is_not_cancelled(engine, location_or_none):
    async def hang(triggers):
        await trio.sleep_forever()

    server = WebhookServer(0, engine=engine)
    async with serving(hook_on(server), hang, store=location_or_none, batch=Batch(2)):
        _, closed, gathering = [(await start(server, number))["run"] for number in range(3)]
        assert (await ask(server, "DELETE", f"/hook/runs/{gathering}"))[0] == 409
        assert (await ask(server, "DELETE", f"/hook/runs/{closed}"))[0] == 200


async def test_a_drain_sends_the_held_replies_at_once(server, location_or_none):
    receipts = []

    async def wait_at(path):
        receipts.append(await start(server, "hang", path, prefer="wait=30"))

    hooks = [hook_on(server), hook_on(server, "/other")]
    async with serving(hooks, store=location_or_none) as ambient:
        with trio.fail_after(20):
            async with trio.open_nursery() as senders:
                senders.start_soon(wait_at, "/hook")
                senders.start_soon(wait_at, "/other")
                await until(lambda: ambient.statistics().running == 2)
                assert receipts == []
                ambient.request_drain(30)
    assert [receipt["status"] in ("pending", "running") for receipt in receipts] == [True, True]


async def test_held_replies_take_only_half_of_the_connections(engine):
    server, answered = WebhookServer(0, engine=engine, max_connections=4), []

    async def wait():
        answered.append(await start(server, "hang", prefer="wait=30"))

    async with serving(hook_on(server), max_concurrent_triggers=10) as ambient:
        async with trio.open_nursery() as senders:
            for _ in range(8):
                senders.start_soon(wait)
            await until(lambda: len(answered) == 6)
            assert (await start(server, 1))["run"]
            assert len(answered) == 6
            ambient.request_drain()
    assert len(answered) == 8


@pytest.mark.parametrize(
    ("prefer", "seconds"), [("wait=5", 5), ("wait=9999", 30), ("wait=-1", 0), ("nowait=5", 0)]
)
async def test_how_long_a_reply_is_held(autojump_clock, prefer, seconds):
    async with serving(hook_on(mount := WebhookMount())):
        assert "result" not in await start(mount, "hang", prefer=prefer)
        assert trio.current_time() == seconds


async def test_a_cancel_ends_the_waits_of_a_mount(autojump_clock):
    mount = WebhookMount()
    async with trio.open_nursery() as senders, serving(hook_on(mount)):
        senders.start_soon(lambda: start(mount, "hang", prefer="wait=30"))
        await trio.sleep(1)
    assert trio.current_time() == 1
    assert (await ask(mount, "GET", "/hook/runs/e-0"))[0] == 503


async def test_the_receipt_of_a_signal_says_that_it_was_one(server):
    async with serving(hook_on(server), signal=lambda trigger: "paid"):
        assert await start(server, 1) == {"run": None, "status": "signalled"}


async def test_a_list_of_cloudevents_gets_a_list_of_receipts(server):
    events = [{"specversion": "1.0", "source": "s", "id": id, "data": id} for id in "ab"]
    headers = {"content-type": "application/cloudevents-batch+json"}
    hook = hook_on(server, envelope="cloudevents")
    async with serving(hook, accept=lambda trigger: trigger.payload["id"] == "a"):
        first, second = (await start(server, events, headers=headers))["runs"]
        assert (await ask(server, "GET", f"/hook/runs/{first['run']}"))[0] == 200
        assert second["status"] == "skipped"
        assert await start(server, [], headers=headers) == {"runs": []}


async def test_routes_and_methods(engine):
    server = WebhookServer(0, engine=engine)
    hooks = [WebhookTrigger(server, "/", receipts=True), WebhookTrigger(server, "/plain")]
    async with serving(hooks):
        address = f"/runs/{(await start(server, 1, '/'))['run']}"
        assert (await post(server.port, b"", path=address, method="GET")).status == 200
        assert (await post(server.port, path=address)).headers["allow"] == "GET, HEAD, DELETE"
        assert (await ask(server, "DELETE", address, origin="https://page.test"))[0] == 403
        assert await ask(server, "POST", "/plain", 1, prefer="wait=30") == (200, b"")
        assert await ask(server, "GET", "/plain" + address) == (404, b"no webhook at this path\n")


async def test_a_subscription_has_no_runs(server):
    async with hook_on(server).subscribe():
        assert await start(server, 1, prefer="wait=30") == {"run": None, "status": "accepted"}
        assert (await ask(server, "GET", "/hook/runs/e-0"))[0] == 404


async def test_an_accepted_trigger_gets_200_even_if_its_run_cannot_be_read(autojump_clock):
    class Unreachable:
        id = "e-1"

        async def record(self):
            await trio.sleep_forever()

    async def deliver(trigger):
        return Unreachable()

    hook = hook_on(mount := WebhookMount())
    hook.use_runs("queue", lambda id: Unreachable())
    async with trio.open_nursery() as nursery:
        await nursery.start(hook.run, deliver)
        assert await start(mount, 1) == {"run": "e-1", "status": "accepted"}
        assert (await ask(mount, "GET", "/hook/runs/e-1"))[0] == 503
        nursery.cancel_scope.cancel()
    assert hook.refusals()["store_unavailable"] == 1
