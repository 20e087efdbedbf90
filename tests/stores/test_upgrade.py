"""Stores that earlier releases wrote. Their fixtures are never written again."""

import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pytest
import trio

from tests.harness import Script, first_letter, running, until_totals
from tests.queues import result_of, serving
from tests.runs.world import CountingClock, World
from tests.stores.fixtures import version_2_app, version_2_asking_app, version_2_tenants_app
from tests.stores.test_erase import holders_of
from trio_ambient import AmbientAgent, FunctionAgent, Throttle, current_run, open_store
from trio_ambient.testing import MockWallClock

FIXTURES = Path(__file__).with_name("fixtures")
WRITTEN_AT = "2026-12-26T20:24:50Z"
STATUSES = {
    "a-done": "completed",
    "b-dead": "dead",
    "unkeyable": "dead",
    "c-retry": "pending",
    "c-behind": "pending",
    "d-running": "running",
    "d-behind": "pending",
    "-running": "running",
    "e-pending": "pending",
    "-pending": "pending",
    "stale": "skipped",
    "newest": "pending",
}


@pytest.fixture(params=["sqlite", "postgres"])
def restore(request, tmp_path):
    """Gives the location of a copy of a fixture, or with `None` that of an empty store."""

    def restore(name):
        if request.param == "sqlite":
            return shutil.copy(FIXTURES / f"{name}.db", tmp_path) if name else str(tmp_path / "new")
        url = request.getfixturevalue("cluster").new_database()
        import psycopg

        if name:
            with psycopg.connect(url) as connection:
                connection.execute((FIXTURES / f"{name}.sql").read_text())
        return url

    return restore


@pytest.fixture
def busy_store(restore):
    """Of version 1. Its worker was killed with runs in every state."""
    return restore("version-1-busy")


async def runs_in(store):
    return {run.trigger.payload: run for run in await store.runs()}


@pytest.mark.parametrize("fixture", ["version-1", "version-2-from-1"])
async def test_a_store_written_by_version_1_opens_whole(restore, fixture):
    async with open_store(restore(fixture), retention=float("inf")) as store:
        runs = {run.trigger.id: run for run in await store.runs()}
        assert {name: run.status for name, run in runs.items()} == {
            "a-done": "completed",
            "b-dead": "dead",
            "c-first": "pending",
            "c-second": "pending",
        }
        assert runs["b-dead"].failures[0].error == "ValueError: cannot do b-dead"
        assert (runs["a-done"].trigger.principal, runs["a-done"].trigger.headers) == (
            "ci",
            {"x": "é"},
        )
        events = await store.events_of(runs["a-done"])
        assert [event.content_text() for event in events] == ["go", "did a-done"]
        session = await store.sessions.get("app", "user", "a")
        assert session.events == events
        assert session.state == {"none": None, "app:big": 10**30, "user:odd": "\0\ud83d"}
        assert await store.watermark("sweep").read() == datetime(2026, 12, 1, 3, tzinfo=UTC)

        script, queue = Script(), store.queue("q")
        async with running(script, queue=queue, key=first_letter) as ambient:
            await ambient.send("a-done", id="a-done")
            await ambient.send("c-third")
            await until_totals(queue, completed=4, pending=0)
        assert script.started == ["c-first", "c-second", "c-third"]


async def test_a_busy_store_of_version_1_opens_whole_and_finishes_its_work(busy_store, mock_clock):
    world, turns = World(), []
    world.clock = CountingClock(WRITTEN_AT)

    async def bot(ctx):
        turns.append((ctx.trigger.payload, current_run().attempt, len(ctx.session.events)))

    async with open_store(busy_store, clock=world.clock) as store, trio.open_nursery() as nursery:
        world.store, before = store, await runs_in(store)
        assert {name: run.status for name, run in before.items()} == STATUSES
        assert [before[name].number for name in STATUSES] == list(range(1, 13))
        waits = {name: run.waiting_for.reason for name, run in before.items() if run.waiting_for}
        assert waits == {
            **dict.fromkeys(["c-behind", "d-behind"], "key"),
            **dict.fromkeys(["e-pending", "-pending"], "slot"),
            **{"c-retry": "retry", "newest": "debounce"},
        }
        assert before["b-dead"].failures[0].error == "KeyError: 'b-dead'"
        events = await store.events_of(before["c-retry"])
        assert [event.invocation_id for event in events] == [before["c-retry"].id] * 2

        def key(trigger):
            return trigger.payload[0].strip("-") or None

        work = AmbientAgent.from_agent(
            FunctionAgent("bot", bot),
            store=store,
            name="app",
            queue=store.queue("work"),
            user_id="user",
            key=key,
            throttle=Throttle(8, 300),  # the first release's six starts count
        )
        quiet = AmbientAgent.from_handler(world.handler, store=store, name="quiet", debounce=300)
        for ambient in (work, quiet):
            await nursery.start(ambient.run)
        for seconds in (20, 2):
            await world.wait(seconds)
        assert sorted(turns) == [("-pending", 1, 1), ("e-pending", 1, 1)]
        for name in ("b-dead", "unkeyable"):
            assert await store.retry(before[name].id) == before[name].number
        new = await work.submit("c-new")
        await world.wait(600)
        await world.finish("newest")
        await world.wait(300)
        assert (await new.record()).number == 13
        after = await runs_in(store)
        nursery.cancel_scope.cancel()
    assert {name for name, run in after.items() if run.status != "completed"} == {"stale"}
    assert [after[name].id for name in before] == [run.id for run in before.values()]
    assert {("c-retry", 2, 2), ("d-running", 2, 2), ("b-dead", 1, 2)} <= set(turns)
    for letter, line in [("c", ["c-retry", "c-behind", "c-new"]), ("d", ["d-running", "d-behind"])]:
        assert [name for name, _, _ in turns if name[0] == letter] == line
    assert after["unkeyable"].key == "u"


KILLED_WHILE_MIGRATING = """
import os, sys, trio, trio_ambient
from trio_ambient.stores.schema import upgrade_from_1 as upgrade

def then_die(*arguments, real=getattr(upgrade, sys.argv[2])):
    real(*arguments)
    os.kill(os.getpid(), 9)

setattr(upgrade, sys.argv[2], then_die)
trio.run(trio_ambient.open_store(sys.argv[1]).__aenter__)
"""


async def test_a_kill_in_the_middle_of_the_migration_loses_nothing(busy_store):
    for after in ("_failures", "_totals"):
        command = [sys.executable, "-c", KILLED_WHILE_MIGRATING, busy_store, after]
        assert (await trio.run_process(command, check=False)).returncode == -signal.SIGKILL
    async with open_store(busy_store) as store:
        assert {name: run.status for name, run in (await runs_in(store)).items()} == STATUSES


async def test_a_busy_store_of_version_2_finishes_and_repeats_nothing(restore, mock_clock):
    world = World()
    world.clock = CountingClock(version_2_app.WRITTEN_AT)
    world.clock.jump(60)
    location = restore("version-2-busy")
    async with open_store(location, clock=world.clock) as store, trio.open_nursery() as nursery:
        world.store, app = store, version_2_app.Application(store)
        announcement, *runs = await store.runs()
        before = {run.queue: run for run in runs}
        assert (announcement.status, announcement.result) == ("completed", "announced")
        assert {
            queue: (run.status, run.waiting_for and run.waiting_for.reason)
            for queue, run in before.items()
        } == {
            "deploy": ("suspended", "approval"),
            "desk": ("suspended", "approval"),
            "team": ("running", "worker"),
            "thrifty": ("pending", "budget"),
            "alerts": ("pending", "batch"),
        }

        async def finish(*queues):
            for queue in queues:
                await store.handle(before[queue].id).result()
            await world.settle()

        for ambient in app.agents.values():
            await nursery.start(ambient.run)
        await world.settle()
        await world.wait(5)
        await finish("team")
        assert app.effects == ["reviewed", "published"]  # the kill interrupted the review
        [question] = await store.approvals(queue="deploy")
        [call] = await store.approvals(queue="desk")
        assert question.question == "At what hour?"
        assert (call.tool, call.args) == ("refund", {"order": 7})
        await question.approve(answer=9)
        await call.approve()
        await finish("deploy", "desk")
        assert sorted(app.effects[2:]) == ["deployed", "desk answers", "refunded 7"]
        await world.wait(version_2_app.HOUR)  # for the budget and the batch, and past a tick
        await finish("thrifty", "alerts")
        assert sorted(app.effects[5:]) == ["summarized", "thrifty answers"]

        after = await store.runs()
        assert [run.id for run in after] == [run.id for run in (announcement, *runs)]
        assert {run.status for run in after} == {"completed"}
        assert {run.queue: run.result for run in after[1:]} == {
            "deploy": {"region": "eu-west", "hour": 9, "follow_up": announcement.id},
            "desk": "looked up 7, refunded 7",
            "team": "drafted by ana, reviewed, published",
            "thrifty": "looked up 8",
            "alerts": ["disk", "memory"],
        }
        assert len(await store.approvals(run_id=before["deploy"].id)) == 2
        assert len(await store.approvals(run_id=before["desk"].id)) == 1
        assert (await store.get_run(before["thrifty"].id)).usage.input_tokens == 200

        schedules = app.agents["digest"].schedules
        assert [(each.name, each.paused) for each in await schedules.list()] == [("ana", True)]
        await schedules.resume("ana")
        await world.settle()
        [schedule] = await schedules.list()
        await world.wait((schedule.next_tick - world.clock()).total_seconds() + 1)
        assert app.effects[7:] == ["digest of news"]
        nursery.cancel_scope.cancel()


# Columns are compared by name, since one that a migration adds comes last.
SQLITE_SHAPE = """
SELECT type, name, tbl_name, iif(type = 'table', sql LIKE '%AUTOINCREMENT%', sql) FROM sqlite_master
UNION ALL SELECT m.name, c.name, c.type, json_array(c."notnull", c.dflt_value, c.pk)
FROM sqlite_master AS m, pragma_table_info(m.name) AS c
UNION ALL SELECT m.name, k."from", k."table", k.on_delete
FROM sqlite_master AS m, pragma_foreign_key_list(m.name) AS k
UNION ALL SELECT 'version', user_version, 0, 0 FROM pragma_user_version
"""
POSTGRES_SHAPE = """
SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, column_default,
    collation_name, is_identity) FROM information_schema.columns WHERE table_schema = 'public'
UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
UNION ALL SELECT concat(relkind, relname) FROM pg_class WHERE relnamespace = 'public'::regnamespace
UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = 'public'::regnamespace
UNION ALL SELECT concat(conrelid::regclass, pg_get_constraintdef(oid)) FROM pg_constraint
    WHERE connamespace = 'public'::regnamespace
UNION ALL SELECT concat('version ', version) FROM ambient_schema
"""


async def shape_once_opened(location):
    async with open_store(location):
        pass
    if "://" in location:
        import psycopg

        connection, query = psycopg.connect(location), POSTGRES_SHAPE
    else:
        connection, query = sqlite3.connect(location), SQLITE_SHAPE
    with closing(connection):
        return {" ".join(" ".join(map(str, row)).split()) for row in connection.execute(query)}


async def test_a_migrated_store_has_the_tables_columns_and_indexes_of_a_new_one(restore):
    new = await shape_once_opened(restore(None))
    assert any("ambient_runs_ready" in line for line in new)
    for fixture in sorted(FIXTURES.glob("*.db")):
        assert await shape_once_opened(restore(fixture.stem)) == new, fixture.stem


async def test_conversations_of_version_2_go_on_and_each_tenant_has_only_its_own(restore):
    clock = MockWallClock(version_2_tenants_app.WRITTEN_AT)
    async with open_store(restore("version-2-tenants"), clock=clock) as store:
        async with serving(ambient := version_2_tenants_app.desk(store)):
            say = partial(version_2_tenants_app.say, ambient)
            for chat in ("own", "both", "nobody's"):
                assert await say(f"new to {chat}", chat, "hi") == {"heard": ["hi"], "state": {}}
            assert await say("acme", "own", "again") == {
                "heard": ["acme alone", "again"],
                "state": {"last": "acme alone", "user:last": "acme first"},
            }
            assert await say("bolt", "both", "again") == {
                "heard": ["bolt second", "again"],
                "state": {"last": "bolt second", "user:last": "bolt second"},
            }
            assert (await say("acme", "both", "again"))["heard"] == ["acme first", "again"]
            assert (await say(None, "nobody's", "again"))["heard"] == ["no tenant", "again"]
            assert (await say("cask", "old", "again"))["heard"] == ["its run has expired", "again"]
            assert await say("late", "old", "hi") == {"heard": ["hi"], "state": {}}

            [question] = await ambient.approvals()
            await question.approve(answer="yes")
            resumed = await ambient.handle(question.run_id).result()
            assert (resumed["heard"], resumed["answer"]) == (["ask"], "yes")
            assert len(await store.find_sessions(f"trigger:{question.run_id}")) == 1


async def test_no_question_or_follow_up_of_version_2_is_repeated_wherever_it_was_made(restore):
    clock = MockWallClock(version_2_asking_app.WRITTEN_AT)
    async with open_store(restore("version-2-asking"), clock=clock) as store:
        agents = version_2_asking_app.agents_of(store)
        async with serving(*agents.values()):
            for question in await store.approvals():
                await question.approve(answer="second")
                assert "['first', 'second']" in str(await result_of(store.handle(question.run_id)))
                assert len(await store.approvals(run_id=question.run_id)) == 2
        assert len(await store.runs(status="completed")) == len(agents)
        follow_ups = await store.runs(queue="mail")
        assert sorted(run.trigger.payload for run in follow_ups) == sorted(agents)


async def test_a_tenant_of_version_2_can_be_erased(restore):
    location = str(restore("version-2-tenants"))
    async with open_store(location, clock=MockWallClock(WRITTEN_AT)) as store:
        assert holders_of(location, "tenant=acme")
        await store.erase(tenant="acme")
        assert holders_of(location, "tenant=acme") == [] != holders_of(location, "tenant=bolt")
        assert {run.tenant for run in await store.runs()} & {"acme", "bolt"} == {"bolt"}
