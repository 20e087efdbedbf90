"""Every action happens once in a browser: on a slow link, with reload, Back and a lapsed sign-in.

One console has no JavaScript, so that the second click does reach it. The other is behind a TLS
proxy, under a prefix, on a PostgreSQL that has two workers.
"""

import ssl
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import pytest
import trio
import trustme

import trio_ambient as ta
from trio_ambient.console import Console

from .browser import expect, press, scene_in_thread
from .scene import TOKEN, open_scene

SLOW_SECONDS = 0.4


async def relay(scene, port, client):
    async def pump(source, sink):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                if scene.is_slow and data.startswith(b"HTTP/1.1 303"):
                    await trio.sleep(SLOW_SECONDS)
                scene.posts += data.startswith(b"POST ")
                await sink.send_all(data)
        nursery.cancel_scope.cancel()

    async with await trio.open_tcp_stream("127.0.0.1", port) as server:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(pump, client, server)
            nursery.start_soon(pump, server, client)


async def start_proxy(nursery, scene, console, prefix, tls):
    url = await nursery.start(partial(console.serve, 0, prefix=prefix))
    port = int(url.removesuffix(prefix).rpartition(":")[2])
    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    scene.url = f"{'https' if tls else 'http'}://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
    scene.url += prefix
    scene.is_slow, scene.posts = False, 0
    if tls:
        listeners = [trio.SSLListener(listeners[0], tls, https_compatible=True)]
    await nursery.start(trio.serve_listeners, partial(relay, scene, port), listeners)


@asynccontextmanager
async def open_in_memory(_):
    async with open_scene(token=TOKEN) as scene, trio.open_nursery() as nursery:
        await start_proxy(nursery, scene, scene.console, "", None)
        yield scene
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def open_deployment(location):
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    async with open_scene(location) as scene, open_scene(location) as other:
        other.attempts = scene.attempts
        await scene.job("completed")  # a store knows of a queue from its first run
        async with ta.open_store(location) as store, trio.open_nursery() as nursery:
            await start_proxy(nursery, scene, Console(store=store, token=TOKEN), "/ops/c", tls)
            yield scene
            nursery.cancel_scope.cancel()


@pytest.fixture(scope="module", params=["memory", "postgres"])
def scene(request):
    is_deployed = request.param == "postgres"
    location = request.getfixturevalue("cluster").new_database() if is_deployed else None
    with scene_in_thread(location, open_deployment if is_deployed else open_in_memory) as scene:
        scene.javascript = is_deployed
        yield scene


@pytest.fixture
def javascript(scene):
    return scene.javascript


class Action(NamedTuple):
    """Each function below fills a page in, up to the last button, and gives one of these."""

    button: str
    reply: str
    was_done_once: object


def ended(scene, run_id, status):
    scene.call(scene.until, scene.jobs.handle(run_id), status)
    return scene.call(scene.jobs.handle(run_id).record)


def submit(scene, page, tag):
    def was_done_once():
        [run] = scene.call(scene.jobs.inspector.find_runs, limit=1).runs
        ended(scene, run.id, "completed")
        return len(scene.call(scene.jobs.inspector.find_runs, key=tag).runs) == 1

    page.goto(f"{scene.url}/submit?queue=jobs")
    page.get_by_label("Payload").fill(f'{{"key": "{tag}"}}')
    return Action("Submit", "The payload was queued", was_done_once)


def approve(scene, page, tag):
    approval = scene.call(scene.refund)
    page.goto(f"{scene.url}/approvals/{approval.id}")
    page.get_by_label("order").fill(tag)
    result = partial(scene.call, scene.support.handle(approval.run_id).result)
    return Action("Approve", "Edited and approved", lambda: f"refunded 120 on {tag}" in result())


def reject(scene, page, tag):
    approval = scene.call(scene.refund)
    page.goto(f"{scene.url}/approvals/{approval.id}")
    page.get_by_label("Reason").fill(tag)
    result = partial(scene.call, scene.support.handle(approval.run_id).result)
    return Action("Reject", "Rejected by console", lambda: tag in result())


def answer(scene, page, tag):
    run_id = scene.call(scene.job, "suspended", ask="Where?")
    [approval] = scene.call(scene.jobs.approvals, run_id=run_id)
    page.goto(f"{scene.url}/approvals/{approval.id}")
    page.get_by_role("textbox", name="Answer").fill(tag)
    return Action("Approve", "Approved by", lambda: ended(scene, run_id, "completed").result == tag)


def dead_letter(scene, page, tag, *, do, in_bulk):
    def was_done_once():
        ended(scene, run_id, "dead" if do == "Retry" else "cancelled")
        return scene.attempts.count(run_id) == (2 if do == "Retry" else 1)

    run_id = scene.call(scene.job, "dead", fail=tag)
    reply = "queued again" if do == "Retry" else "discarded"
    if not in_bulk:
        page.goto(f"{scene.url}/runs/{run_id}")
        return Action(do, reply, was_done_once)
    page.goto(f"{scene.url}/runs?status=dead")
    page.get_by_label(f"Select run {run_id[-8:]}").check()
    press(page, f"{do} selected")
    return Action(f"{do} 1 dead letter", f"1 dead letter {reply}", was_done_once)


def cancel(scene, page, tag):
    run_id = scene.call(scene.job, "running", hold=tag)
    page.goto(f"{scene.url}/runs/{run_id}")
    return Action("Cancel run", "The run ", lambda: ended(scene, run_id, "cancelled"))


def signal(scene, page, tag):
    def was_done_once():
        scene.call(scene.jobs.signal, tag, "the last", id=tag, tenant="acme")
        return ended(scene, run_id, "completed").result == [17, "the last"]

    run_id = scene.call(scene.job, "suspended", signals=tag, tenant="acme")
    page.goto(f"{scene.url}/runs/{run_id}")
    page.get_by_label("Payload").fill("17")
    return Action("Send signal", f"The signal {tag} was sent", was_done_once)


def pause(scene, page, tag):
    def was_done_once():
        return any(s.paused for s in scene.call(scene.jobs.schedules.list) if s.name == tag)

    scene.call(scene.jobs.schedules.add, tag, "0 0 1 1 *")
    page.goto(f"{scene.url}/schedules")
    return Action(f"Pause {tag}", f"{tag} is paused", was_done_once)


SIMPLE = (submit, approve, reject, answer, cancel, signal, pause)
ACTIONS = {each.__name__: each for each in SIMPLE} | {
    f"{do.lower()}{'-in-bulk' * in_bulk}": partial(dead_letter, do=do, in_bulk=in_bulk)
    for do in ("Retry", "Discard")
    for in_bulk in (False, True)
}


def check(page, action):
    reply = page.locator("[role=status]")
    expect(reply).to_contain_text(action.reply)
    for failure in ("Nothing was", "not recorded", "left alone"):
        expect(reply).not_to_contain_text(failure)
    assert action.was_done_once()


@pytest.mark.parametrize("name", ACTIONS)
def test_an_action_happens_once_and_says_so(scene, page, name):
    page.expected += ["401 ("]
    page.on("dialog", lambda dialog: dialog.accept())
    page.goto(scene.url)
    page.get_by_label("Token").fill(TOKEN)
    press(page, "Sign in")

    action = ACTIONS[name](scene, page, f"{name} twice")
    button = page.get_by_role("button", name=action.button, exact=True)
    button.scroll_into_view_if_needed()
    box, posts, scene.is_slow = button.bounding_box(), scene.posts, True
    page.mouse.dblclick(box["x"] + 9, box["y"] + 9, delay=100)
    check(page, action)
    assert scene.posts - posts == (1 if scene.javascript else 2)
    posts, scene.is_slow = scene.posts, False
    for move in (page.reload, page.go_back, page.go_forward):
        move()
        expect(page.locator("h1, h2").first).to_be_visible()
    assert scene.posts == posts
    assert action.was_done_once()

    action = ACTIONS[name](scene, page, f"{name} late")
    page.context.clear_cookies()
    press(page, action.button)
    expect(page.get_by_role("status")).to_contain_text("nothing has been changed yet")
    for token in ("a slip of the finger", TOKEN) if name == "approve" else (TOKEN,):
        page.get_by_label("Token").fill(token)
        press(page, "Sign in and go on")
    check(page, action)
