"""A replica, for tests that kill, freeze or starve one: `python worker.py SETTINGS_AS_JSON`."""

import json
import os
import signal
import sys

import trio

import trio_ambient as ta


class SendersId(ta.WebhookVerifier):
    def verify(self, request):
        return "test"

    def interpret(self, request):
        return ta.Delivery(payload := request.json(), id=payload["id"])


async def main(location, log, lease=0.5, takes=0.002, keyed=False, cron=False, attempts=1000):
    journal = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(what, trigger):
        line = [what, trigger.id, os.getpid(), ta.current_run().attempt]
        os.write(journal, json.dumps(line).encode() + b"\n")

    async def work(ctx):
        note("start", ctx.trigger)
        if ctx.trigger.payload.get("deadly"):
            os.kill(os.getpid(), signal.SIGKILL)
        turn = f"{ctx.trigger.id}|{os.getpid()}|{ta.current_run().attempt}"
        yield f"begin|{turn}"
        await trio.sleep(takes)
        yield f"end|{turn}"
        note("end", ctx.trigger)

    async with ta.open_store(location) as store, trio.open_nursery() as nursery:
        sources = [hook := ta.WebhookTrigger(0, "/hook", verifier=SendersId())]
        if cron:
            policy = ta.MissedTickPolicy.ALL
            watermark = store.watermark("tick")
            sources.append(
                ta.CronTrigger("* * * * * *", missed_tick_policy=policy, watermark=watermark)
            )
        by_key = ta.TriggerSessionPolicy.keyed(lambda t: t.payload.get("key") if keyed else None)
        ambient = ta.AmbientAgent(
            None,
            sources,
            invoker=ta.Runner(ta.FunctionAgent("w", work), app_name="app", sessions=store.sessions),
            config=ta.RunnerTriggerConfig("user", session_policy=by_key, prompt="go"),
            queue=store.queue("q", lease=lease),
            retry=ta.Retry(attempts, initial_delay=0.01, max_delay=0.1),
        )
        await nursery.start(ambient.run)
        print(hook.port, flush=True)


if __name__ == "__main__":
    trio.run(lambda: main(**json.loads(sys.argv[1])))
