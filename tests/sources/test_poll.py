import itertools
from datetime import UTC, datetime, timedelta

import pytest
import trio

from tests.harness import until
from tests.queues import serving
from trio_ambient import AmbientAgent, FailRun, PollSource, TriggerEvent, open_store
from trio_ambient.testing import check_event_source, sweep_cancellation

from .helpers import SharedCursor, Storage, collecting


class Feed:
    """Newest first. The cursor is the number of items that were seen."""

    def __init__(self, *items):
        self.items, self.cursors, self.times = list(items), [], []

    async def __call__(self, seen):
        self.cursors.append(seen)
        self.times.append(trio.current_time())
        return self.items[seen or 0 :][::-1], len(self.items)


async def poll_for(seconds, source, **options):
    async with collecting(source, **options) as got:
        await trio.sleep(seconds)
    return got


def test_the_source_contract():
    async def fetch(count):
        await trio.sleep(1)
        return ["item"], (count or 0) + 1

    for make_cursor in (lambda: None, SharedCursor):
        report = check_event_source(
            lambda make=make_cursor: PollSource("feed", fetch, every=5, cursor=make()),
            autojump=True,
        )
        assert report.points > 20


def test_a_cancel_at_any_step_loses_nothing_and_a_repeat_has_the_same_id():
    async def scenario(cancellable):
        feed, storage = Feed("a", "b", "a"), Storage()

        def make():
            source = PollSource("feed", feed, every=5)
            source.use_store(storage)
            return source

        triggers = []

        async def deliver(trigger, *, commit):
            await trio.lowlevel.checkpoint()
            triggers.append(trigger)

        with cancellable, trio.move_on_after(1):
            await make().run(deliver)
        feed.items += ["c", "a"]
        with trio.move_on_after(1):
            await make().run(deliver)
        assert sorted({each.id: each.payload for each in triggers}.values()) == list("aaabc")

    assert sweep_cancellation(scenario, autojump=True).points > 20


async def test_it_polls_at_once_and_then_at_each_interval(autojump_clock):
    feed = Feed("a", "b")
    source = PollSource("feed", feed, every=60)
    async with collecting(source) as got:
        await trio.sleep(30)
        feed.items.append(own := TriggerEvent("other", "c", id="mine"))
        await trio.sleep(100)
    assert (feed.cursors, feed.times) == ([None, 2, 3], [0, 60, 120])
    assert [(each.source, each.payload) for each in got.triggers[:2]] == [
        ("feed", "b"),
        ("feed", "a"),
    ]
    assert got.triggers[2:] == [own]
    assert source.cursor is None
    assert (await poll_for(1, source)).triggers == []  # a second run carries on


async def test_the_cursor_moves_only_once_all_are_accepted(autojump_clock):
    cursor = SharedCursor()
    async with collecting(PollSource("feed", Feed(1, 2), every=9, cursor=cursor), room=1) as got:
        await trio.sleep(1)
        assert cursor.value is None
        got.room = 2
        await trio.sleep(60)
    assert (cursor.value, cursor.writes) == (2, 1)


async def test_a_subscriber_that_leaves_early_loses_nothing(autojump_clock):
    source = PollSource("feed", Feed(1, 2, 3), every=9, cursor=SharedCursor())
    async with source.subscribe() as triggers:
        await triggers.receive()
        await trio.sleep(1)
    assert source.cursor.value is None


async def test_a_drain_waits_for_the_cursor_of_an_accepted_poll(autojump_clock):
    class SlowCursor(SharedCursor):
        async def write(self, value):
            await trio.sleep(0.5)
            await super().write(value)

    async def handler(trigger, agent):
        ambient.request_drain(10)

    source = PollSource("feed", Feed("a"), every=9, cursor=SlowCursor())
    await (ambient := AmbientAgent(None, source, handler=handler)).run()
    assert source.cursor.value == 1


async def test_a_cursor_that_returns_to_an_old_value_gives_new_ids(autojump_clock):
    statuses, storage, ids = itertools.cycle(["up", "down"]), Storage(), []

    async def fetch(last):
        return [status := next(statuses)], status

    for _ in range(4):  # as if restarted
        source = PollSource("status", fetch, every=1)
        source.use_store(storage)
        ids += (await poll_for(2.5, source)).ids
    assert len(set(ids)) == len(ids) == 12


@pytest.mark.parametrize("cursor", [None, "fixed"])
async def test_with_a_cursor_that_stands_still_every_poll_is_news(cursor, autojump_clock):
    async def fetch(_):
        return ["disk full"], cursor

    assert len(set((await poll_for(3.5, PollSource("disk", fetch, every=1))).ids)) == 4


async def test_a_cursor_that_fetch_changes_in_place_is_not_saved_early(autojump_clock):
    async def fetch(seen):
        if seen is None:
            return [], []
        new = [] if seen else ["a"]
        seen += new
        return new, seen

    source = PollSource("feed", fetch, every=1)
    await poll_for(2, source, room=0)
    assert (await poll_for(5, source)).payloads == ["a"]


async def test_failures_back_off_up_to_a_bound_and_a_success_resets_that(autojump_clock, caplog):
    times = []

    async def fetch(cursor):
        times.append(trio.current_time())
        if len(times) != 6:
            raise ExceptionGroup("nested", [OSError("no route")])
        return ["a"], 1

    got = await poll_for(1300, PollSource("feed", fetch, every=60))
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    for wait, least in zip(waits[:7], [60, 120, 240, 300, 300, 60, 60], strict=True):
        assert least - 0.001 <= wait <= least * 1.1
    assert got.payloads == ["a"]
    assert "'feed' failed" in caplog.text and "OSError: no route" in caplog.text


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        (None, "must return (items, new_cursor)"),
        (["a", "b"], "must return (items, new_cursor)"),
        (({"a": 1}, 1), "with the items in a list"),
        ((["a"], datetime.now(UTC)), "must be a JSON value"),
        ("hang", "took more than 3 s"),
    ],
)
async def test_a_bad_fetch_is_named_in_the_log(result, complaint, autojump_clock, caplog):
    results = [(["good"], 1), result]

    async def fetch(cursor):
        if (found := results.pop() if results else ([], 1)) == "hang":
            await trio.sleep_forever()
        return found

    assert (await poll_for(9, PollSource("feed", fetch, every=1, timeout=3))).payloads == ["good"]
    assert complaint in caplog.text


async def test_a_failed_cursor_write_repeats_the_same_ids(autojump_clock):
    class FailsOnce(SharedCursor):
        async def write(self, value):
            self.write = super().write
            raise OSError("disk full")

    got = await poll_for(9, PollSource("feed", Feed("a"), every=1, cursor=FailsOnce()))
    assert len(got.ids) == 2 and len(set(got.ids)) == 1


async def test_one_replica_polls_and_another_carries_on_from_its_cursor(autojump_clock):
    cursor, first, second = SharedCursor(), Feed("a"), Feed("a", "b")
    async with collecting(PollSource("feed", first, every=10, cursor=cursor)):
        await trio.sleep(1)
        async with collecting(PollSource("feed", second, every=10, cursor=cursor)) as got:
            await trio.sleep(20)
            assert (first.cursors, second.cursors) == ([None, 1, 1], [])
            cursor.lose_hold()
            await trio.sleep(15)
            assert (len(first.cursors), second.cursors, got.payloads) == (3, [1, 2], ["b"])
        await trio.sleep(1)
    assert first.cursors[3:] == [2]


def test_a_store_supplies_the_cursor_unless_one_was_given():
    first, second, own = Storage(), Storage(), SharedCursor()
    plain, given = PollSource("a", Feed(), every=1), PollSource("b", Feed(), every=1, cursor=own)
    for storage in (first, second):
        plain.use_store(storage)
        given.use_store(storage)
        assert plain.cursor is storage.cursor("a")
        assert given.cursor is own


@pytest.mark.parametrize(
    "mistake",
    [{"name": ""}, {"fetch": None}, {"every": 0}, {"every": float("nan")}, {"cursor": 5}],
    ids=str,
)
def test_a_bad_argument_is_named(mistake):
    with pytest.raises((TypeError, ValueError), match=next(iter(mistake))):
        PollSource(**{"name": "feed", "fetch": Feed(), "every": 1} | mistake)


async def test_a_value_that_returns_after_many_others_is_news(autojump_clock):
    readings = [*range(120), 5, 6]

    async def fetch(last):
        return ([readings[0]], readings.pop(0)) if readings else ([], last)

    assert len(set((await poll_for(200, PollSource("gauge", fetch, every=1))).ids)) == 122


async def test_an_item_that_failed_for_good_is_one_dead_letter(location_or_none):
    polls, calls = [], []

    async def fetch(cursor):
        polls.append(cursor)
        return [TriggerEvent("feed", "bad", id="1")], None

    async def handle(trigger):
        calls.append(trigger.payload)
        raise FailRun("never again", retry=False)

    source = PollSource("feed", fetch, every=0.005)
    async with serving(AmbientAgent.from_handler(handle, source, store=location_or_none)):
        await until(lambda: calls)
        polls.clear()
        await until(lambda: len(polls) > 10)
    assert calls == ["bad"]


async def test_an_id_is_forgotten_only_a_week_after_it_was_last_seen(autojump_clock, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 2e9 + trio.current_time())
    day = 86_400

    async def fetch(cursor):
        today = round(trio.current_time() / day)
        listed = {"always": True, "flickers": today % 5 == 0, "returns": today % 20 == 0}
        return [TriggerEvent("feed", id, id=id) for id in listed if listed[id]], None

    got = await poll_for(30 * day, PollSource("feed", fetch, every=day))
    assert got.ids == ["always", "flickers", "returns", "returns"]


async def test_rows_with_dates_keep_their_ids_when_a_poll_is_repeated(autojump_clock):
    rows = [{"paid": datetime(2030, 1, day, tzinfo=UTC)} for day in (1, 2)]
    source = PollSource("rows", Feed(*rows), every=60)
    interrupted, whole = await poll_for(1, source, room=1), await poll_for(1, source)
    assert interrupted.ids == whole.ids[:1] and len(set(whole.ids)) == 2


async def test_a_hold_that_was_taken_while_the_clock_was_a_year_ahead_runs_out(location):
    def ahead():
        return datetime.now(UTC) + timedelta(days=365)

    async with open_store(location, clock=ahead) as wrong, open_store(location) as right:
        async with wrong.cursor("feed", lease=600).hold():  # as a killed process leaves it
            source = PollSource("feed", Feed("a"), every=60, cursor=right.cursor("feed"))
            async with collecting(source) as got:
                await until(lambda: got.payloads == ["a"])
