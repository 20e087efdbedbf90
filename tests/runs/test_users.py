"""Whose sessions and `user:` state an ambient agent's runs see."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.queues import result_of, serving, store_at
from trio_ambient import AmbientAgent, Batch, Event, FunctionAgent, Tenants
from trio_ambient.sessions.users import session_user, tenant_and_user


async def remember(ctx):
    seen = [ctx.state.get(key) for key in ("said", "user:said", "app:said")]
    for key in ("said", "user:said", "app:said"):
        ctx.state[key] = ctx.trigger.payload["says"]
    return Event(output=seen)


def field(name):
    return lambda trigger: trigger.payload.get(name)


def desk(store, **options):
    return AmbientAgent.from_agent(FunctionAgent("desk", remember), store=store, **options)


async def say(ambient, says, **fields):
    return await result_of(await ambient.submit({"says": says, **fields}))


async def test_tenants_share_neither_a_session_of_one_name_nor_a_user(location_or_none):
    options = {"session": field("chat"), "tenants": Tenants(field("tenant"))}
    async with serving(desk(location_or_none, **options)) as ambient:
        await say(ambient, "a1", tenant="acme", chat=1)
        assert await say(ambient, "b1", tenant="bolt", chat=1) == [None, None, "a1"]
        assert await say(ambient, "n1", chat=1) == [None, None, "b1"]
        assert await say(ambient, "a2", tenant="acme", chat=1) == ["a1", "a1", "n1"]
        assert await say(ambient, "a3", tenant="acme") == [None, "a2", "a2"]


async def test_a_function_gives_each_trigger_its_user(location_or_none):
    options = {"user_id": field("user"), "tenants": Tenants(field("tenant"))}
    async with store_at(location_or_none) as store, serving(desk(store, **options)) as ambient:
        await say(ambient, "first", tenant="acme", user=7)
        strangers = [
            {"tenant": "acme", "user": 8},
            {"tenant": "acme"},
            {"tenant": "bolt", "user": 7},
            {"user": "tenant=acme;7"},
        ]
        for stranger in strangers:
            assert (await say(ambient, "other", **stranger))[1] is None
        assert (await say(ambient, "again", tenant="acme", user=7))[1] == "first"
        [run] = (await ambient.inspector.find_runs(limit=1)).runs
        assert run.user_id == "7"
        assert (await ambient.inspector.events_of(run))[-1].output[1] == "first"
        if store is not None:
            [session] = await store.find_sessions(run.session_id, user_id="7")
            assert session.user_id == "tenant=acme;7"


async def test_a_batch_has_one_user(location_or_none):
    ambient = desk(location_or_none, user_id=field("user"), batch=Batch(2, max_wait=0.2))
    async with serving(ambient):
        runs = await ambient.submit_many([{"says": "", "user": user} for user in ("ann", "bo")])
        for run in runs:
            await result_of(run)
            assert len((await run.record()).triggers) == 1


async def test_runs_are_found_by_the_key_and_tenant_that_the_functions_gave(start):
    async with start(key=lambda trigger: 7, tenants=Tenants(lambda trigger: 8)) as world:
        run = await world.submit("a")
        [found] = (await world.ambient.inspector.find_runs(key=7, tenant=8)).runs
        assert found.id == run.id


def test_a_user_id_is_a_text_or_a_plain_function():
    with pytest.raises(TypeError, match="user_id must be a text or a function"):
        desk(None, user_id=7)
    with pytest.raises(TypeError, match="user_id must be a plain function"):
        desk(None, user_id=remember)


PIECES = ["tenant", "=", ";", "%3B", "a", "\ud83d"]
NAMES = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@settings(derandomize=True)
@given(st.none() | NAMES, NAMES)
@example(None, "tenant;a")
def test_no_two_users_have_one_name(tenant, user):
    assert tenant_and_user(session_user(tenant, user)) == (tenant, user)
