"""What holds for every session service."""

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_ambient import AmbientError, Event, EventActions, InMemorySessionService, open_store


@pytest.fixture
async def sessions(location_or_none):
    if location_or_none is None:
        yield InMemorySessionService()
    else:
        async with open_store(location_or_none) as store:
            yield store.sessions


def change(values, removed=(), **fields):
    return Event(actions=EventActions.state_change(values, removed), **fields)


def replay(session):
    state = {}
    for event in session.events:
        event.actions.apply_to(state)
    return state


async def test_create_get_list_delete(sessions):
    assert await sessions.get("app", "ann", "s") is None
    ids = ["s", "\0\ud83d", "x" * 5000 + "a", "x" * 5000 + "b"]
    for session_id in ids:
        await sessions.append(await sessions.create("app", "ann", session_id), change({"a": 1}))
    await sessions.create("app", "bob", "s")
    with pytest.raises(AmbientError) as raised:
        await sessions.create("app", "ann", "s")
    assert raised.value.code == "session.exists"
    assert [session.id for session in await sessions.list("app", "ann")] == ids

    stale = await sessions.get("app", "ann", "s")
    await sessions.delete("app", "ann", "s")
    await sessions.delete("app", "ann", "s")
    with pytest.raises(AmbientError) as raised:
        await sessions.append(stale, Event())
    assert raised.value.code == "session.not_found"
    await sessions.create("app", "ann", "s")
    again = await sessions.get("app", "ann", "s")
    assert (again.state, again.events) == ({}, [])


async def test_none_is_a_value_and_a_deletion_is_not(sessions):
    session = await sessions.create("app", "ann", "s")
    await sessions.append(session, change({"a": None, "b": 1}))
    await sessions.append(session, change({}, ["b"]))
    assert session.state == (await sessions.get("app", "ann", "s")).state == {"a": None}


async def test_scopes(sessions):
    session = await sessions.create("app", "ann", "s")
    values = {"app:x": 1, "user:x": 2, "temp:x": 3, "x": 4}
    stored = await sessions.append(session, change(values))
    assert "temp:x" not in stored.actions.state_delta
    assert (await sessions.get("app", "ann", "s")).state == {"app:x": 1, "user:x": 2, "x": 4}
    assert (await sessions.create("app", "ann", "t")).state == {"app:x": 1, "user:x": 2}
    assert (await sessions.create("other", "ann", "s")).state == {}
    bobs = await sessions.create("app", "bob", "s")
    assert bobs.state == {"app:x": 1}
    await sessions.append(bobs, change({}, ["app:x", "user:x"]))
    await sessions.delete("app", "ann", "s")
    assert (await sessions.get("app", "ann", "t")).state == {"user:x": 2}


async def test_events_keep_append_order_and_partial_ones_are_not_stored(sessions):
    session = await sessions.create("app", "ann", "s")
    events = [Event(timestamp=1_800_000_000_000 - n, author="\0\ud83d") for n in range(3)]
    for count, event in enumerate(events, 1):
        await sessions.append(session, event)
        await sessions.append(session, change({"a": 1}, partial=True))
        assert (await sessions.get("app", "ann", "s")).events == events[:count]
    assert (session.events, session.state) == (events, {})


async def test_changing_a_value_in_place_changes_nothing_stored(sessions):
    session, value = await sessions.create("app", "ann", "s"), [1]
    await sessions.append(session, change({"a": value}))
    value.append(2)
    session.state["a"].append(3)
    (await sessions.get("app", "ann", "s")).state["a"].append(4)
    loaded = await sessions.get("app", "ann", "s")
    assert loaded.state == replay(loaded) == {"a": [1]}


async def test_stale_snapshots_lose_no_write(sessions):
    await sessions.create("app", "ann", "s")
    snapshots = [await sessions.get("app", "ann", "s") for _ in range(20)]
    async with trio.open_nursery() as nursery:
        for n, snapshot in enumerate(snapshots):
            nursery.start_soon(sessions.append, snapshot, change({f"k{n}": n, "last": n}))
    loaded = await sessions.get("app", "ann", "s")
    assert (len(loaded.state), loaded.state) == (21, replay(loaded))


KEYS = st.sampled_from(["a", "\0", "adk:removed", "adk:format", "adk:format:literal"])
VALUES = st.none() | st.integers() | st.text(max_size=3) | st.lists(KEYS, max_size=2)
CHANGES = st.lists(st.tuples(st.dictionaries(KEYS, VALUES), st.lists(KEYS, max_size=2)), max_size=4)


def test_state_equals_the_replay_of_events(location_or_none):
    async def check(sessions, changes):
        await sessions.delete("app", "ann", "s")
        session, expected = await sessions.create("app", "ann", "s"), {}
        for values, removed in changes:
            await sessions.append(session, change(values, removed))
            expected = {k: v for k, v in (expected | values).items() if k not in removed}
        loaded = await sessions.get("app", "ann", "s")
        assert loaded.state == replay(loaded) == session.state == expected

    async def in_store(changes):
        async with open_store(location_or_none) as store:
            await check(store.sessions, changes)

    @settings(derandomize=True, deadline=None, max_examples=20)
    @given(CHANGES)
    def holds(changes):
        if location_or_none is None:
            trio.run(check, InMemorySessionService(), changes)
        else:
            trio.run(in_store, changes)

    holds()
