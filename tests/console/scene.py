"""Two ambient agents that can be put in every state, under a console on a real port."""

import html
import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx
import trio

import trio_ambient as ta
from trio_ambient.console import Console
from trio_ambient.testing import ScriptedModel

MARKUP = '<script>document.title = "ran"</script><img src=x>'
TOKEN = "open sesame, if you please"


async def refund(order: str, amount: float) -> str:
    """Give a customer their money back."""
    return f"refunded {amount:g} on {order}"


class Clerk:
    """A model that asks for one refund, and then repeats what came of it."""

    name = "clerk"

    async def generate(self, request, emit):
        await trio.lowlevel.checkpoint()
        usage = ta.UsageMetadata(prompt_token_count=900, candidates_token_count=100)
        if response := request.contents[-1].parts[0].function_response:
            parts = [ta.Part(text=f"Outcome: {list(response.response.values())[-1]}")]
        else:
            call = ta.FunctionCall("refund", {"order": "A-17", "amount": 120})
            parts = [ta.Part(text="The parcel was lost."), ta.Part(function_call=call)]
        return ta.Event(content=ta.Content("model", parts), usage_metadata=usage)


class Scene:
    def __init__(self, store):
        self.broken = True
        self.attempts = []  # the id of each attempt's run
        self.released = trio.Event()
        self.webhook = ta.WebhookTrigger(0, "/jobs", name="hook")
        self.jobs = ta.AmbientAgent.from_handler(
            self.do_job,
            [self.webhook, ta.CronTrigger("0 3 1 1 *", name="yearly")],
            store=store,
            name="jobs",
            accept=lambda trigger: "ignore" not in trigger.payload,
            key=lambda trigger: trigger.payload.get("key"),
            tenants=ta.Tenants(lambda trigger: trigger.payload.get("tenant")),
        )
        gated = ta.FunctionTool(refund, needs_approval=True)
        self.support = ta.AmbientAgent.from_agent(
            ta.LlmAgent("support", Clerk(), tools=[gated], output_key="last"),
            ta.CronTrigger("0 4 1 1 *", name="audit"),
            store=store,
            budget=ta.Budget(86_400, tokens=50_000, usd=2, prices={"clerk": (100, 300)}),
        )
        self.ambients = [self.jobs, self.support]

    async def do_job(self, trigger):
        job = trigger.payload
        self.attempts.append(ta.current_run().id)
        if "hold" in job:
            await self.hold(job["hold"])
        if "fail" in job and self.broken:
            raise ValueError(job["fail"])
        if "ask" in job:
            return await ta.current_run().ask(job["ask"])
        if "signals" in job:
            return [(await ta.current_run().wait_for(job["signals"])).payload for _ in range(2)]
        return job.get("give")

    async def hold(self, local_variable):
        await self.released.wait()

    async def job(self, status, **payload):
        """Gives the run's id, once it has this status."""
        return await self.until(await self.jobs.submit(payload), status)

    async def refund(self, text="Where is my parcel?"):
        """Gives the open approval of a refund."""
        run_id = await self.until(await self.support.submit(text), "suspended")
        return (await self.support.approvals(run_id=run_id))[0]

    async def until(self, handle, status):
        return await until(handle, status)


async def until(handle, status):
    with trio.fail_after(20):
        while (await handle.record()).status != status:  # noqa: ASYNC110
            await trio.sleep(0.01)
    return handle.id


@asynccontextmanager
async def open_scene(store=None, **options):
    scene = Scene(store)
    async with trio.open_nursery() as nursery:
        for ambient in scene.ambients:
            await nursery.start(ambient.run)
        scene.console = Console(scene.ambients, **options)
        scene.url = await nursery.start(scene.console.serve, 0)
        async with client_of(scene.url) as scene.client:
            yield scene
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def open_agent(agent_or_handler, *sources, **options):
    """One ambient agent, and a client of its console."""
    is_agent = isinstance(agent_or_handler, ta.Agent)
    make = ta.AmbientAgent.from_agent if is_agent else ta.AmbientAgent.from_handler
    ambient = make(agent_or_handler, sources, **options)
    async with trio.open_nursery() as nursery, mounted(Console(ambient)) as client:
        await nursery.start(ambient.run)
        yield ambient, client
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def open_booking(store, tool, args):
    """A run that waits for approval of one call of `tool`."""

    async def what_ran():
        await handle.result()
        return model.requests[-1].contents[-1].parts[0].function_response.response["ran"]

    model = ScriptedModel(ta.FunctionCall(tool.__name__, args), "Done.")
    agent = ta.LlmAgent("desk", model, tools=[ta.FunctionTool(tool, needs_approval=True)])
    async with open_agent(agent, store=store) as (ambient, client), trio.open_nursery() as nursery:
        await until(handle := await ambient.submit("Please book it."), "suspended")
        [approval] = await ambient.approvals()
        url = await nursery.start(Console(ambient).serve, 0)
        yield SimpleNamespace(url=url, client=client, approval=approval, what_ran=what_ran)
        nursery.cancel_scope.cancel()


def mounted(app):
    return client_of("http://localhost", transport=httpx.ASGITransport(app))


def listed(page):
    return re.findall(r'<tr id="(e-[^"]+)"', page.text)


def text_of(page):
    """What a person would read, on one line."""
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", page.text)).split())


def link_in(page, label):
    found = re.search(rf'href="([^"]+)">{label}', page.text)
    return found and html.unescape(found[1])


def client_of(url, **options):
    options |= {"trust_env": False, "verify": False, "timeout": 30}  # no certificates to load
    return httpx.AsyncClient(base_url=url, follow_redirects=True, **options)
