"""From cancel to a free port and to full exit, under 1,000 connections and 1,000 runs."""

import resource
import socket
import statistics
import time
from contextlib import ExitStack

import trio
import trio.testing

from trio_ambient import AmbientAgent, WebhookServer, WebhookTrigger

from .measure import Figure, apart

COUNT, TRIALS = 1000, 5
REQUEST = b"POST /hook HTTP/1.1\r\nHost: bench\r\nContent-Length: 2\r\n\r\n{}"


async def _hang(trigger, agent):
    await trio.sleep_forever()


async def _until_free(port):
    while True:
        try:
            socket.create_server(("127.0.0.1", port)).close()
            return time.perf_counter()
        except OSError:
            await trio.lowlevel.checkpoint()


async def _trial(engine):
    hook = WebhookTrigger(WebhookServer(0, engine=engine, max_connections=COUNT), "/hook")
    ambient = AmbientAgent(None, hook, handler=_hang, max_concurrent_triggers=COUNT)
    scope = trio.CancelScope()

    async def run(task_status):
        with scope:
            await ambient.run(task_status=task_status)

    with ExitStack() as clients:
        async with trio.open_nursery() as nursery:
            await nursery.start(run)
            for _ in range(COUNT):
                client = clients.enter_context(socket.create_connection(("127.0.0.1", hook.port)))
                client.sendall(REQUEST + REQUEST[:-1])  # one accepted, and the next half sent
            await trio.testing.wait_all_tasks_blocked(0.2)
            assert ambient.statistics().running == COUNT
            port, began = hook.port, time.perf_counter()
            scope.cancel()
            freed = await _until_free(port)
        exited = time.perf_counter()
    assert ambient.statistics().cancelled == COUNT
    return {"free": 1000 * (freed - began), "exit": 1000 * (exited - began)}


def trial(engine):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return trio.run(_trial, engine)


def run():
    for engine in ("hypercorn", "httptools"):
        trials = [apart(trial, engine) for _ in range(TRIALS)]
        free, exited = (statistics.median(each[key] for each in trials) for key in ("free", "exit"))
        worst = max(each["exit"] for each in trials)
        yield Figure(
            f"cancel 1,000 connections and 1,000 runs, {engine}",
            f"port free in {free:.0f} ms, exit in {exited:.0f} ms (worst {worst:.0f}; aim 250)",
        )
