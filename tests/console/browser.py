"""A scene for Playwright, which needs the main thread, so that Trio gets another."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import trio

from .scene import open_scene

expect = pytest.importorskip("playwright.sync_api", reason="needs: pip install playwright").expect
expect.set_options(timeout=20_000)

PHONE = {"width": 360, "height": 740}


@contextmanager
def scene_in_thread(store=None, opener=open_scene, **options):
    started = Future()

    async def main():
        async with opener(store, **options) as scene:
            token = trio.lowlevel.current_trio_token()
            scene.call = lambda fn, *a, **k: trio.from_thread.run(
                partial(fn, *a, **k), trio_token=token
            )
            with trio.CancelScope() as scope:
                started.set_result((scene, partial(token.run_sync_soon, scope.cancel)))
                await trio.sleep_forever()

    with ThreadPoolExecutor(1) as pool:
        ended = pool.submit(trio.run, main)
        scene, stop = started.result(30)
        try:
            yield scene
        finally:
            stop()
            ended.result()


def press(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def shows(page, text):
    expect(page.locator("main")).to_contain_text(text)


def says(page, text):
    """In the notice that follows an action."""
    expect(page.locator("#notice")).to_contain_text(text)


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
