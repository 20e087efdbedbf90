"""A model agent's turn in a long session, against one in a short session."""

import gc
import itertools
import tempfile
import time
from contextlib import AsyncExitStack

import trio

from trio_ambient import Content, Event, InMemorySessionService, LlmAgent, Runner, open_store
from trio_ambient.testing import ScriptedModel

from .measure import ROUNDS, Ratio, apart, in_turns, scaled

SHORT, LONG = 100, max(200, scaled(10_000))
SESSIONS, TURNS = 4, 25  # few turns on each, so that a short session stays short


async def fill(sessions, name, length):
    session = await sessions.create("bench", "user", name)
    numbers = iter(range(length))

    async def append():
        for number in numbers:
            author, role = [("user", "user"), ("bot", "model")][number % 2]
            content = Content.from_text("x" * 200, role)
            event = Event(author=author, invocation_id=str(number // 2), content=content)
            await sessions.append(session, event)

    async with trio.open_nursery() as nursery:
        for _ in range(100):  # a store commits these together
            nursery.start_soon(append)


def turns(path, length):
    """The rate after each session's first turn, which has to read the session once."""

    async def drop(event):
        pass

    async def main():
        async with AsyncExitStack() as stack:
            store = await stack.enter_async_context(open_store(path)) if path else None
            sessions = store.sessions if store else InMemorySessionService()
            model = ScriptedModel(*["ok"] * SESSIONS * (TURNS + 1))
            runner = Runner(LlmAgent("bot", model), app_name="bench", sessions=sessions)
            names = [str(number) for number in range(SESSIONS)]
            for name in names:
                await fill(sessions, name, length)
                await runner.invoke("user", name, "hello", emit=drop)
            gc.collect()  # filling leaves a full collection due, which is not a turn's cost
            began = time.perf_counter()
            for name in names * TURNS:
                await runner.invoke("user", name, "hello", emit=drop)
            return {"rate": SESSIONS * TURNS / (time.perf_counter() - began)}

    return trio.run(main)


def run():
    with tempfile.TemporaryDirectory() as folder:
        files = (f"{folder}/{number}.db" for number in itertools.count())
        for where, paths in [("in memory", itertools.repeat(None)), ("on SQLite", files)]:
            contenders = {
                length: lambda length=length, paths=paths: apart(turns, next(paths), length)
                for length in (SHORT, LONG)
            }
            got = in_turns(contenders, 2 * ROUNDS - 1)
            work = f"turn after {LONG:,} events, {where}"
            yield Ratio(work, got[LONG], f"{SHORT} events", got[SHORT], 0.5)
