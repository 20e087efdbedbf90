import signal
from pathlib import Path

from tests.cli.command import service
from tests.http_client import post

EXAMPLE = Path(__file__).parents[2] / "docs/examples/replica.py"


async def test_a_worker_runs_what_a_stopped_intake_replica_accepted(location, tmp_path):
    settings = {"TRIO_AMBIENT_STORE": location, "HOOK_TOKEN": "s3cret", "PORT": "0"}
    async with service(EXAMPLE, cwd=tmp_path, ROLE="intake", **settings) as intake:
        port = (await intake.line_with("listening")).rpartition(":")[2].removesuffix("/hook")
        reply = await post(int(port), b"42", path="/hook", headers={"authorization": "s3cret"})
        assert reply.status == 200
        intake.process.send_signal(signal.SIGTERM)
        assert await intake.process.wait() == 0
        assert "handled" not in (await intake.process.stdout.receive_some()).decode()
    async with service(EXAMPLE, cwd=tmp_path, ROLE="worker", **settings) as worker:
        await worker.line_with("clerk: handled webhook:/hook: 42")
