"""How triggers become runs: ``deliver`` and ``submit``, through the filter and into a queue."""

import math
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import islice, takewhile

import attrs
import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint, checkpoint_if_cancelled

from ..causes import CAUSE_HEADER, current_cause
from ..errors import AmbientError, IntakeClosed
from ..events import TriggerEvent
from ..queue.classifier import checked_priority
from ..queue.interface import NOW, Commit, Consumer, ConsumerTerms, Due, Queue, Sender
from ..queue.payloads import with_own_payload
from ..queue.signals import SignalState
from ..queue.states import SMALLEST, SUBMITTED, RunState, new_run
from ..values import in_seconds_if_any
from .handle import NO_TERMS, FilteredOut, HandleTerms, RunHandle

MAX_AT_ONCE = 256
"""How many triggers go into a queue between two checkpoints, or in one commit."""

_SIGNAL_RETRY_SECONDS = 1.0


class Intake:
    """The way into a running worker's queue, for one source or one kind of caller of ``submit``.

    It is what a source gets as ``deliver``. Each call is a checkpoint in Trio's usual two halves:
    a check for cancellation before the run is accepted, and a turn for other tasks after it.
    """

    def __init__(
        self,
        queue: Queue,
        consumer: Consumer,
        terms: ConsumerTerms,
        sender: Sender,
        rerun_failed: bool = False,
        *,
        handle_terms: HandleTerms = NO_TERMS,
        refuses_misfits: bool = False,
        has_new_payloads: bool = False,
    ) -> None:
        self.sender = sender
        self._queue = queue
        self._consumer = consumer
        self._classify: Callable[[RunState], bool] | None = None
        if terms.classifier.is_needed:
            classify = terms.classifier.classify
            self._classify = (lambda run: classify(run, True)) if refuses_misfits else classify
        self.tenant_of = terms.classifier.tenant_of
        self._terms = handle_terms
        # A store's copy is its JSON.
        self._copies = not (queue.durable or has_new_payloads)
        self._counters = terms.counters
        self._rerun_failed = rerun_failed
        self._commits = 0
        self._flushers = trio.lowlevel.ParkingLot()

    async def __call__(self, trigger: TriggerEvent, *, commit: Commit | None = None) -> RunHandle:
        if not isinstance(trigger, TriggerEvent):
            raise TypeError(f"deliver takes a TriggerEvent, not {type(trigger).__name__}")
        run = new_run(trigger, self._rerun_failed)
        return await (self.put(run) if commit is None else self._put_and_commit(run, commit))

    async def put(self, run: RunState, due: Due = NOW) -> RunHandle:
        await checkpoint_if_cancelled()
        if self.sender.closed:
            raise IntakeClosed
        if self._copies and run.bytes > SMALLEST:
            _copy_payload(run)
        if self._classify is not None and not self._classify(run):
            if run.signal is not None:
                return await self._send_as_signal(run, run.signal)
            handle = self._filter_out(run)
        elif (accepted := self._consumer.put_nowait(run, self.sender, due)) is not None:
            handle = RunHandle(self._queue, accepted, self._terms)
        else:
            [accepted] = await self._consumer.put([run], self.sender, due)
            return RunHandle(self._queue, accepted, self._terms)
        await cancel_shielded_checkpoint()
        return handle

    @property
    def room(self) -> int:
        """About how many triggers can be delivered now without waiting for room."""
        return 0 if self.sender.closed else min(self._consumer.room, MAX_AT_ONCE)

    async def deliver_some(self, triggers: Iterable[TriggerEvent]) -> int:
        """Deliver the first trigger, and as many of the rest as then fit. Returns how many."""
        runs = [new_run(trigger, self._rerun_failed) for trigger in triggers]
        return len(await self.put_some(runs, NOW))

    async def put_some(self, runs: Sequence[RunState], due: Due) -> list[RunHandle]:
        """The handles of the first run, and of as many of the rest as then fit."""
        await checkpoint_if_cancelled()
        if self.sender.closed:
            raise IntakeClosed
        runs = runs[: max(self.room, 1)]
        for run in runs if self._copies else ():
            if run.bytes > SMALLEST:
                _copy_payload(run)
        kept = runs if self._classify is None else list(filter(self._classify, runs))
        if len(kept) < len(runs):
            # A signal goes by itself, and after the runs that came before it.
            if runs[0].signal is not None:
                return [await self._send_as_signal(runs[0], runs[0].signal)]
            runs = list(takewhile(lambda run: run.signal is None, runs))
            kept = [run for run in kept if run in runs]
        if not kept:
            await cancel_shielded_checkpoint()
        found = await self._consumer.put(kept, self.sender, due) if kept else ()
        if len(kept) == len(runs):
            return [RunHandle(self._queue, each, self._terms) for each in found]
        accepted = dict(zip(kept, found, strict=False))
        done = runs if len(found) == len(kept) else runs[: runs.index(kept[len(found)])]
        return [
            RunHandle(self._queue, accepted[run], self._terms)
            if run in accepted
            else self._filter_out(run)
            for run in done
        ]

    async def flush(self) -> None:
        """Wait for deliveries that are recording progress: to stop one now could lose it."""
        while self._commits:
            await self._flushers.park()

    async def _send_as_signal(self, run: RunState, signal: SignalState) -> RunHandle:
        with self.sender.waiting():
            while True:
                try:
                    await self._queue.put_signal(signal)
                except AmbientError as error:
                    may_pass = error.code in ("agent.ambient.queue_full", "store.unavailable")
                    if not may_pass or self.sender.can_refuse or self.sender.closed:
                        raise
                    await trio.sleep(_SIGNAL_RETRY_SECONDS)
                else:
                    return FilteredOut(self._queue, run)

    def _filter_out(self, run: RunState) -> RunHandle:
        self._counters.count_filtered(run)
        return FilteredOut(self._queue, run)

    async def _put_and_commit(self, run: RunState, commit: Commit) -> RunHandle:
        await checkpoint()
        if self.sender.closed:
            raise IntakeClosed
        if self._copies:
            _copy_payload(run)
        if self._classify is not None and not self._classify(run):
            signal = run.signal
            handle = await self._send_as_signal(run, signal) if signal else self._filter_out(run)
            await commit()
            return handle
        self._commits += 1
        try:
            accepted = await self._consumer.put_and_commit(run, self.sender, commit)
            return RunHandle(self._queue, accepted, self._terms)
        finally:
            self._commits -= 1
            self._flushers.unpark_all()


def _copy_payload(run: RunState) -> None:
    run.triggers = (with_own_payload(run.triggers[0]),)


def submitted_run(payload: object, id: object, priority: float | timedelta | None) -> RunState:
    headers = {} if (cause := current_cause()) is None else {CAUSE_HEADER: cause}
    if id is None:
        trigger = TriggerEvent(SUBMITTED, payload, headers=headers)
    else:
        trigger = TriggerEvent(SUBMITTED, payload, id=str(id), headers=headers)
    run = new_run(trigger, False)  # a repeated id always leads to the first run, even a dead one
    if priority is not None:
        run.head_start = checked_priority(priority)
    return run


def child_run(payload: object) -> RunState:
    run = submitted_run(payload, None, None)
    run.triggers = (attrs.evolve(run.triggers[0], id=run.id),)
    return run


def checked_due(delay: float | timedelta | None, at: datetime | None) -> Due:
    if delay is None and at is None:
        return NOW
    delay = in_seconds_if_any(delay)
    if delay is not None and at is not None:
        raise ValueError("pass `delay` or `at`, not both")
    if delay is not None and not (isinstance(delay, int | float) and 0 <= delay < math.inf):
        raise ValueError(f"delay is a number of seconds, 0 or more, not {delay!r}")
    if at is not None and not (isinstance(at, datetime) and at.utcoffset() is not None):
        raise ValueError(f"at must be a datetime with a time zone, not {at!r}")
    return Due(delay or None, at) if delay or at else NOW


async def put_all(
    put_some: Callable[[Sequence[RunState], Due], Awaitable[Sequence[RunHandle]]],
    payloads: Iterable[object],
    ids: Iterable[object] | None,
    due: Due,
    make_run: Callable[[object, object], RunState],
) -> list[RunHandle]:
    """The loop of ``submit_many``. Runs are made only a little ahead of the queue."""
    if isinstance(payloads, str | bytes | Mapping):
        raise TypeError(f"payloads is a list of payloads, not one {type(payloads).__name__}")
    payloads = list(payloads)
    ids = [None] * len(payloads) if ids is None else list(ids)
    if len(ids) != len(payloads):
        raise ValueError(f"there are {len(payloads)} payloads, but {len(ids)} ids")
    if not payloads:
        await checkpoint()
    unmade = map(make_run, payloads, ids)
    handles: list[RunHandle] = []
    ahead: list[RunState] = []
    while len(handles) < len(payloads):
        ahead += islice(unmade, MAX_AT_ONCE - len(ahead))
        handles += (accepted := await put_some(ahead, due))
        ahead = ahead[len(accepted) :]
    return handles
