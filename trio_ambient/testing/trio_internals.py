"""What the cancellation sweep needs of Trio and cannot get through its public API.

No other module uses Trio's private names, and ``tests/test_trio_internals.py`` checks each of
these. They are looked up only when called, so that a change in Trio cannot break an import.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio


@contextmanager
def seeded_scheduler(seed: int) -> Iterator[None]:
    """Make the order of runnable tasks depend on ``seed`` alone, as Trio does for Hypothesis."""
    scheduler: Any = trio._core._run
    was_deterministic, state = scheduler._ALLOW_DETERMINISTIC_SCHEDULING, scheduler._r.getstate()
    scheduler._ALLOW_DETERMINISTIC_SCHEDULING = True
    scheduler._r.seed(seed)
    try:
        yield
    finally:
        scheduler._ALLOW_DETERMINISTIC_SCHEDULING = was_deterministic
        scheduler._r.setstate(state)


def idle_worker_threads() -> set[threading.Thread]:
    """Trio keeps a finished worker for ten seconds, in case there is more to do."""
    cache = trio._core._thread_cache.THREAD_CACHE
    return {worker._thread for worker in list(cache._idle_workers)}


def error_about_to_be_raised_in(task: trio.lowlevel.Task) -> BaseException | None:
    return getattr(task._next_send, "error", None)


def call_if_next_step_returns(task: trio.lowlevel.Task, callback: Callable[[], None]) -> None:
    """An instrument is told that a task ended, but not whether it returned or raised."""
    step: Any = task._next_send_fn

    def watched_step(value: Any) -> Any:
        try:
            return step(value)
        except StopIteration:
            callback()
            raise

    task._next_send_fn = watched_step
