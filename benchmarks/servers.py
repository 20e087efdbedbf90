"""The webhook receivers that are compared. Each takes a port and serves until it is killed."""

import asyncio
import contextlib
import json
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from .recorder import recorder

PATH = "/apps/bench/trigger/pubsub"


def _handle(payload):
    recorder.reached(payload["message"])
    recorder.completed += 1


@dataclass
class Message:
    data: str
    attributes: dict[str, str]
    messageId: str


@dataclass
class Push:
    message: Message
    subscription: str


def typed(port, engine):
    import trio

    import trio_ambient as ta

    async def handler(trigger, agent):
        recorder.reached(vars(trigger.payload.message))
        recorder.completed += 1

    hook = ta.WebhookTrigger(port, PATH, engine=engine)
    recorder.listen()
    trio.run(ta.AmbientAgent(None, hook, handler=handler, payload=Push).run)


def ours(port, engine, with_runner, takes=0):
    import trio

    import trio_ambient as ta

    async def handler(trigger, agent):
        if takes:
            await trio.sleep(takes)
        _handle(trigger.payload)

    async def acknowledge(ctx):
        recorder.reached(ctx.trigger.payload["message"])
        yield "ok"
        recorder.completed += 1

    if with_runner:  # as google-adk's endpoint does, it checks a token
        verifier = ta.TokenVerifier("bench")
        work = {"invoker": ta.Runner(ta.FunctionAgent("bench", acknowledge), app_name="bench")}
    else:
        verifier, work = None, {"handler": handler}
    hook = ta.WebhookTrigger(port, PATH, engine=engine, verifier=verifier)
    recorder.listen()
    trio.run(ta.AmbientAgent(None, hook, **work).run)


def bare_hypercorn(port):
    import trio
    from hypercorn.config import Config
    from hypercorn.trio import serve

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            while True:
                await send({"type": (await receive())["type"] + ".complete"})
        body = b""
        while (message := await receive())["type"] == "http.request":
            body += message["body"]
            if not message["more_body"]:
                _handle(json.loads(body))
                head = {"status": 200, "headers": [(b"content-length", b"0")]}
                await send({"type": "http.response.start", **head})
                await send({"type": "http.response.body"})
                return

    config = Config()
    config.bind, config.errorlog = [f"127.0.0.1:{port}"], None
    config.keep_alive_max_requests, config.include_server_header = 10**9, False
    recorder.listen()
    trio.run(serve, app, config)


def _uvicorn(app, port):
    import uvicorn

    recorder.listen()
    fastest = {"loop": "uvloop", "http": "httptools", "access_log": False, "log_level": "error"}
    uvicorn.run(app, host="127.0.0.1", port=port, **fastest)


def fastapi_queue(port):
    from fastapi import FastAPI, Request, Response

    queue = asyncio.Queue(256)

    async def work():
        while True:
            _handle(await queue.get())

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with asyncio.TaskGroup() as group:
            for _ in range(4):
                group.create_task(work())
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post(PATH)
    async def receive(request: Request):
        await queue.put(await request.json())
        return Response()

    _uvicorn(app, port)


def keep_google_adk_offline():
    """Before it is imported: no credentials, no metadata probe, no telemetry, no connection."""
    for name in list(os.environ):
        if name.startswith(("GOOGLE_", "GEMINI_", "GCE_", "OTEL_", "FASTAPI_OTEL_", "ADK_")):
            del os.environ[name]
    os.environ.update(
        NO_GCE_CHECK="true",
        GOOGLE_GENAI_USE_ENTERPRISE="false",
        OTEL_SDK_DISABLED="true",
        ADK_DISABLE_LOAD_DOTENV="1",
    )

    def refuse(*arguments, **options):
        raise PermissionError("this process only accepts connections")

    socket.socket.connect = socket.socket.connect_ex = socket.getaddrinfo = refuse


def google_adk(port):
    keep_google_adk_offline()
    from fastapi import HTTPException
    from google.adk.cli.fast_api import get_fast_api_app

    def verify(request):
        if request.headers.get("authorization") != "Bearer bench":
            raise HTTPException(status_code=401)

    app = get_fast_api_app(
        agents_dir=str(Path(__file__).with_name("adk_agents")),
        session_service_uri="memory://",
        artifact_service_uri="memory://",
        use_local_storage=False,
        web=False,
        bind_host="127.0.0.1",
        port=port,
        trigger_sources=["pubsub"],
        trigger_auth_verifier=verify,
    )
    _uvicorn(app, port)
