"""One attempt at one trigger, as its own code sees it."""

from contextvars import ContextVar

from ..agents.context import as_event
from ..errors import AmbientError
from ..events import Event, TriggerEvent
from .job import Job, invocation_id
from .outputs import Outputs, RunOutput


class Run:
    """What ``current_run()`` gives. ``attempt`` counts from 1."""

    __slots__ = ("_author", "_job", "_outputs", "attempt")

    def __init__(self, job: Job, outputs: Outputs, author: str) -> None:
        self._job = job
        self._outputs = outputs
        self._author = author
        self.attempt = job.attempt

    @property
    def trigger(self) -> TriggerEvent:
        return self._job.trigger

    @property
    def key(self) -> str | None:
        return self._job.key

    async def emit(self, item: Event | str) -> None:
        """Send an event to the outputs, and to no session. If cancelled, it was not sent."""
        event = item
        if not isinstance(event, Event) or not (event.author and event.invocation_id):
            event = as_event(item, self._author, invocation_id(self.trigger), None)
        await self._outputs.send(RunOutput(self.trigger, event, None, self.attempt))


active_run: ContextVar[Run | None] = ContextVar("active_run", default=None)


def current_run() -> Run:
    """The run that the calling handler, invoker, agent or tool is part of."""
    run = active_run.get()
    if run is None:
        raise AmbientError("agent.ambient.no_current_run", "current_run() was called outside a run")
    return run


def current_job() -> Job | None:
    run = active_run.get()
    return None if run is None else run._job
