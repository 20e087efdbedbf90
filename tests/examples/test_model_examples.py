"""The examples that ask a model, as real processes, against a scripted server on loopback."""

import hmac
import json
import os
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from tests.cli.command import service
from tests.http_client import post
from tests.integrations.formats import OPENAI
from tests.integrations.offline import loopback_only
from tests.integrations.server import Stream, open_server

pytest.importorskip("openai", reason="needs the extra: pip install '.[openai]'")

__all__ = ["loopback_only"]

EXAMPLES = Path(__file__).parents[2] / "docs/examples"


@asynccontextmanager
async def example(name, folder, replies, **environment):
    async with (
        open_server(*(Stream(reply + OPENAI.end()) for reply in replies)) as server,
        service(EXAMPLES / name, cwd=folder, OPENAI_BASE_URL=server.url, **environment) as process,
    ):
        yield process, server.bodies


async def test_triage_with_model(tmp_path):
    async def deliver(id, sender):
        payload = {
            "action": "opened",
            "repository": {"full_name": "o/r"},
            "issue": {"number": 7, "title": f"Crash {id}", "body": None},
            "sender": {"type": sender},
        }
        body = json.dumps(payload).encode()
        headers = {
            "Content-Type": "application/json",
            "X-GitHub-Event": "issues",
            "X-GitHub-Delivery": id,
            "X-Hub-Signature-256": f"sha256={hmac.digest(b's', body, 'sha256').hex()}",
        }
        assert (await post(int(port), body, path="/github", headers=headers)).status == 200

    replies = OPENAI.calls(("c1", "add_label", ['{"label": "bug"}'])), OPENAI.text("Ask for logs.")
    started = example("triage_with_model.py", tmp_path, replies, PORT="0", WEBHOOK_SECRET="s")
    async with started as (process, requests):
        port = (await process.line_with("listening")).rpartition(":")[2].removesuffix("/github")
        await deliver("1", "Bot")
        await deliver("2", "User")
        await process.line_with("Ask for logs.")
    _, asked, _, result = requests[1]["messages"]
    assert asked["content"].strip() == "Crash 2"
    assert json.loads(result["content"]) == {"issue": "o/r#7", "labels": ["bug"]}


async def test_summarizer(tmp_path):
    (tmp_path / "inbox/team").mkdir(parents=True)
    (tmp_path / "inbox/empty.txt").touch()
    (tmp_path / "inbox/huge.txt").write_text("x" * 20_001)
    (tmp_path / "inbox/team/notes.txt").write_text("A long story.", encoding="utf-8-sig")
    async with example("summarizer.py", tmp_path, [OPENAI.text("Short.")]) as (process, requests):
        await process.line_with("saved summaries/team/notes.txt")
        await process.line_with("longer than 20000 characters")
    [request] = requests
    assert request["messages"][1]["content"].endswith("said: A long story.")
    assert (tmp_path / "summaries/team/notes.txt").read_text() == "Short.\n"


async def test_nightly_sweep(tmp_path):
    (tmp_path / "old.log").touch()
    os.utime(tmp_path / "old.log", (0, 0))
    replies = [OPENAI.text(f"Report {n}.") for n in range(30)]
    started = example("nightly_sweep.py", tmp_path, replies, SWEEP_CRON="* * * * * *")
    async with started as (process, requests):
        await process.line_with("Report 1.")
    first, second = (request["messages"][0]["content"] for request in requests[:2])
    assert '"examples": ["old.log"]' in first and "percent_used" in first
    assert "Your last report: Report 0." in second
