"""Django's and uvicorn's own servers, each beside the worker's process."""

import os
import sys
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import pytest
import trio

from tests.cli.command import service
from tests.postgres import free_port
from tests.queues import eventually, result_of
from trio_ambient import open_store

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@asynccontextmanager
async def web_server(location, *arguments):
    """`arguments` are Python's, and lack only a last one for the port."""
    port = free_port()
    command = [sys.executable, *arguments, str(port)]
    run = partial(trio.run_process, command, env=os.environ | {"SHOP_DATABASE": location})
    http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30)

    async def is_up():
        await trio.sleep(0.05)
        with suppress(httpx.ConnectError):
            return await http.get("/")

    async with trio.open_nursery() as nursery, http:
        await nursery.start(run)
        await eventually(is_up, 60)
        yield http
        nursery.cancel_scope.cancel()


def worker(location, folder):
    return service(EXAMPLES / "shop_worker.py", cwd=folder, SHOP_DATABASE=location)


async def test_django_charges_only_the_order_that_was_committed(location, tmp_path):
    pytest.importorskip("django")
    server = web_server(location, EXAMPLES / "shop_django.py", "runserver", "--noreload")
    async with server as http, worker(location, tmp_path), open_store(location) as store:
        assert (await http.post("/orders", data={"item": "unicorn"})).status_code == 409
        assert await store.runs() == []
        run = (await http.post("/orders", data={"item": "tea"})).json()["run"]
        assert (await result_of(store.handle(run))).endswith("for tea")
        assert [each.id for each in await store.runs()] == [run]


async def test_fastapi_answers_with_the_result(location, tmp_path):
    pytest.importorskip("fastapi")
    pytest.importorskip("uvicorn")
    uvicorn = ("-m", "uvicorn", "--app-dir", EXAMPLES, "shop_fastapi:app", "--port")
    async with web_server(location, *uvicorn) as http:
        early = await http.put("/orders/7?item=tea&wait=0.05")
        assert early.status_code == 202
        async with worker(location, tmp_path):
            again = await http.put("/orders/7?item=tea&wait=30")
            assert again.json() == early.json() | {"receipt": "charged order 7 for tea"}
            assert (await http.put("/orders/8?item=caviar")).status_code == 402
