import signal
from pathlib import Path

import pytest
import trio

from tests.cli.command import service
from tests.http_client import post
from trio_ambient import open_store

EXAMPLE = Path(__file__).parents[2] / "docs/examples/alerts.py"


async def first_approval(store):
    with trio.fail_after(30):
        while not (waiting := await store.approvals()):  # noqa: ASYNC110
            await trio.sleep(0.05)
    return waiting[0]


async def test_a_storm_a_file_and_a_question_across_a_restart(tmp_path):
    async with service(EXAMPLE, cwd=tmp_path, PORT="0") as first:
        port = (await first.line_with("listening")).rpartition(":")[2].removesuffix("/alerts")
        async with trio.open_nursery() as nursery:
            for alert in [b'{"service": "db", "text": "disk full"}'] * 20 + [b'"odd"']:
                nursery.start_soon(lambda body=alert: post(int(port), body, path="/alerts"))
        (tmp_path / "inbox/web.txt").write_bytes(b"\xef\xbb\xbfslow\r\n\r\nslower\r\n")
        await first.line_with("on_call: digest for db: disk full (20)")
        await first.line_with("on_call: digest for unknown: odd (1)")
        await first.line_with("on_call: digest for web: slow (1), slower (1)")
        await first.line_with("on_call: digest for search: slow queries (3)")
        first.process.send_signal(signal.SIGINT)
        assert await first.process.wait() == 0
    async with service(EXAMPLE, cwd=tmp_path, PORT=port) as second:
        async with open_store(tmp_path / "ambient.db") as store:
            await (await first_approval(store)).approve()
        await second.line_with("on_call: PAGE for payments: cards declined (1)")
    assert "digest for web" not in second.printed
    notes = [*tmp_path.glob("incidents/*"), *tmp_path.glob("outbox/*/*")]
    assert [note.read_text() for note in notes] == ["payments: cards declined (1)"] * 4


async def test_its_console_has_something_on_every_screen(tmp_path):
    pytest.importorskip("trio_ambient.console", exc_type=ImportError)
    import httpx

    async with service(EXAMPLE, "--console", "--console-port", 0, cwd=tmp_path, PORT="0") as run:
        url = (await run.line_with("the console is at")).split()[-1]
        await run.line_with("digest for search")
        async with open_store(tmp_path / "ambient.db") as store:
            approval = await first_approval(store)
        async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
            for path, text in {
                "/": "inbox/*",
                "/runs": "payments",
                "/approvals": "Page the on-call about payments",
                "/schedules": "drill",
                "/submit": "on_call",
                "/tasks": "source inbox",
            }.items():
                assert text in (await client.get(path)).text, path
            page = (await client.get(f"/runs/{approval.run_id}")).text
            assert all(text in page for text in ("Timeline", "open an incident", "3 completed"))
            refusal = {"decision": "reject", "reason": "a known fault"}
            await client.post(f"/approvals/{approval.id}", data=refusal)
            await run.line_with("no page for payments")
            page = (await client.get(f"/runs/{approval.run_id}")).text
            assert all(
                text in page for text in ("Asks a person", "Rejected by console", "a known fault")
            )
            alert = '{"service": "db", "severity": "critical", "text": "down"}'
            await client.post("/submit", data={"queue": "on_call", "payload": alert})
            async with open_store(tmp_path / "ambient.db") as store:
                waiting = await first_approval(store)
            no = {"decision": "approve", "answer": "no"}
            await client.post(f"/approvals/{waiting.id}", data=no)
            await run.line_with("no page for db: down (1), as the answer was 'no'")
            assert len(list(tmp_path.glob("incidents/*"))) == 2
            run.process.send_signal(signal.SIGINT)  # with a connection still open
            assert await run.process.wait() == 0
