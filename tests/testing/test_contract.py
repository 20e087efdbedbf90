import pytest
import trio

from trio_ambient import EventSource, IntakeClosed, TriggerEvent
from trio_ambient.testing import SweepFailure, check_event_source

from . import sources


def source_running(body, name="custom"):
    class Custom(EventSource):
        async def run(self, deliver, *, task_status=trio.TASK_STATUS_IGNORED):
            await body(self, deliver, task_status)

    Custom.name = name
    return Custom


def test_a_sound_source_passes():
    assert check_event_source(sources.Sound).points > 10


def test_a_source_that_ends_by_itself_passes():
    async def body(source, deliver, task_status):
        task_status.started()
        await deliver(TriggerEvent(source.name, 1))

    assert check_event_source(source_running(body)).points > 5


async def never_starts(source, deliver, task_status):
    await trio.lowlevel.checkpoint()


async def delivers_first(source, deliver, task_status):
    await deliver(TriggerEvent(source.name, 1))
    task_status.started()


async def starts_twice(source, deliver, task_status):
    task_status.started()
    task_status.started()


async def delivers_nothing(source, deliver, task_status):
    task_status.started()


async def delivers_a_payload(source, deliver, task_status):
    task_status.started()
    await deliver({"a": 1})


async def delivers_a_number_as_id(source, deliver, task_status):
    task_status.started()
    await deliver(TriggerEvent(source.name, 1, id=7))


async def fails_when_refused(source, deliver, task_status):
    task_status.started()
    try:
        while True:
            await deliver(TriggerEvent(source.name, 1))
    except IntakeClosed:
        raise RuntimeError("could not deliver") from None


async def runs_only_once(source, deliver, task_status):
    assert not hasattr(source, "used"), "already used"
    source.used = True
    task_status.started()
    await deliver(TriggerEvent(source.name, 1))


@pytest.mark.parametrize(
    ("make_source", "message"),
    [
        (source_running(delivers_nothing, name=""), "non-empty `name`"),
        (source_running(never_starts), "must call `task_status.started"),
        (source_running(delivers_first), "must come before `deliver`"),
        (source_running(starts_twice), "only once"),
        (source_running(delivers_nothing), "without delivering"),
        (source_running(delivers_a_payload), "not a TriggerEvent"),
        (source_running(delivers_a_number_as_id), "an id is a non-empty str"),
        (source_running(fails_when_refused), "could not deliver"),
        (source_running(runs_only_once), "already used"),
        (sources.LeaksSocket, "leaked descriptor"),
        (sources.SwallowsCancelled, "swallowed Cancelled"),
    ],
)
def test_each_broken_rule_is_named(make_source, message):
    with pytest.raises(SweepFailure, match=message):
        check_event_source(make_source)


def test_a_thread_left_running_is_named():
    stops = []
    with pytest.raises(SweepFailure, match="leaked thread 'poller'"):
        check_event_source(lambda: sources.LeavesThread(stops))
    for stop in stops:
        stop.set()
