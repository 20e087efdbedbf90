"""One of any number of replicas that share a database. ROLE is intake, worker or both.

export TRIO_AMBIENT_STORE=postgresql://ambient@db.internal/ambient HOOK_TOKEN=...
trio-ambient run docs/examples/replica.py
"""

import os
from contextlib import asynccontextmanager

import trio_ambient as ta


async def note(ctx):
    return f"handled {ctx.trigger.source}: {ctx.trigger.payload}"


def sources(store):
    server = ta.WebhookServer(int(os.environ.get("PORT", "8080")), health_path="/health")
    return [
        ta.WebhookTrigger(server, "/hook", verifier=ta.TokenVerifier(os.environ["HOOK_TOKEN"])),
        ta.CronTrigger(
            "0 3 * * *",
            name="nightly",
            missed_tick_policy=ta.MissedTickPolicy.COALESCE_ONE,
            watermark=store.watermark("nightly"),
        ),
    ]


@asynccontextmanager
async def app():
    role = os.environ.get("ROLE", "both")
    async with ta.open_store(os.environ["TRIO_AMBIENT_STORE"]) as store:
        agent = ta.FunctionAgent("clerk", note)
        yield ta.AmbientAgent(
            agent,
            [] if role == "worker" else sources(store),
            invoker=ta.Runner(agent, app_name="clerk", sessions=store.sessions),
            queue=store.queue("clerk"),
            intake_only=role == "intake",
            retry=ta.Retry(5),
        )
