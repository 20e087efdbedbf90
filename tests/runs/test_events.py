"""`handle.events()`."""

import math

import pytest
import trio

from tests.queues import record_when, result_of, serving
from trio_ambient import (
    AmbientAgent,
    AmbientError,
    Batch,
    Content,
    Event,
    FunctionAgent,
    InMemorySessionService,
    Retry,
    Runner,
    Tenants,
    current_run,
    open_store,
)


def piece(text):
    return Event(content=Content.from_text(text, role="model"), partial=True)


class Puppet:
    """An agent that emits or raises what it is told to, until it is told `None`."""

    def __init__(self):
        self._tell, self._told = trio.open_memory_channel(math.inf)

    def tell(self, *items):
        for item in items:
            self._tell.send_nowait(item)

    async def turn(self, ctx):
        while (item := await self._told.receive()) is not None:
            if isinstance(item, Exception):
                raise item
            await ctx.emit(item)

    def ambient(self, store, **options):
        agent = FunctionAgent("puppet", self.turn)
        return AmbientAgent.from_agent(agent, store=store, prompt="go", **options)


def shown(event):
    return event.content_text() + "…" * event.partial


async def rest_of(events):
    with trio.fail_after(20):
        return [shown(event) async for event in events]


async def next_of(events):
    with trio.fail_after(20):
        return await events.receive()


async def test_stored_events_come_from_the_start_and_pieces_in_their_places(location_or_none):
    puppet = Puppet()
    options = {"tenants": Tenants(lambda _: "acme"), "retry": Retry(2, 0)}
    async with serving(puppet.ambient(location_or_none, **options)) as ambient:
        run = await ambient.submit(None)
        async with run.events() as events:
            puppet.tell(piece("o"), piece("ne"), "one", ValueError(), piece("tw"), "two", None)
            assert await rest_of(events) == ["go", "o…", "ne…", "one", "tw…", "two"]
        async with ambient.handle(run.id).events() as events:
            stored = [event async for event in events]
        assert list(map(shown, stored)) == ["go", "one", "two"]
        for count, event in enumerate(stored, 1):
            async with run.events(after=event.id) as events:
                assert [each async for each in events] == stored[count:]
        with pytest.raises(ValueError, match="no stored event"):
            async with run.events(after="unknown"):
                pass


async def test_another_process_gets_each_stored_event_while_the_run_goes_on(location):
    async def read(run_id, tell):
        async with open_store(location) as store, store.handle(run_id).events() as events:
            assert shown(await next_of(events)) == "go"
            tell(piece("o"), "one")
            assert shown(await next_of(events)) == "one"
            tell("two", None)
            return await rest_of(events)

    def tell(*items):
        token.run_sync_soon(puppet.tell, *items)

    puppet, token = Puppet(), trio.lowlevel.current_trio_token()
    async with serving(puppet.ambient(location)) as ambient:
        run = await ambient.submit(None)
        assert await trio.to_thread.run_sync(trio.run, read, run.id, tell) == ["two"]


async def test_a_reader_that_stalls_slows_nothing_and_misses_no_stored_event(location_or_none):
    puppet = Puppet()
    async with serving(puppet.ambient(location_or_none)) as ambient:
        run = await ambient.submit(None)
        async with run.events() as events:
            puppet.tell("first", *[piece("x")] * 4200, "long", piece("e"), "end", None)
            await result_of(run)
            assert await rest_of(events) == ["go", "first", "long", "e…", "end"]


async def test_a_receive_that_is_cancelled_at_any_point_loses_nothing(location_or_none):
    async def cancel_after(turns, scope):
        for _ in range(turns):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    puppet, got = Puppet(), []
    async with serving(puppet.ambient(location_or_none)) as ambient:
        run = await ambient.submit(None)
        async with run.events() as events:
            puppet.tell(*[each for n in range(8) for each in (piece(f"{n}"), f"{n}")], None)
            for turns in range(40):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(cancel_after, turns % 8, nursery.cancel_scope)
                    async for event in events:
                        got.append(shown(event))
            got += await rest_of(events)
    assert got == ["go", *[each for n in range(8) for each in (f"{n}…", f"{n}")]]


async def test_the_handle_of_a_batchs_member_follows_the_batch(location):
    puppet = Puppet()
    async with open_store(location) as store:
        _, member = await store.queue("puppet").submit_many([1, 2])
        async with member.events() as events, serving(puppet.ambient(store, batch=Batch(2))):
            assert shown(await next_of(events)) == "go"
            puppet.tell(piece("o"), "one", None)
            assert await rest_of(events) == ["o…", "one"]


async def test_sessions_that_are_kept_elsewhere_are_read_there(location):
    puppet = Puppet()
    agent = FunctionAgent("puppet", puppet.turn)
    runner = Runner(agent, app_name="app", sessions=InMemorySessionService())
    async with open_store(location) as store:
        async with serving(AmbientAgent.from_agent(runner, store=store, prompt="go")) as ambient:
            run = await ambient.submit(None)
            async with store.handle(run.id).events() as live, run.events() as whole:
                puppet.tell(piece("o"), "one", None)
                assert await rest_of(live) == ["o…", "one"]
                assert await rest_of(whole) == ["go", "o…", "one"]


async def test_a_handlers_events_come_live_and_once_though_it_is_replayed(location_or_none):
    async def handle(trigger):
        yield "before"
        await current_run().ask("go on?")
        yield "after"

    ambient = AmbientAgent.from_handler(handle, store=location_or_none)
    ambient.pause()
    async with serving(ambient):
        run = await ambient.submit(None)
        async with run.events() as events:
            ambient.resume()
            await record_when(run, lambda record: record.status == "suspended")
            await (await ambient.approvals())[0].approve()
            assert await rest_of(events) == ["before", "after"]


async def test_a_run_that_never_starts_has_none_and_an_unknown_one_is_an_error(location_or_none):
    ambient = Puppet().ambient(location_or_none, accept=lambda trigger: trigger.payload)
    async with serving(ambient):
        async with (await ambient.submit(False)).events() as events:
            assert await rest_of(events) == []
        async with (run := await ambient.submit(True, delay=3600)).events() as events:
            await run.cancel()
            assert await rest_of(events) == []
        with pytest.raises(trio.ClosedResourceError):
            await events.receive()
        with pytest.raises(AmbientError, match=r"run\.not_found"):
            async with ambient.handle("unknown").events():
                pass


async def test_a_retry_does_not_go_on_with_the_text_of_the_attempt_that_failed():
    puppet = Puppet()
    async with serving(puppet.ambient(None, retry=Retry(2, 0))) as ambient:
        async with (await ambient.submit(0)).events() as events:
            puppet.tell(piece("Once"), ValueError(), piece("It was"), "It was", None)
            pieces = [(e.content_text(), e.interrupted) async for e in events if e.partial]
    assert pieces == [("Once", False), ("", True), ("It was", False)]
