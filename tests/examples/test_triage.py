import hmac
import json
import runpy
from pathlib import Path

from tests.http_client import post

EXAMPLE = Path(__file__).parents[2] / "docs/examples/triage.py"


def issue(number, title, sender="User", **more):
    return {
        "repository": {"full_name": "acme/app"},
        "issue": {"number": number, "title": title, "body": None},
        "sender": {"type": sender},
        **more,
    }


async def test_one_conversation_per_issue_and_one_run_per_burst(monkeypatch, nursery, mock_clock):
    monkeypatch.setenv("GITHUB_WEBHOOK_SECRET", "s3cret")
    monkeypatch.setenv("PORT", "0")
    app = runpy.run_path(str(EXAMPLE))["app"]
    outputs = app.take_output(64)
    await nursery.start(app.run)

    async def send(id, payload, secret=b"s3cret"):
        body = json.dumps(payload).encode()
        signature = "sha256=" + hmac.new(secret, body, "sha256").hexdigest()
        headers = {"X-GitHub-Delivery": id, "X-Hub-Signature-256": signature}
        return (await post(app.sources[0].port, body, path="/github", headers=headers)).status

    assert await send("0", issue(1, "forged"), secret=b"guess") == 401
    assert await send("1", issue(1, "Problem")) == 200
    assert await send("2", issue(1, "Crash on start")) == 200
    mock_clock.jump(2)
    assert (await outputs.receive()).event.content_text() == "acme/app#1: bug"

    assert await send("3", issue(1, "Start", comment={"body": "How do I fix it?"})) == 200
    assert await send("2", issue(1, "Crash on start")) == 200  # a redelivery
    assert await send("4", issue(1, "Start", "Bot", comment={"body": "please add logs"})) == 200
    assert await send("5", {"ref": "main"}) == 200
    assert await send("6", issue(2, "Hello")) == 200
    await app.drain(5)
    said = [output.event.content_text() async for output in outputs if output.event]
    assert sorted(said) == ["acme/app#1: bug, question", "acme/app#2: needs a person"]
