"""Turns a storm of alerts into one digest for each service, and asks before it pages anyone.

    trio-ambient run docs/examples/alerts.py --console
    curl localhost:8080/alerts -d '{"service": "db", "text": "disk full"}'
    echo 'certificate expires soon' > inbox/web.txt

A critical alert opens an incident in incidents/, and a child run tells each team in outbox/. Alerts
and open questions wait in ambient.db, so a restart loses none and repeats no finished step.
"""

import os
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import trio

import trio_ambient as ta

TEAMS = ["engineering", "support", "status-page"]


def service_of(trigger):
    if trigger.source == "inbox":
        return trio.Path(trigger.payload["path"]).stem
    return alert_in(trigger).get("service", "unknown")


def alert_in(trigger):
    alert = trigger.payload["data"] if trigger.source == "schedule:drill" else trigger.payload
    return alert if isinstance(alert, dict) else {"text": alert}


async def texts_in(trigger):
    """A file has an alert on each line."""
    if trigger.source != "inbox":
        return [str(alert_in(trigger).get("text", trigger.payload))]
    text = await trio.Path(trigger.payload["path"]).read_text("utf-8-sig", "replace")
    return [line.strip() for line in text.splitlines() if line.strip()]


async def summarize(triggers):
    counts = Counter([text for trigger in triggers for text in await texts_in(trigger)])
    lines = ", ".join(f"{text} ({count})" for text, count in counts.most_common(5))
    return f"{ta.current_run().key}: {lines or 'no alerts'}"


async def write_note(folder, text):
    """Its name is the step's id, so a step that runs again writes no second file."""
    path = trio.Path(folder, f"{ta.current_run().step_id}.txt")
    await path.parent.mkdir(parents=True, exist_ok=True)
    await path.write_text(text, "utf-8", "replace")
    return str(path)


async def remove_note(path):
    await trio.Path(path).unlink(missing_ok=True)


async def notify(trigger):
    team, text = trigger.payload["team"], trigger.payload["text"]
    if team not in TEAMS:
        raise ta.FailRun(f"there is no team {team!r}", retry=False)
    run = ta.current_run()
    return await run.step("write", write_note, f"outbox/{team}", text, undo=remove_note)


async def on_call(ctx):
    """Gets one batch: the alerts of one service. A cancel takes back the notes that it wrote."""
    run = ta.current_run()
    digest = await run.step("summarize", partial(summarize, ctx.triggers))
    if not any(alert_in(trigger).get("severity") == "critical" for trigger in ctx.triggers):
        return f"digest for {digest}"
    await run.step("open an incident", write_note, "incidents", digest, undo=remove_note)
    await run.map("tell the teams", [{"team": team, "text": digest} for team in TEAMS], to=notices)
    try:
        answer = await run.ask(f"Page the on-call about {digest}?")
    except ta.AmbientError as refusal:
        return f"no page for {digest}, as {refusal.message}"
    if answer is not None and str(answer).strip().lower() not in ("yes", "y", "true"):
        return f"no page for {digest}, as the answer was {answer!r}"
    return f"PAGE for {digest}"


notices = ta.AmbientAgent.from_handler(notify, store="ambient.db", name="notices")
alerts = ta.AmbientAgent.from_agent(
    ta.FunctionAgent("on_call", on_call),
    [
        ta.WebhookTrigger(int(os.environ.get("PORT", "8080")), "/alerts", name="alerts"),
        ta.FileWatchTrigger("inbox", existing=True, name="inbox"),
    ],
    store="ambient.db",
    accept=lambda trigger: trigger.source != "inbox" or trigger.payload["event"] != "deleted",
    key=service_of,
    batch=ta.Batch(quiet=2, max_wait=30),
    retry=ta.Retry(3),
)


@asynccontextmanager
async def app():
    await trio.Path("inbox").mkdir(exist_ok=True)
    await alerts.schedules.add("drill", "* * * * *", payload={"service": "pager", "text": "drill"})
    # Something to look at. With their ids, these are queued only at the first start.
    for n in range(3):
        await alerts.submit({"service": "search", "text": "slow queries"}, id=f"sample-{n}")
    outage = {"service": "payments", "severity": "critical", "text": "cards declined"}
    await alerts.submit(outage, id="sample-outage")
    yield [alerts, notices]
