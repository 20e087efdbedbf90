"""One attempt at one run, as its own code sees it."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any, TypeVar, TypeVarTuple

import trio

from .._nursery import leaves
from ..errors import AmbientError
from ..events import Event, TriggerEvent
from ..events.event import as_event
from ..queue.interface import Attempt
from ..queue.journal import Question
from ..queue.payloads import BadPayload, as_kind, with_own_payload
from ..queue.records import RunRecord
from ..queue.states import LEASE_LOST, SHUTDOWN, UNLOADED
from . import asking, children, follow_ups, signals, steps, waits
from .calls import Replay
from .defaults import keep_defaults
from .events import offer
from .fields import EarlierContents, Fields
from .handle import RunHandle, on_terms
from .host import Host
from .intake import checked_due
from .journal import Journal
from .outputs import RunOutput
from .parts import Activity, Part, active_run, current_part, undo_search
from .retry import Retry
from .undo import UndoSearch

T = TypeVar("T")
Args = TypeVarTuple("Args")


class Run:
    """What ``current_run()`` gives. ``attempt`` counts from 1.

    A run that stops and starts again runs its code from the top. ``step``, ``sleep``, ``wait_for``,
    ``call`` and ``map`` then give what they gave before. Each is found by its ``name``, which one
    task may use again and two may not. If one is cancelled, a replay waits for that cancel too.
    """

    # Defaults, so that making a run sets only what differs. The rest is made on first use.
    _output: Any = None
    _text: Any = None
    _timeout: trio.CancelScope | None = None
    _inner_scope: trio.CancelScope | None = None  # inside the timeout and the wrappers
    _fault: AmbientError | None = None
    _search: UndoSearch | None = None  # set in the attempt that undoes its steps

    def __init__(self, attempt: Attempt, host: Host, task: trio.lowlevel.Task) -> None:
        self._attempt = attempt
        self._host = host
        self._task = task
        self._triggers = attempt.run.triggers  # until `_read_payloads`
        self.attempt = attempt.number

    @property
    def id(self) -> str:
        """The same for every attempt. It is also the invocation id of the run's events."""
        return self._attempt.run.id

    @property
    def trigger(self) -> TriggerEvent:
        """In a batch, the newest."""
        return self._triggers[-1]

    @property
    def triggers(self) -> tuple[TriggerEvent, ...]:
        """In order of arrival. Without a ``Batch`` there is one."""
        return self._triggers

    @property
    def key(self) -> str | None:
        return self._attempt.run.key

    @property
    def tenant(self) -> str | None:
        return self._attempt.run.tenant

    @property
    def step_id(self) -> str:
        """Inside a step, its idempotency key: the same at every try, until the step is undone."""
        if (part := current_part()) is None or part.step_id is None:
            raise AmbientError("run.no_current_step", "step_id was read outside a step")
        return part.step_id

    async def step(
        self,
        name: str,
        fn: Callable[[*Args], Awaitable[T]],
        *args: *Args,
        retry: Retry | None = None,
        timeout: float | timedelta | None = None,
        undo: Callable[[T], Awaitable[object]] | None = None,
        repeatable: bool = True,
    ) -> T:
        """``await fn(*args)``, once. Its result is committed, and a replay is given that.

        An error of ``fn``, or its ``timeout``, is raised as ``StepFailed`` after the ``retry``.
        If the run is cancelled or becomes a dead letter, ``await undo(result)`` is called. A cancel
        waits up to 30 s for a step that has one. A step that was interrupted runs again, unless it
        is not ``repeatable``: then it raises ``StepFailed``.
        """
        options = steps.checked_options(fn, retry, timeout, undo, repeatable)
        result: T = await steps.step(self, name, options, args)
        return result

    async def sleep(self, name: str, duration: float | timedelta | datetime) -> None:
        """Wait for a while, or until a time, holding no slot. A restart does not start it anew."""
        await waits.sleep(self, name, duration)

    async def wait_for(
        self,
        name: str,
        *names: str,
        timeout: float | timedelta | None = None,
        since: datetime | None = None,
    ) -> signals.Signal | None:
        """The oldest signal of these names that this run has not had, or ``None`` at the timeout.

        Signals count from ``since``, or else from when the run, or its root, was accepted.
        If cancelled, the run has not had the signal.
        """
        return await signals.wait_for(self, (name, *names), timeout, since)

    async def call(self, name: str, payload: Any, *, to: object = None) -> Any:
        """Run a child, and give its result. Cancelling cancels the child, wherever it is.

        ``to`` is an ambient agent or a ``StoreQueue`` of the same store: by default, the run's own.
        Raises ``run.dead``, ``run.cancelled`` or ``run.skipped`` if the child does not complete.
        """
        return await children.call(self, name, payload, to)

    async def map(self, name: str, payloads: Iterable[Any], *, to: object = None) -> list[Any]:
        """``call`` for each payload at once, with the results in order.

        If one child does not complete, the rest are cancelled and its error is raised.
        """
        return await children.map_(self, name, payloads, to)

    async def emit(self, item: Event | str) -> None:
        """Send an event to the outputs and to readers of the run's events, and to no session.

        If cancelled, it was not sent to the outputs.
        """
        if not await self._pass_on(item):
            await trio.lowlevel.checkpoint()

    async def _pass_on(self, item: Event | str) -> bool:
        """``emit``, which is a checkpoint only if it has outputs to send to. Says if it had."""
        event = item
        if not isinstance(event, Event) or not (event.author and event.invocation_id):
            event = as_event(item, self._host.name, self.id, None)
        if not event.partial:
            self._note_answer(event)
        if self._is_repeating():
            return False
        offer(self.id, event)
        if is_wanted := self._host.outputs.wanted:
            output = RunOutput(self.trigger, event, None, self.attempt, None, self.id)
            await self._host.outputs.send(output)
        return is_wanted

    async def submit(
        self,
        payload: Any,
        *,
        id: str | None = None,
        delay: float | timedelta | None = None,
        at: datetime | None = None,
        priority: float | timedelta | None = None,
    ) -> RunHandle:
        """Queue a follow-up for this run's own ambient agent, as ``AmbientAgent.submit`` does.

        It never waits for room. If cancelled, the follow-up was not queued; with a store it may
        have been, and its id absorbs the next attempt's.
        """
        due = checked_due(delay, at)
        queue, put_some = self._host.queue, self._host.follow_ups.put_some
        run = follow_ups.run_to_submit(queue.name, priority, payload, id, self._host.payload_type)
        handles = await follow_ups.put_once(queue, put_some, [run], due)
        return on_terms(self._host.handle_terms, handles)[0]

    async def ask(self, question: Any, *, timeout: float | timedelta = asking.WEEK) -> Any:
        """Ask a person, and give their answer. The run holds no slot meanwhile.

        Raises ``approval.rejected`` or ``approval.expired``. If the run's own code cancels this,
        the question is withdrawn.
        """
        return await asking.ask(self, question, timeout)

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self._attempt)

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self._journal.entries.values())

    @cached_property
    def _activity(self) -> Activity:
        return Activity(self._attempt, self._timeout)

    @cached_property
    def _root(self) -> Part:
        root = Part(self._activity, None, "", None)
        root.task = self._task
        return root

    @cached_property
    def _waits(self) -> waits.Waits:
        return waits.Waits(self)

    @cached_property
    def _signals_had(self) -> signals.SignalsHad:
        return signals.SignalsHad(self)

    @cached_property
    def _submitted(self) -> Counter[str]:
        return Counter()

    @cached_property
    def _fields_to_record(self) -> dict[str, Fields]:
        """Of the follow-ups that are on their way to a queue, by their entries' keys."""
        return {}

    @cached_property
    def _earlier_contents(self) -> EarlierContents:
        return EarlierContents(self._journal.entries.values())

    def _digest_as_recorded(
        self, digest: str, fields: Fields | None, next_key: Callable[[str], str]
    ) -> str:
        """That of the first entry with this content which the attempt has yet to come to."""
        if fields is None:
            return digest
        digests = (digest, *self._earlier_contents.digests_like(fields))
        entries = self._journal.entries
        recorded = {each: entries[key] for each in digests if (key := next_key(each)) in entries}
        return min(recorded, key=lambda each: recorded[each].started_at, default=digest)

    def _read_payloads(self) -> None:
        """Get payloads of its own, so that no other attempt sees what this one does to them."""
        if not self._host.queue.durable:
            self._triggers = tuple(map(with_own_payload, self._triggers))
        if (kind := self._host.payload_type) is not Any and self._attempt.error is None:
            try:
                self._triggers = tuple(as_kind(each, kind) for each in self._triggers)
            except BadPayload as error:
                self._attempt.error = error

    async def _keep_generated_defaults(self) -> None:
        """They are committed before any code has seen them."""
        twins = [as_kind(each, self._host.payload_type) for each in self._attempt.run.triggers]
        payloads = ([each.payload for each in triggers] for triggers in (self._triggers, twins))
        if keep_defaults(self._journal, "payload", *payloads):
            await self._journal.commit()()

    async def _load_journal(self) -> None:
        self._journal.absorb(await self._attempt.consumer.news(self._attempt, Question(None)))

    async def _wait_for_end(self, handle: RunHandle) -> RunRecord:
        return await follow_ups.wait_for_end(self, handle)

    def _is_being_put_back(self) -> bool:
        """Whether it has been cancelled only to go on later, or elsewhere."""
        return self._host.is_stopping or self._attempt.stopped in (UNLOADED, LEASE_LOST, SHUTDOWN)

    def _own_cancel_in(self, error: BaseException) -> trio.Cancelled | None:
        """One that came from its own code, and not from above the attempt."""
        is_stopped = self._host.is_stopping or self._attempt.scope.cancel_called
        if is_stopped or self._search is not None:
            return None
        return next((each for each in leaves(error) if isinstance(each, trio.Cancelled)), None)

    def _own_deadline(self) -> float:
        """The nearest that the run's own code has set around the caller."""
        if abs(deadline := trio.current_effective_deadline()) == math.inf:
            return deadline
        scope = self._inner_scope or self._attempt.scope
        scope.shield = True  # only for this instant: it hides the deadlines further out
        deadline = trio.current_effective_deadline()
        scope.shield = False
        return deadline

    def _is_repeating(self) -> bool:
        """Whether an earlier attempt got past the caller, and so has emitted what it now does."""
        if self._search is not None or not self._attempt.run.has_entries:
            return undo_search() is not None
        part = current_part()
        return part is not None and part.is_alone() and bool(self._replay.line(part.path).unreached)

    def _fail_for_good(self, fault: AmbientError) -> AmbientError:
        """End the attempt with this error, whatever its code catches."""
        if self._search is None:
            self._fault = self._fault or fault
            self._attempt.scope.cancel(fault.message)
        return fault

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


def current_run() -> Run:
    """The run that the calling handler, invoker, agent or tool is part of."""
    run = active_run.get()
    if run is None:
        raise AmbientError("agent.ambient.no_current_run", "current_run() was called outside a run")
    return run
