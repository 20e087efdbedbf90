"""Takes alerts by webhook or from a drop folder, and prints a digest of them every minute.

    trio-ambient run docs/examples/alerts.py
    curl localhost:8080/alerts -d '{"service": "db", "severity": "critical", "text": "disk full"}'
    echo 'certificate expires soon' > inbox/web.txt

Alerts wait in ambient.db until a digest has counted them, so a restart loses none.
"""

import os
from collections import Counter
from contextlib import asynccontextmanager

import trio

import trio_ambient as ta


async def alerts_in(trigger):
    """A webhook sends an alert or a list of them. A file has one on each line."""
    if trigger.source == "inbox":
        path = trio.Path(trigger.payload["path"])
        lines = (await path.read_text(encoding="utf-8-sig", errors="replace")).splitlines()
        return [{"service": path.stem, "text": line.strip()} for line in lines if line.strip()]
    items = trigger.payload if isinstance(trigger.payload, list) else [trigger.payload]
    return [item if isinstance(item, dict) else {"text": item} for item in items]


async def on_call(ctx):
    counts = Counter(ctx.state.get("counts", {}))
    if ctx.trigger.source == "digest":
        ctx.state["counts"] = {}
        busiest = ", ".join(f"{service} ({count})" for service, count in counts.most_common(5))
        return f"digest: {counts.total()} new, from {busiest}" if counts else "digest: all quiet"
    lines = []
    for alert in await alerts_in(ctx.trigger):
        service = str(alert.get("service", "unknown"))
        counts[service] += 1
        action = "PAGE" if alert.get("severity") == "critical" else "noted"
        lines.append(f"{action} {service}: {alert.get('text', alert)}")
    ctx.state["counts"] = dict(counts)  # stored with the reply, as one event
    return "\n".join(lines) or "no alerts in that"


@asynccontextmanager
async def app():
    await trio.Path("inbox").mkdir(exist_ok=True)
    async with ta.open_store("ambient.db") as store:
        agent = ta.FunctionAgent("on_call", on_call)
        sources = [
            ta.WebhookTrigger(int(os.environ.get("PORT", "8080")), "/alerts"),
            ta.FileWatchTrigger("inbox", existing=True, name="inbox"),
            ta.CronTrigger(os.environ.get("DIGEST_CRON", "* * * * *"), name="digest"),
        ]
        yield ta.AmbientAgent(
            agent,
            sources,
            invoker=ta.Runner(agent, app_name="alerts", sessions=store.sessions),
            config=ta.RunnerTriggerConfig(
                "ops", session_policy=ta.TriggerSessionPolicy.shared("alerts")
            ),
            queue=store.queue("alerts"),
            accept=lambda trigger: (
                trigger.source != "inbox" or trigger.payload["event"] != "deleted"
            ),
            retry=ta.Retry(3),
        )
