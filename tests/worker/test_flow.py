"""The exact timing of flow control, on a mock clock."""

import logging

import pytest
import trio

from tests.harness import Script, first_letter, running
from trio_ambient import Retry, Throttle, WhenBusy


async def play(script, arrivals, **options):
    """Send each payload at its time, and give back when each attempt started."""
    async with running(script, **options) as ambient:
        for time, payload in arrivals:
            await trio.sleep_until(time)
            await ambient.send(payload)
        await trio.sleep(10_000)
    return list(zip(script.times, script.started, strict=True))


@pytest.mark.parametrize("when_busy", list(WhenBusy))
async def test_an_endless_burst_runs_at_its_longest_wait(autojump_clock, when_busy):
    arrivals = [(n * 3, n) for n in range(6)]
    options = {"debounce": 4, "max_debounce": 10, "when_busy": when_busy}
    assert await play(Script(), arrivals, **options) == [(10, 3), (19, 5)]


async def test_the_longest_wait_is_ten_quiet_periods_by_default(autojump_clock):
    starts = await play(Script(), [(n * 3, n) for n in range(15)], debounce=4)
    assert starts == [(40, 13), (46, 14)]


async def test_separate_bursts_queue_behind_a_long_run(autojump_clock):
    arrivals = [(0, "a1"), (2, "a2"), (2.5, "a3"), (5, "a4")]
    starts = await play(Script(takes=10), arrivals, debounce=1, key=first_letter)
    assert starts == [(1, "a1"), (11, "a3"), (21, "a4")]


async def test_a_drain_overrides_debounce(autojump_clock):
    script = Script()
    async with running(script, debounce=60) as ambient:
        await ambient.send(1, 2)
        await ambient.drain(5)
    assert (script.started, trio.current_time()) == ([2], 0)


async def test_a_burst_needs_no_room_in_a_full_queue(autojump_clock, caplog):
    caplog.set_level(logging.INFO, "trio_ambient")
    starts = await play(Script(), [(0, n) for n in range(500)], debounce=1, max_pending=1)
    assert starts == [(1, 499)]
    assert caplog.text.count("was merged into") == 499


async def test_without_a_key_the_source_is_the_key(autojump_clock):
    starts = await play(Script(takes=2.5), [(n, n) for n in range(7)], when_busy=WhenBusy.SKIP)
    assert starts == [(0, 0), (3, 3), (6, 6)]


async def test_a_key_of_none_is_free_of_all_others(autojump_clock):
    options = {"key": lambda trigger: None, "when_busy": WhenBusy.SKIP}
    assert len(await play(Script(takes=1), [(0, 1), (0, 2)], **options)) == 2


async def test_the_throttle_s_window_slides_and_counts_retries(autojump_clock):
    options = {"throttle": Throttle(2, 10), "retry": Retry(2, initial_delay=0)}
    starts = await play(Script(fail="b"), [(0, "a"), (9, "b"), (11, "c")], **options)
    assert starts == [(0, "a"), (9, "b"), (10, "b"), (19, "c")]


async def test_backoff_grows_to_its_cap(autojump_clock):
    retry = Retry(5, initial_delay=1, multiplier=3, max_delay=10, jitter=0)
    starts = await play(Script(fail="a"), [(0, "a")], retry=retry)
    assert [time for time, _ in starts] == [0, 1, 4, 13, 23]


def test_jitter_only_lengthens():
    delays = {Retry(2, 10, jitter=0.5).delay_after(1, KeyError()) for _ in range(50)}
    assert len(delays) > 1
    assert all(10 <= delay <= 15 for delay in delays)
    assert Retry(10**6).delay_after(10**5, KeyError()) == 300


@pytest.mark.parametrize(
    ("on", "attempts"),
    [
        (ValueError, 2),
        ((OSError, KeyError), 1),
        (lambda e: "do a" in str(e), 2),
        (lambda e: 1 / 0, 1),
    ],
)
async def test_a_retry_chooses_its_errors(autojump_clock, on, attempts):
    assert len(await play(Script(fail="a"), [(0, "a")], retry=Retry(2, on=on))) == attempts


async def test_a_timeout_is_retried(autojump_clock):
    starts = await play(Script(hold="a"), [(0, "a")], timeout=5, retry=Retry(2, jitter=0))
    assert starts == [(0, "a"), (6, "a")]


def test_a_list_of_errors_is_refused():
    with pytest.raises(TypeError, match="tuple"):
        Retry(2, on=[OSError, KeyError])
