"""Gives a trigger to a user's function."""

from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import Any

from ..agents.driver import drive
from ..events import Event
from ..run.run import Run
from .job import Job

Work = Callable[[Job, Run], Awaitable[object]]
"""Does one attempt, and returns its result."""


def handler_work(handler: Callable[..., Any], extra: tuple[object, ...], batched: bool) -> Work:
    """Calls ``handler(trigger, *extra)``, or gives it all the triggers of a batch."""

    async def work(job: Job, run: Run) -> object:
        run._starts_over = True
        triggers = job.run.triggers
        called = handler(triggers if batched else triggers[-1], *extra)
        if not isinstance(called, (CoroutineType, Awaitable)):  # the first is only a faster test
            await drive(called, run.emit)
            return run._final_answer()
        value = await called
        if value is None or not isinstance(value, (str, Event)):
            return value
        await run.emit(value)
        if isinstance(value, str):
            return value
        return value.content_text() or None if value.output is None else value.output

    return work
