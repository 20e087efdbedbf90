"""One attempt at one run, as its own code sees it."""

from collections.abc import Sequence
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
from ..queue.interface import Attempt, Due, Queue, Sender
from ..queue.states import RunState
from .follow_ups import FollowUpIds
from .handle import RunHandle
from .intake import Intake, checked_due, submitted_run
from .outputs import Outputs, RunOutput


@attrs.frozen(eq=False)
class Host:
    """What all the runs of one running ambient agent share."""

    name: str
    owner: object  # the ambient agent
    queue: Queue
    outputs: Outputs
    follow_ups: Intake


class Run:
    """What ``current_run()`` gives. ``attempt`` counts from 1."""

    # Defaults, so that making a run sets only what differs.
    _output: Any = None
    _text: Any = None
    _follow_up_ids: FollowUpIds | None = None
    _task_that_starts_over: trio.lowlevel.Task | None = None  # see `FollowUpIds`

    def __init__(self, attempt: Attempt, host: Host) -> None:
        self._attempt = attempt
        self._host = host
        self.attempt = attempt.number

    @property
    def id(self) -> str:
        """The same for every attempt. It is also the invocation id of the run's events."""
        return self._attempt.run.id

    @property
    def trigger(self) -> TriggerEvent:
        """In a batch, the newest."""
        return self._attempt.run.triggers[-1]

    @property
    def triggers(self) -> tuple[TriggerEvent, ...]:
        """In order of arrival. Without a ``Batch`` there is one."""
        return self._attempt.run.triggers

    @property
    def key(self) -> str | None:
        return self._attempt.run.key

    @property
    def tenant(self) -> str | None:
        return self._attempt.run.tenant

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
        else:
            await trio.lowlevel.checkpoint()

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
        due = checked_due(delay, at)
        id = self._next_follow_up_id(self._host.queue.name, payload) if id is None else id
        return await self._host.follow_ups.put(submitted_run(payload, id, priority), due)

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
        if self._follow_up_ids is None:
            self._follow_up_ids = FollowUpIds(self._attempt.run, self._task_that_starts_over)
        return self._follow_up_ids.next(queue + current_call.get(), payload)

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


def run_under_way() -> Run | None:
    """The run that the calling task is part of, unless its attempt has ended."""
    run = active_run.get()
    return None if run is None or run._attempt.outcome is not None else run


def run_to_submit(queue: str, priority: float | None, payload: object, id: object) -> RunState:
    """Inside a run, ``id`` defaults to one that the next attempt will give again."""
    if id is None and (run := run_under_way()) is not None:
        id = run._next_follow_up_id(queue, payload)
    return submitted_run(payload, id, priority)


async def put_unclassified(queue: Queue, runs: Sequence[RunState], due: Due) -> list[RunHandle]:
    """``Intake.put_some``, for a queue that has no worker in this process."""
    await trio.lowlevel.checkpoint_if_cancelled()
    caller = run_under_way()
    sender = Sender(is_own_run=caller is not None and caller._host.queue.name == queue.name)
    return [RunHandle(queue, each) for each in await queue.put(runs, sender, due)]
