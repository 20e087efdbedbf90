"""Each scenario is cancelled at every scheduler step. `pytest -s` prints how many that is."""

import json
import logging
from datetime import datetime
from functools import partial

import pytest
import trio

from trio_ambient import (
    AmbientAgent,
    ChannelSource,
    CronTrigger,
    EventSource,
    FileTickWatermark,
    FileWatchTrigger,
    FunctionAgent,
    InMemorySessionService,
    MissedTickPolicy,
    Retry,
    Runner,
    RunnerTriggerConfig,
    TriggerEvent,
    TriggerSessionPolicy,
    WebhookTrigger,
    WhenBusy,
)
from trio_ambient.testing import MockWallClock, check_event_source, sweep_cancellation

from .helpers import (
    ENGINES,
    Fuse,
    assert_all_accounted_for,
    ignore,
    replay,
    send_request,
    status_of,
)


@pytest.fixture
def covered(request):
    def covered(report, *, at_least):
        print(f"\n{request.node.name}: {report.points} points, {report.missed} missed")
        assert report.points >= at_least

    return covered


def channel(folder):
    send, receive = trio.open_memory_channel(2)
    return ChannelSource("host", receive), partial(send.send, "hello")


def cron(folder):
    path = folder / "tick"
    path.unlink(missing_ok=True)
    options = {"missed_tick_policy": MissedTickPolicy.ALL, "watermark": FileTickWatermark(path)}
    return CronTrigger("*/20 * * * * *", clock=MockWallClock(), **options), trio.lowlevel.checkpoint


def files(folder, *, polling):
    async def provoke():
        await trio.lowlevel.checkpoint()
        with (folder / "a").open("a") as file:
            file.write("more")

    return FileWatchTrigger(folder, settle=0, polling=polling), provoke


def webhook(folder, *, engine):
    source = WebhookTrigger(0, "/hook", engine=engine)
    return source, lambda: status_of(send_request(source, b"{}"))


SOURCES = {
    "channel": channel,
    "cron": cron,
    "files": partial(files, polling=False),
    "polling": partial(files, polling=True),
    **{engine: partial(webhook, engine=engine) for engine in ENGINES},
}


def options_for(kind):
    """Notifications and sockets take real time, which a mock clock would run ahead of."""
    return {"autojump": kind in ("cron", "polling"), "seeds": range(2 if kind == "files" else 3)}


@pytest.mark.parametrize("kind", SOURCES)
def test_subscribe_leaves_nothing_behind(kind, tmp_path, covered):
    async def scenario(cancellable):
        source, provoke = SOURCES[kind](tmp_path)
        with cancellable:
            async with source.subscribe() as triggers:
                await provoke()
                assert (await triggers.receive()).source == source.name

    covered(sweep_cancellation(scenario, **options_for(kind)), at_least=20)


@pytest.mark.parametrize("kind", SOURCES)
def test_each_source_keeps_the_contract(kind, tmp_path, covered):
    provokers = {}

    def make_source():
        source, provokers[source] = SOURCES[kind](tmp_path)
        return source

    async def provoke(source):
        with trio.move_on_after(1):
            await provokers[source]()

    options = options_for(kind) | ({"seeds": [2]} if kind == "files" else {})
    report = check_event_source(make_source, provoke=provoke, **options)
    covered(report, at_least=15)


def test_start_up_with_every_source_leaves_nothing_behind(tmp_path, covered):
    (tmp_path / "inbox").mkdir()

    async def scenario(cancellable):
        sources = [webhook(tmp_path, engine="hypercorn")[0], cron(tmp_path)[0]]
        sources += [FileWatchTrigger(tmp_path / "inbox", polling=True), channel(tmp_path)[0]]
        ambient = AmbientAgent(None, sources, handler=lambda trigger, agent: ignore(trigger))
        outputs = ambient.take_output()
        with cancellable:
            async with trio.open_nursery() as nursery:
                await nursery.start(ambient.run)
                await ambient.drain()
        assert ambient.status == "stopped"
        assert [output async for output in outputs] == []

    covered(sweep_cancellation(scenario), at_least=100)


class SlowSessions(InMemorySessionService):
    """Has a checkpoint on each side of the write, as a service on a network does."""

    async def append(self, session, event):
        await trio.lowlevel.checkpoint()
        stored = await super().append(session, event)
        await trio.lowlevel.checkpoint()
        return stored


class Counter:
    """An agent that counts its turns in the session, and yields inside its own scopes."""

    def __init__(self):
        self.runner = Runner(
            FunctionAgent("counter", self.count), app_name="app", sessions=SlowSessions()
        )
        self.began, self.cleaned_up = [], []

    async def count(self, ctx):
        turn = ctx.trigger and ctx.trigger.payload
        self.began.append((turn, trio.lowlevel.current_task()))
        try:
            with trio.fail_after(60):
                ctx.state["turns"] = ctx.state.get("turns", 0) + 1
                ctx.state["open"] = True
                yield "counted"
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(trio.lowlevel.checkpoint)
                    del ctx.state["open"]
                    yield "done"
        finally:
            self.cleaned_up.append((turn, trio.lowlevel.current_task()))

    async def check(self):
        assert self.cleaned_up == self.began
        if session := await self.runner.sessions.get("app", "user", "shared"):
            assert session.state == replay(session)
            said = [event.content_text() for event in session.events]
            assert session.state.get("turns", 0) == said.count("counted")
            assert ("open" in session.state) == (said.count("counted") > said.count("done"))
        with trio.fail_after(1):  # the session is free
            await self.runner.invoke("user", "shared", "again", emit=ignore)


class WholePath:
    """Three requests at once, to a queue of one, a shared session and a reader of outputs."""

    def __init__(self, engine):
        self.counter, self.fuse, self.limiter = Counter(), Fuse(), trio.CapacityLimiter(2)
        self.webhook = WebhookTrigger(0, "/hook", engine=engine)
        self.ambient = AmbientAgent(
            None,
            [self.webhook, self.fuse],
            invoker=self.counter.runner,
            config=RunnerTriggerConfig(
                "user", session_policy=TriggerSessionPolicy.shared("shared")
            ),
            max_concurrent_triggers=self.limiter,
            max_pending=1,
        )
        self.outputs = self.ambient.take_output(0)
        self.statuses, self.interrupted = {}, False
        self.may_send, self.finished = trio.Event(), trio.Event()

    def started(self):
        self.may_send.set()

    async def run(self):
        try:
            await self.ambient.run(task_status=self)
        finally:
            self.may_send.set()

    async def outside_world(self):
        async def post(number):
            await self.may_send.wait()
            client = send_request(self.webhook, json.dumps(number).encode())
            self.statuses[number] = await status_of(client)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._read_outputs)
            async with trio.open_nursery() as clients:
                for number in range(3):
                    clients.start_soon(post, number)
            self.finished.set()
            self.ambient.request_drain()

    async def _read_outputs(self):
        async for output in self.outputs:
            assert output.error is None

    def answered_200(self):
        return {number for number, status in self.statuses.items() if status == 200}

    async def check(self, caplog):
        stats = self.ambient.statistics()
        assert set(self.statuses.values()) <= {200, 503, None}
        assert len(self.answered_200()) <= stats.accepted
        assert_all_accounted_for(stats)
        assert stats.failed == self.limiter.borrowed_tokens == 0
        logged = caplog.text.count("was cancelled")
        logged += sum(record.args[0] for record in caplog.records if "dropped %d" in record.msg)
        assert logged == stats.cancelled
        caplog.clear()
        await self.counter.check()


@pytest.fixture
def caplog(caplog):
    caplog.set_level(logging.INFO, "trio_ambient")
    return caplog


@pytest.mark.parametrize("engine", ENGINES)
def test_from_webhook_to_session(engine, caplog, covered):
    async def scenario(cancellable):
        path = WholePath(engine)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(path.outside_world)
            with cancellable:
                await path.run()
            assert path.counter.cleaned_up == path.counter.began
        if not cancellable.cancelled:
            assert len(path.answered_200()) == path.ambient.statistics().completed == 3
        await path.check(caplog)

    covered(sweep_cancellation(scenario), at_least=300)


async def run_with_interruption(path, cancellable, interrupt):
    """Shields the agent, and turns the sweep's cancellation into a call of `interrupt`."""

    async def wait_for_the_step():
        try:
            await path.finished.wait()
        except trio.Cancelled:
            if not path.finished.is_set():
                path.interrupted = True
                interrupt()
            raise

    raised = None
    async with trio.open_nursery() as outside:
        outside.start_soon(path.outside_world)
        with cancellable:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(wait_for_the_step)
                with trio.CancelScope(shield=True):
                    try:
                        await path.run()
                    except RuntimeError as error:
                        raised = error
                await path.finished.wait()
    return raised


@pytest.mark.parametrize("engine", ENGINES)
def test_a_drain_at_any_step_runs_exactly_what_got_200(engine, caplog, covered):
    seen = set()

    async def scenario(cancellable):
        path = WholePath(engine)
        assert await run_with_interruption(path, cancellable, path.ambient.request_drain) is None
        assert {number for number, _ in path.counter.began} == path.answered_200()
        assert path.ambient.statistics().completed == len(path.answered_200())
        seen.update(path.statuses.values())
        await path.check(caplog)

    covered(sweep_cancellation(scenario, seeds=[3, 4]), at_least=150)
    assert seen == {200, 503, None}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_sources_failure_at_any_step_leaves_unwrapped(engine, caplog, covered):
    async def scenario(cancellable):
        path = WholePath(engine)
        raised = await run_with_interruption(path, cancellable, path.fuse.blow.set)
        assert raised is (path.fuse.error if path.interrupted else None)
        await path.check(caplog)

    covered(sweep_cancellation(scenario, seeds=[5]), at_least=75)


@pytest.mark.parametrize("when_busy", WhenBusy)
def test_every_accepted_trigger_has_one_ending(when_busy, covered):
    """With keys, retries and timeouts, so that a trigger can be in every kind of wait."""

    async def scenario(cancellable):
        began, ended, limiter = [], [], trio.CapacityLimiter(2)

        async def handler(trigger, agent):
            began.append(trigger.payload)
            try:
                await trio.sleep(9 if trigger.payload == "b-slow" else 1)
                if trigger.payload == "c-fails":
                    raise ValueError
            finally:
                ended.append(trigger.payload)

        class Arrivals(EventSource):
            name, delivered = "arrivals", 0

            async def run(self, deliver, *, task_status):
                task_status.started()
                for payload in ("a1", "a2", "a3", "b-slow", "c-fails"):
                    await deliver(TriggerEvent(self.name, payload))
                    self.delivered += 1
                    await trio.sleep(0.3)

        source = Arrivals()
        ambient = AmbientAgent(
            None,
            source,
            handler=handler,
            key=lambda trigger: trigger.payload[0],
            when_busy=when_busy,
            max_concurrent_triggers=limiter,
            max_pending=2,
            timeout=2,
            retry=Retry(2),
        )
        with cancellable:
            await ambient.run()
        assert_all_accounted_for(ambient.statistics())
        assert ambient.statistics().accepted == source.delivered
        assert sorted(began) == sorted(ended)
        assert limiter.borrowed_tokens == 0

    logging.disable(logging.ERROR)  # formatting tracebacks would take most of the time
    try:
        covered(sweep_cancellation(scenario, autojump=True), at_least=60)
    finally:
        logging.disable(logging.NOTSET)


def test_reading_a_runners_events(covered):
    async def scenario(cancellable):
        counter = Counter()
        await counter.runner.sessions.create("app", "user", "shared")

        async def read():
            async with counter.runner.run("user", "shared", "hello") as events:
                assert [event.content_text() async for event in events] == ["counted", "done"]

        with cancellable:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(read)
                nursery.start_soon(read)
        await counter.check()

    covered(sweep_cancellation(scenario), at_least=100)


def test_no_tick_is_emitted_twice_and_the_watermark_is_whole(tmp_path, covered):
    path = tmp_path / "tick"

    async def scenario(cancellable):
        clock, ran = MockWallClock("2030-01-01T00:03:30Z"), []
        path.write_text("2030-01-01T00:00:00Z")

        async def handler(trigger, agent):
            ran.append(datetime.fromisoformat(trigger.payload["scheduled_for"]).minute)

        async def run_until(minute):
            source = CronTrigger(
                "* * * * *",
                missed_tick_policy=MissedTickPolicy.ALL,
                watermark=FileTickWatermark(path),
                clock=clock,
            )
            agents.append(ambient := AmbientAgent(None, source, handler=handler))
            with trio.move_on_at(minute * 60 - 200):  # ten seconds past that minute
                await ambient.run()

        agents = []
        with cancellable:
            await run_until(4)
        first = agents[0].statistics()
        assert list(tmp_path.iterdir()) == [path]
        assert datetime.fromisoformat(path.read_text().strip()).minute == first.accepted
        before, ran[:] = ran[:], []
        await run_until(5)
        assert before == list(range(1, first.completed + 1))
        assert ran == list(range(first.accepted + 1, 6))

    covered(sweep_cancellation(scenario, autojump=True), at_least=100)
