"""One attempt at one run, as its own code sees it."""

from contextvars import ContextVar
from datetime import datetime
from typing import Any

import attrs
import trio

from ..agents.approver import WEEK, current_approver, current_call, refusal_of
from ..agents.questions import note_asking, record_question
from ..agents.turn import as_event
from ..errors import AmbientError, Suspend, advise_retry
from ..events import Event, TriggerEvent
from ..queue.approvals import APPROVED, OPEN
from ..queue.interface import Backlog, Due
from ..queue.states import RunState
from ..worker.intake import Intake
from ..worker.job import Job
from .follow_ups import FollowUpIds
from .handle import RunHandle
from .outputs import Outputs, RunOutput
from .submission import submitted_run


@attrs.frozen(eq=False)
class Host:
    """What all the runs of one running ambient agent share."""

    name: str
    owner: object  # the ambient agent
    queue: str  # the queue's name, which may differ
    backlog: Backlog
    outputs: Outputs
    follow_ups: Intake


class Run:
    """What ``current_run()`` gives. ``attempt`` counts from 1."""

    __slots__ = (
        "_has_emitted",
        "_host",
        "_job",
        "_output",
        "_starts_over",
        "_text",
        "attempt",
    )

    def __init__(self, job: Job, host: Host) -> None:
        self._job = job
        self._host = host
        self._output: Any = None
        self._text: Any = None
        self._has_emitted = False
        self._starts_over = False  # see `FollowUpIds`
        self.attempt = job.attempt

    @property
    def id(self) -> str:
        """The same for every attempt. It is also the invocation id of the run's events."""
        return self._job.run.id

    @property
    def trigger(self) -> TriggerEvent:
        """In a batch, the newest."""
        return self._job.run.triggers[-1]

    @property
    def triggers(self) -> tuple[TriggerEvent, ...]:
        """In order of arrival. Without a ``Batch`` there is one."""
        return self._job.run.triggers

    @property
    def key(self) -> str | None:
        return self._job.run.key

    @property
    def tenant(self) -> str | None:
        return self._job.run.tenant

    async def emit(self, item: Event | str) -> None:
        """Send an event to the outputs, and to no session. If cancelled, it was not sent."""
        event = item
        if not isinstance(event, Event) or not (event.author and event.invocation_id):
            event = as_event(item, self._host.name, self.id, None)
        if not event.partial:
            self._note_answer(event)
        if self._host.outputs.wanted:
            await self._host.outputs.send(
                RunOutput(self.trigger, event, None, self.attempt, None, self.id)
            )
        elif self._has_emitted:
            await trio.lowlevel.checkpoint()
        else:
            self._has_emitted = True  # most runs emit once, and need not yield for that
            await trio.lowlevel.checkpoint_if_cancelled()

    async def submit(
        self,
        payload: Any,
        *,
        id: str | None = None,
        delay: float | None = None,
        at: datetime | None = None,
        priority: float | None = None,
    ) -> RunHandle:
        """Queue a follow-up for this run's own ambient agent, as ``AmbientAgent.submit`` does.

        It never waits for room. If cancelled, the follow-up was not queued; with a store it may
        have been, and its id absorbs the next attempt's.
        """
        if id is None:
            id = self._next_follow_up_id(self._host.queue, payload)
        return await self._host.follow_ups.submit(*submitted_run(payload, id, delay, at, priority))

    async def ask(self, question: Any, *, timeout: float = WEEK) -> Any:
        """Ask a person, and give their answer. The run is suspended meanwhile.

        The code that asks then runs again from its start, and this call gives the recorded answer.
        Raises ``approval.rejected`` or ``approval.expired``. If cancelled, the question may be
        open, and the next attempt finds it.
        """
        approver = current_approver.get()
        assert approver is not None
        place = self._next_follow_up_id("?", question)
        await note_asking(True)
        try:
            approval, seconds = await approver.request(place, timeout=timeout, question=question)
            await record_question(approval)
        except Exception:
            await note_asking(False)
            raise
        if approval.status == OPEN:
            raise Suspend(seconds)
        await note_asking(False)
        if approval.status != APPROVED:
            # Another attempt would only be given the same decision.
            raise advise_retry(
                AmbientError(f"approval.{approval.status}", refusal_of(approval)), permanent=True
            )
        return approval.answer

    def _next_follow_up_id(self, queue: str, payload: object) -> str:
        job = self._job
        if job.follow_up_ids is None:
            job.follow_up_ids = FollowUpIds(job.run, job.task if self._starts_over else None)
        return job.follow_up_ids.next(queue + current_call.get(), payload)

    def _note_answer(self, event: Event) -> None:
        if event.output is None:
            if event.is_final_response and not event.error_code and (text := event.content_text()):
                self._text = text
        elif event.node_info is not None and "/" in event.node_info.path:
            self._text = event.output  # a sub-agent's output is only a fallback for the answer
        else:
            self._output = event.output

    def _final_answer(self) -> Any:
        """The last output among the emitted events, or else their last final text."""
        return self._text if self._output is None else self._output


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


def running_host() -> Host | None:
    """Whose attempt the calling task is part of, unless that attempt has ended."""
    run = active_run.get()
    return None if run is None or run._job.scope is None else run._host


def submission_to(
    queue: str,
    payload: object,
    id: str | None,
    delay: float | None,
    at: datetime | None,
    priority: float | None,
) -> tuple[RunState, Due]:
    """``submitted_run``, with the default id that a call from inside a run gets."""
    if id is None and running_host() is not None:
        id = current_run()._next_follow_up_id(queue, payload)
    return submitted_run(payload, id, delay, at, priority)
