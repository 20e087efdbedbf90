"""`store.erase`. All that is Ann's has her name in it, so her name is what must be gone."""

import sqlite3
import subprocess
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import trio

from tests.harness import until, until_totals
from tests.queues import eventually, record_when, result_of, serving
from trio_ambient import (
    AmbientAgent,
    AmbientError,
    Budget,
    Erased,
    Event,
    FailRun,
    FunctionAgent,
    FunctionCall,
    FunctionTool,
    LlmAgent,
    Tenants,
    Throttle,
    Usage,
    current_run,
    open_store,
)
from trio_ambient.client import Client
from trio_ambient.stores.drivers import sqlite
from trio_ambient.stores.erasure import runs as erasure_runs
from trio_ambient.testing import MockWallClock, ScriptedModel

from .test_client import connect

# Neither is a string of hexadecimal digits, which an id might have by chance.
ANN, BOB = "ann-zulu", "bob-york"


@pytest.fixture(autouse=True)
def short_wait_for_labels(monkeypatch):
    monkeypatch.setattr(erasure_runs, "_LABELS_WAIT_SECONDS", 0.5)


def holders_of(location, text):
    """The files of a SQLite store that have these bytes, or the tables of one on PostgreSQL."""
    if "://" not in location:
        files = Path(location).parent.glob(Path(location).name + "*")
        return [file.name for file in files if text.encode() in read_elsewhere(file)]
    with connect(location) as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE tablename ~ '^ambient'")
        select = "SELECT 1 FROM {} AS t WHERE strpos(t::text, %s) > 0"
        return [t for (t,) in tables if connection.execute(select.format(t), [text]).fetchone()]


def read_elsewhere(file):
    """Closing a file here would drop this process's locks on it."""
    return subprocess.run(["cat", file], capture_output=True, check=True).stdout


def who(trigger):
    return trigger.payload["who"]


async def erase(store, **match):
    with trio.fail_after(30):
        return await store.erase(**match)


async def status_is(handle, status):
    return await record_when(handle, lambda record: record.status == status)


async def desk(ctx):
    name, what, run = who(ctx.trigger), ctx.trigger.payload["do"], current_run()
    texts = [event.content_text() for event in ctx.session.events]
    heard = (texts, dict(ctx.state)) if what == "listen" else None
    ctx.state["last"] = ctx.state[f"user:{name}"] = f"{name} " * 3000  # more than a page of a file

    async def note(value):
        return value

    await run.step(f"note {name}", note, f"{name}'s step")
    if what == "fail":
        raise FailRun(f"{name} failed")
    if what == "child":
        await run.call("child", {"who": name, "do": "nothing"})
    if what == "signal":
        await run.wait_for(f"{name} shipped")
    if what == "ask":
        await run.ask(f"{name}?")
    if what == "hang":
        await trio.sleep_forever()
    return Event(output={"for": name, "heard": heard})


LABELS = {
    "tenant": {"tenants": Tenants(who, throttle=Throttle(1000, 60))},
    "user_id": {"user_id": who},
    "session_id": {"session": who},
    "key": {"key": who},
}


def desk_on(store, **options):
    return AmbientAgent.from_agent(FunctionAgent("desk", desk), store=store, **options)


@pytest.mark.parametrize("last", ["ask", "hang"])
@pytest.mark.parametrize("label", LABELS)
async def test_nothing_of_one_customer_is_left_and_all_of_another(location, label, last):
    async with open_store(location) as store, serving(desk_on(store, **LABELS[label])) as ambient:
        handles = {}
        for name in (ANN, BOB):
            for what, status in [("child", "completed"), ("fail", "dead"), ("signal", "completed")]:
                handle = await ambient.submit({"who": name, "do": what}, id=f"{name} {what}")
                if what == "signal":
                    tenant = name if label == "tenant" else None
                    await ambient.signal(f"{name} shipped", f"to {name}", tenant=tenant)
                await status_is(handle, status)
            handles[name] = await ambient.submit({"who": name, "do": last})
            await eventually(handles[name].steps)
            await status_is(handles[name], "running" if last == "hang" else "suspended")
            await ambient.submit({"who": name, "do": "nothing"}, delay=3600)
        bobs = [run for run in await store.runs() if who(run.trigger) == BOB]
        bobs_events = [await store.events_of(run) for run in bobs]
        assert holders_of(location, ANN)

        erased = await erase(store, **{label: ANN})

        assert erased == Erased(runs=6, sessions=1 if label == "session_id" else 5)
        assert holders_of(location, ANN) == []
        assert await store.runs() == bobs
        assert [await store.events_of(run) for run in bobs] == bobs_events
        assert len(await store.approvals()) == (last == "ask")
        statistics = await store.queue("desk").statistics()
        assert (statistics.completed, statistics.dead, statistics.pending) == (3, 1, 1)
        with pytest.raises(AmbientError, match="not_found"):
            await handles[ANN].record()
        assert await erase(store, **{label: ANN}) == Erased()

        await handles[BOB].cancel()
        for name, remembers in ((BOB, True), (ANN, False)):
            again = await ambient.submit({"who": name, "do": "listen"}, id=f"{ANN} child {name}")
            texts, state = (await result_of(again))["heard"]
            assert (f"user:{name}" in state) == remembers
            assert (len(texts) > 1) == (remembers and label == "session_id")


async def test_every_argument_must_match(location):
    options = {"tenants": Tenants(lambda t: t.payload["at"]), "user_id": who, "session": "chat"}
    async with open_store(location) as store:
        one, other = (desk_on(store, name=name, **options) for name in ("one", "other"))
        async with serving(one, other):
            for ambient in (one, other):
                for at, name in [(7, ANN), (7, BOB), (8, ANN)]:
                    await result_of(await ambient.submit({"at": at, "who": name, "do": "nothing"}))
        for nothing in ({"queue": "third"}, {"key": "other"}, {"session_id": "other"}):
            assert await erase(store, tenant=7, **nothing) == Erased()
        assert await erase(store, queue="one", tenant=7, user_id=ANN) == Erased(1, 1)
        assert await erase(store, tenant=7, session_id="chat", key="chat") == Erased(3, 3)
        assert {run.tenant for run in await store.runs()} == {"8"}
        assert await erase(store, user_id=ANN) == Erased(2, 2)
        for match in ({}, {"queue": "one"}):
            with pytest.raises(ValueError, match="say what to erase"):
                await store.erase(**match)


@pytest.mark.parametrize("name", [ANN, ANN + '"é\0' * 100], ids=["short", "long"])
@pytest.mark.parametrize("label", ["tenant", "user_id"])
async def test_state_and_sessions_that_have_outlived_their_runs(location, label, name):
    clock = MockWallClock()
    async with open_store(location, clock=clock, retention=0.2) as store:
        options = LABELS[label] | {"session": lambda t: t.payload.get("chat"), "name": "app"}
        async with serving(desk_on(store, queue=store.queue("q"), **options)) as ambient:
            await result_of(first := await ambient.submit({"who": name, "do": "nothing"}))
            for each in (BOB, BOB + "'s sister"):
                await result_of(await ambient.submit({"who": each, "do": "nothing", "chat": "c"}))
            clock.jump(60)
            await until_totals(store.queue("q"), completed=0)

            async def has_no_session():
                return not await store.find_sessions(f"trigger:{first.id}")

            await eventually(has_no_session)
        await erase(store, queue="q", **{label: name})
        assert holders_of(location, ANN) == []
        assert await erase(store, queue="q", **{label: BOB}) == Erased(sessions=1)
        [left] = await store.find_sessions("c")
        assert set(left.state) == {"last", f"user:{BOB}'s sister"}


async def test_an_agent_with_one_user_loses_even_its_runs_that_never_began(location):
    async with open_store(location) as store:
        anns, bobs = (desk_on(store, name=str(n), user_id=u) for n, u in enumerate((ANN, BOB)))
        async with serving(anns, bobs):
            for ambient, name in ((anns, ANN), (bobs, BOB)):
                await result_of(await ambient.submit({"who": name, "do": "nothing"}))
                await ambient.submit({"who": name, "do": "nothing"}, delay=60)
        assert await erase(store, user_id=ANN) == Erased(2, 1)
        assert holders_of(location, ANN) == [] and len(await store.runs()) == 2


async def test_a_run_from_before_user_id_was_set_is_found_by_its_session(location):
    async with open_store(location) as store:
        async with serving(desk_on(store)) as ambient:
            ambient.pause()
            handles = await ambient.submit_many({"who": n, "do": "nothing"} for n in (ANN, BOB))
        async with serving(desk_on(store, user_id=who)):
            for handle in handles:
                await result_of(handle)
        assert await erase(store, user_id=ANN) == Erased(1, 1)
        assert holders_of(location, ANN) == [] and len(await store.runs()) == 1


@pytest.mark.parametrize("waits_in", ["a tool", "an approval"])
async def test_another_run_in_a_shared_session_goes_on_without_what_was_erased(location, waits_in):
    erased, looked_up, requests = trio.Event(), [], []

    async def look_up():
        """Look an order up."""
        looked_up.append(current_run().attempt)
        await erased.wait()

    async def reply(request):
        requests.append(str(request.contents))
        last = request.contents[-1].parts[-1]
        return FunctionCall("look_up", {}) if BOB in (last.text or "") else "done"

    tool = FunctionTool(look_up, needs_approval=waits_in == "an approval")
    agent = LlmAgent("a", ScriptedModel(*[reply] * 5), tools=[tool])
    async with open_store(location) as store:
        ambient = AmbientAgent.from_agent(agent, store=store, session="all", key=who)
        async with serving(ambient):
            await result_of(await ambient.submit({"who": ANN}))
            bobs = await ambient.submit({"who": BOB})
            if waits_in == "a tool":
                await until(lambda: looked_up)
            else:
                await status_is(bobs, "suspended")
            assert ANN in requests[-1]
            assert await erase(store, key=ANN) == Erased(1, 1)
            erased.set()
            for approval in await ambient.approvals():
                await approval.approve()
            assert await result_of(bobs) == "done"
            assert set(looked_up) == {1} and ANN not in requests[-1]
            assert len(requests) == 3  # so the model was not asked for the call again
            assert holders_of(location, ANN) == []


class Orders:
    """An order books something, has a child in another queue book something, and waits."""

    def __init__(self, store, **options):
        self.undone, self.may_undo = [], trio.Event()
        self.packing = AmbientAgent.from_handler(self.pack, store=store, name="packing")
        self.orders = AmbientAgent.from_handler(
            self.order, store=store, name="orders", key=lambda t: t.payload, **options
        )

    async def book(self, what):
        return what

    async def undo(self, what):
        await self.may_undo.wait()
        self.undone.append(what)

    async def pack(self, trigger):
        await current_run().step("pack", self.book, f"{trigger.payload} packed", undo=self.undo)

    async def order(self, trigger):
        run = current_run()
        await run.step("charge", self.book, f"{trigger.payload} charged", undo=self.undo)
        await run.call("pack", trigger.payload, to=self.packing)
        await run.sleep("for long", 86_400)

    async def place(self, name):
        handle = await self.orders.submit(name)
        await record_when(handle, lambda run: run.waiting_for and run.waiting_for.reason == "sleep")
        return handle


@pytest.mark.parametrize("label", ["key", "tenant"])
async def test_it_waits_for_undo_even_until_a_worker_comes(location, label, nursery):
    options = {"tenants": Tenants(lambda trigger: trigger.payload)}
    async with open_store(location) as store, open_store(location) as elsewhere:
        app, erased = Orders(store, **options), []
        async with serving(app.orders, app.packing):
            order = await app.place(ANN)
            await app.place(BOB)

        async def erase_ann():
            erased.append(await elsewhere.erase(**{label: ANN}))

        nursery.start_soon(erase_ann)
        await record_when(order, lambda run: run.waiting_for.reason == "undo")
        app = Orders(store, **options)
        async with serving(app.orders, app.packing):
            await until_totals(store.queue("packing"), running=1)
            assert not erased
            app.may_undo.set()
            await until(lambda: erased)
        assert (erased, app.undone) == ([Erased(2)], [f"{ANN} packed", f"{ANN} charged"])
        assert holders_of(location, ANN) == [] and len(await store.runs()) == 2


async def test_an_erasure_that_was_cancelled_is_finished_by_the_next(location, monkeypatch):
    async with open_store(location) as store, serving(desk_on(store, key=who)) as ambient:
        await result_of(await ambient.submit({"who": ANN, "do": "child"}))
        run, allowed = store._database.ask, 0

        async def cancel_in_time(*arguments):
            if trio.lowlevel.current_task() is task and next(asked) == allowed:
                scope.cancel()
            return await run(*arguments)

        task = trio.lowlevel.current_task()
        monkeypatch.setattr(store._database, "ask", cancel_in_time)
        for allowed in range(1000):  # noqa: B007
            asked = iter(range(1000))
            with trio.CancelScope() as scope:
                await store.erase(key=ANN)
                break
        assert allowed > 10 and holders_of(location, ANN) == []


async def test_no_worker_is_needed_for_a_tree_whose_worker_died(location):
    clock, started = MockWallClock(), []

    async def parent(trigger):
        await current_run().map("children", [ANN] * 3, to=store.queue("children"))

    async def child(trigger):
        started.append(trigger)
        await trio.sleep_forever()

    async with open_store(location, clock=clock) as store:
        parents = AmbientAgent.from_handler(parent, store=store, name="q", key=lambda t: t.payload)
        children = AmbientAgent.from_handler(
            child, store=store, name="children", max_concurrent_triggers=1
        )
        async with serving(parents, children):
            await parents.submit(ANN)
            await until(lambda: started)
            store._database._closing.set()  # so the workers record no endings, as after a kill
            store._database.submit = lambda request: request
    clock.jump(60)
    async with open_store(location, clock=clock) as store:
        assert len(await store.runs(status="running")) >= 1
        assert await erase(store, key=ANN) == Erased(4)
        assert holders_of(location, ANN) == [] and await store.queues() == {}


async def test_what_a_run_submits_while_it_stops_goes_too(location):
    async def stubborn(trigger):
        try:
            await trio.sleep_forever()
        finally:
            if trigger.payload == ANN:
                with trio.move_on_after(20, shield=True):
                    await store.queue("q").submit(f"{ANN} again", delay=60)

    async with open_store(location) as store:
        ambient = AmbientAgent.from_handler(
            stubborn, store=store, name="q", key=lambda t: t.payload.split()[0]
        )
        async with serving(ambient):
            await status_is(await ambient.submit(ANN), "running")
            assert await erase(store, key=ANN) == Erased(2)
            assert holders_of(location, ANN) == []


async def test_a_run_may_erase_others_with_the_only_slot_but_not_itself(location):
    async def handle(trigger):
        if not trigger.payload.startswith("forget"):
            return await app.order(trigger)
        return (await store.erase(key=trigger.payload.removeprefix("forget "))).runs

    async with open_store(location) as store:
        app = Orders(store)
        app.may_undo.set()
        app.orders = AmbientAgent.from_handler(
            handle, store=store, name="q", key=lambda t: t.payload, max_concurrent_triggers=1
        )
        async with serving(app.orders, app.packing):
            await app.place(ANN)
            assert await result_of(await app.orders.submit(f"forget {ANN}")) == 2
            with pytest.raises(AmbientError, match="would erase itself"):
                await result_of(await app.orders.submit("forget"))


@pytest.mark.parametrize("has_worker", [True, False])
async def test_what_a_client_sent_is_erased_or_else_never_runs(location, has_worker):
    handled = []

    async def note(trigger):
        handled.append(who(trigger))

    def worker():
        options = {"tenants": Tenants(who), "signal": lambda t: t.payload.get("signal")}
        return serving(AmbientAgent.from_handler(note, store=store, name="q", **options))

    def send(name):
        client.signal("q", "shipped", name, tenant=name)
        client.submit("q", {"who": name, "signal": "paid"})
        return client.submit("q", {"who": name}, delay=60 if has_worker else None)

    with Client(location) as client:
        async with open_store(location) as store:
            if has_worker:
                async with worker():
                    send(ANN), send(BOB)
                    assert await erase(store, tenant=ANN) == Erased(2)
            else:
                send(ANN), send(BOB)
                assert await erase(store, tenant=ANN) == Erased(unchecked=4)
                later = client.submit("q", {"who": ANN})
                async with worker():
                    await result_of(store.handle(later))
                    await until_totals(store.queue("q"), completed=2)
                assert sorted(handled) == [ANN, BOB]
                assert await erase(store, tenant=ANN) == Erased(1)
            assert holders_of(location, ANN) == []
            assert len(await store.runs()) == 2
            assert holders_of(location, BOB)


async def test_a_signal_that_another_run_waits_for_stays(location):
    async def wait(trigger):
        return [(await current_run().wait_for(name)).payload for name in ("open", trigger.payload)]

    def worker():
        return serving(
            AmbientAgent.from_handler(wait, store=store, name="q", key=lambda t: t.payload)
        )

    async with open_store(location) as store:
        async with worker() as ambient:
            ann, bob = await ambient.submit_many([ANN, BOB])
            await ambient.signal("open", "the shop is open")
            await ambient.signal(ANN, f"for {ANN}")
            await result_of(ann)
            await ambient.signal(BOB, f"for {BOB}")
            await result_of(bob)
            await status_is(third := await ambient.submit("cy"), "suspended")
        await store.queue("q").signal("open", "it is open again")
        await erase(store, key=ANN)
        assert holders_of(location, ANN) == []
        async with worker() as ambient:
            await ambient.signal("cy", "for cy")
            assert await result_of(third) == ["it is open again", "for cy"]


async def test_a_signal_stays_for_a_run_that_has_yet_to_come_to_its_wait(location):
    async def wait(trigger):
        if trigger.payload == BOB:
            await current_run().wait_for("go")
        return (await current_run().wait_for("sale")).payload

    async with open_store(location) as store:
        ambient = AmbientAgent.from_handler(wait, store=store, key=lambda t: t.payload)
        async with serving(ambient):
            ann, bob = await ambient.submit_many([ANN, BOB])
            await ambient.signal("sale", "half-price")
            await result_of(ann)
            assert await erase(store, key=ANN) == Erased(1, signals_left=1)
            await ambient.signal("go")
            assert await result_of(bob) == "half-price"
            assert await erase(store, key=ANN) == Erased()
            assert holders_of(location, "half-price")  # in Bob's journal
            await erase(store, key=BOB)
        assert holders_of(location, "half-price") == []


@pytest.mark.parametrize("label", ["user_id", "session_id", "key"])
async def test_signals_that_nobody_waited_for_and_triggers_that_were_refused(location, label):
    options = {
        "accept": lambda t: t.payload["do"] != "refuse",
        "signal": lambda t: "news" if t.payload["do"] == "tell" else None,
    }
    async with open_store(location) as store:
        async with serving(desk_on(store, **options, **LABELS[label])) as ambient:
            for name in (ANN, BOB):
                await ambient.signal("news", f"{name} direct", owner=name)
                await ambient.submit({"who": name, "do": "tell", "text": f"{name} trigger"})
                with Client(location) as client:
                    send = partial(client.signal, "desk", "news", f"{name} client", owner=name)
                    await trio.to_thread.run_sync(send)
                for what in ("refuse", "tell"):
                    payload = {"who": name, "do": what, "text": f"{name} queue"}
                    await status_is(await store.queue("desk").submit(payload), "skipped")
            await ambient.submit({"do": "tell"})  # which the labelling function does not fit
            assert await erase(store, **{label: ANN}) == Erased(1)
        assert holders_of(location, ANN) == []
        assert all(holders_of(location, f"{BOB} {way}") for way in ("direct", "trigger", "client"))


async def test_tenants_whose_long_names_start_alike_are_told_apart(location):
    ann, bob = ("x" * 300 + name for name in (ANN, BOB))
    async with open_store(location) as store:
        async with serving(desk_on(store, **LABELS["tenant"])) as ambient:
            for name in (ann, bob):
                await result_of(await ambient.submit({"who": name, "do": "nothing"}))
            await erase(store, tenant=ann)
            answer = await result_of(await ambient.submit({"who": bob, "do": "listen"}))
        assert list(answer["heard"][1]) == [f"user:{bob}"]
        assert holders_of(location, ANN) == []


async def test_on_dead_has_no_erased_letter_left_to_report(location):
    async def fail(trigger):
        raise FailRun("as asked")

    async def hang(record):
        await trio.sleep_forever()

    async with open_store(location) as store:
        options = {"name": "q", "key": lambda t: t.payload, "on_dead": hang}
        async with serving(AmbientAgent.from_handler(fail, store=store, **options)) as ambient:
            await ambient.submit_many([ANN, ANN, BOB])
            await until_totals(store.queue("q"), dead=3)
        assert await erase(store, key=ANN) == Erased(2)
    with connect(location) as connection:
        [(totals,)] = connection.execute("SELECT totals FROM ambient_queues")
    assert '"unreported":1,' in totals


async def test_what_was_deleted_earlier_leaves_a_sqlite_file_too(tmp_path):
    async with open_store(location := str(tmp_path / "a.db")) as store:
        with closing(sqlite3.connect(location)) as connection, connection:
            connection.execute("PRAGMA secure_delete = OFF")
            connection.execute("INSERT INTO ambient_state VALUES ('[]', 'k', ?)", [ANN * 5000])
            connection.commit()
            connection.execute("DELETE FROM ambient_state")
        assert holders_of(location, ANN)
        assert await erase(store, user_id=ANN) == Erased()
        assert holders_of(location, ANN) == []


async def test_a_reader_that_keeps_the_old_bytes_makes_it_fail_or_wait(tmp_path, monkeypatch):
    async with open_store(location := str(tmp_path / "a.db")) as store:
        await store.sessions.create("app", ANN, "chat")
        with closing(sqlite3.connect(location)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT * FROM ambient_sessions").fetchall()
            with trio.move_on_after(0.3) as waiting:
                await store.erase(user_id=ANN)
            assert waiting.cancelled_caught
            monkeypatch.setattr(sqlite, "_REWRITE_WAIT_SECONDS", 0.1)
            with pytest.raises(AmbientError, match="could not be rewritten"):
                await store.erase(user_id=ANN)
        monkeypatch.undo()
        await erase(store, user_id=ANN)
        assert holders_of(location, ANN) == []


@pytest.mark.parametrize("name", [None, "shared"])
async def test_a_tenant_s_spending_goes_and_another_s_stays(location, name):
    model = ScriptedModel("one", "two", "three", usage=Usage(100, 20))
    tenants = Tenants(lambda t: t.payload, budget=Budget(3600, tokens=100, name=name))
    async with open_store(location) as store:
        ambient = AmbientAgent.from_agent(LlmAgent("a", model), store=store, tenants=tenants)
        async with serving(ambient):
            for each in (ANN, BOB):
                await result_of(await ambient.submit(each))
            await erase(store, tenant=ANN)
            assert holders_of(location, ANN) == []
    with connect(location) as connection:
        assert BOB in str(connection.execute("SELECT scope FROM ambient_windows").fetchall())


async def test_a_dead_letter_whose_owner_is_unknown_is_counted(location):
    async def handle(trigger):
        pass

    async with open_store(location) as store:
        ambient = AmbientAgent.from_handler(handle, store=store, name="q", tenants=Tenants(who))
        async with serving(ambient):
            await ambient.submit({"not who": ANN})
            await until_totals(store.queue("q"), dead=1)
        assert await erase(store, tenant=ANN) == Erased(unlabelled=1)
