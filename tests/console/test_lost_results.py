import httpx

from tests.cli.in_process import cli
from tests.queues import record_when, serving
from trio_ambient import AmbientAgent
from trio_ambient.console import Console

from .scene import TOKEN, client_of


async def test_lists_of_runs_show_that_a_result_was_not_kept(tmp_path):
    async def handle(trigger):
        return {"lock": object()}

    ambient = AmbientAgent.from_handler(handle, store=tmp_path / "a.db")
    transport = httpx.ASGITransport(Console(ambient, token=TOKEN))
    async with serving(ambient), client_of("http://localhost", transport=transport) as client:
        await record_when(await ambient.submit(None), lambda run: run.status == "completed")
        assert "its result was not kept: $.lock" in (await cli(tmp_path / "a.db", "runs"))[1]
        page = await client.get("/runs", headers={"Authorization": f"Bearer {TOKEN}"})
        assert "result lost" in page.text
