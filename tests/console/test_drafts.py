"""An agent's answer on its run's page, while it is being written."""

from contextlib import asynccontextmanager

import trio

import trio_ambient as ta
from trio_ambient.console import Console

from .browser import expect, scene_in_thread, shows
from .scene import MARKUP, TOKEN, client_of, until


class Typist:
    """A model that writes what the test sends it. An error breaks it off, and `None` ends it."""

    name = "typist"

    def __init__(self):
        self._send, self._pieces = trio.open_memory_channel(0)
        self.type = self._send.send

    async def generate(self, request, emit):
        text = ""
        while (piece := await self._pieces.receive()) is not None:
            if isinstance(piece, Exception):
                raise piece
            text += piece
            await emit(ta.Part(text=piece))
        return ta.Event(content=ta.Content.from_text(text, role="model"))


@asynccontextmanager
async def open_typist(store=None, **options):
    scene = Typist()
    retry = ta.Retry(2, 0)
    ambient = ta.AmbientAgent.from_agent(ta.LlmAgent("writer", scene), store=store, retry=retry)
    async with trio.open_nursery() as nursery:
        await nursery.start(ambient.run)
        scene.url = await nursery.start(Console(ambient, **options).serve, 0)
        await until(handle := await ambient.submit("A story, please."), "running")
        scene.path = f"/runs/{handle.id}"
        yield scene
        nursery.cancel_scope.cancel()


def test_an_answer_appears_as_it_is_written_and_a_retry_starts_it_again(page, location_or_none):
    with scene_in_thread(location_or_none, open_typist) as scene:
        with page.expect_response("**/drafts"):
            page.goto(scene.url + scene.path)
        draft = page.locator(".draft")
        scene.call(scene.type, "Once upon")
        expect(draft).to_have_text("Once upon")
        with page.expect_response(page.url):  # a live refresh keeps it
            pass
        scene.call(scene.type, f" {MARKUP}\u202e")
        expect(draft).to_have_text(f"Once upon {MARKUP}\\u202e")
        assert page.locator("main script, main img").count() == 0
        for piece in (ConnectionError("cut off"), "It was", " a dark night"):
            scene.call(scene.type, piece)
        expect(draft).to_have_text(["It was a dark night"])
        scene.call(scene.type, None)
        expect(page.locator("#conversation")).to_contain_text("It was a dark night")
        expect(draft).to_have_count(0)
        shows(page, "completed")
        page.close()


async def test_streams_need_the_token_are_bounded_and_end_with_their_client(monkeypatch):
    monkeypatch.setattr("trio_ambient.console.catalog._MAX_STREAMS", 1)
    async with open_typist(token=TOKEN) as scene, client_of(scene.url) as client:
        path = f"{scene.path}/drafts"
        assert (await client.get(path)).status_code == 401
        client.headers["authorization"] = f"Bearer {TOKEN}"
        async with client.stream("GET", path) as first:
            assert (first.status_code, (await client.get(path)).status_code) == (200, 204)
        with trio.fail_after(10):
            while True:
                async with client.stream("GET", path) as second:
                    if second.status_code == 200:
                        for piece in ("The end", None):
                            await scene.type(piece)
                        assert b'"text": "The end"' in await second.aread()
                        break
