import signal
from pathlib import Path

from tests.cli.command import service
from tests.http_client import post

EXAMPLE = Path(__file__).parents[2] / "docs/examples/alerts.py"


async def test_a_request_a_file_and_a_tick_across_a_restart(tmp_path):
    async with service(EXAMPLE, cwd=tmp_path, PORT="0", DIGEST_CRON="0 0 29 2 *") as first:
        port = (await first.line_with("listening")).rpartition(":")[2].removesuffix("/alerts")
        alert = b'{"service": "db", "severity": "critical", "text": "disk full"}'
        assert (await post(int(port), alert, path="/alerts")).status == 200
        await first.line_with("on_call: PAGE db: disk full")
        (tmp_path / "inbox/web.txt").write_bytes(b"\xef\xbb\xbfslow\r\n\r\nslower\r\n")
        await first.line_with("on_call: noted web: slow")
        first.process.send_signal(signal.SIGINT)
        assert await first.process.wait() == 0
    async with service(EXAMPLE, cwd=tmp_path, PORT=port, DIGEST_CRON="* * * * * *") as second:
        await second.line_with("digest: 3 new, from web (2), db (1)")
        await second.line_with("digest: all quiet")
    assert "noted" not in second.printed
