"""Runs and queues as users see them."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import attrs

from ..errors import AmbientError
from ..events import TriggerEvent
from ..usage import Usage
from ..values import in_seconds, name_of, structure
from . import journal
from .journal import Entry
from .states import (
    COMPLETED,
    FINAL,
    OPEN,
    RUNNING,
    STATES_BY_STATUS,
    STATUS_OF,
    RunState,
    Status,
    why_no_result,
)
from .table import Totals

PER_TRIGGER_PREFIX = "trigger:"
"""Starts the id of a session that was made for one run, and so may expire."""

_LATEST = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class Wait(NamedTuple):
    """A ``WaitingFor`` on the queue's own clock."""

    reason: str
    until: float | None = None
    run_id: str | None = None


@attrs.frozen
class WaitingFor:
    """Why a run is not running. ``str()`` says it in words.

    Attributes:
        reason: ``delay``, ``retry``, ``debounce``, ``batch``, ``key``, ``tenant``, ``throttle``,
            ``budget``, ``approval``, ``sleep``, ``signal``, ``children``, ``undo`` or ``slot``; or
            ``worker`` for a running one whose lease has run out.
        until: When the wait ends, if that is known.
        run_id: For ``key``, the run at the head of its line.
    """

    reason: str
    until: datetime | None = None
    run_id: str | None = None

    def __str__(self) -> str:
        until = f" until {self.until.astimezone():%Y-%m-%d %H:%M:%S}" if self.until else ""
        return f"{_IN_WORDS[self.reason]}{until}{f' {self.run_id}' if self.run_id else ''}"


_IN_WORDS = {
    "delay": "put off",
    "retry": "waiting to be retried",
    "debounce": "waiting for its key to go quiet",
    "batch": "gathering its batch",
    "key": "in line behind run",
    "tenant": "its tenant has as many running as it may",
    "throttle": "throttled",
    "budget": "out of budget",
    "approval": "waiting for a person",
    "sleep": "sleeping",
    "signal": "waiting for a signal",
    "children": "waiting for its children",
    "undo": "undoing its steps",
    "slot": "waiting for a free slot",
    "worker": "its worker has died or stalled, so it waits for one to take it back",
}


@attrs.frozen
class Failure:
    """One failed attempt.

    Attributes:
        attempt: Its number, from 1.
        at: When it failed.
        error: The exception's type and message.
        traceback: The end of its traceback, if it had one.
    """

    attempt: int
    at: datetime
    error: str
    traceback: str


@attrs.frozen(kw_only=True)
class RunRecord:
    """A run as it was at one moment.

    Attributes:
        number: Its place in the order of acceptance. A store takes it in place of ``id``.
        queue: The name of its queue.
        status: ``pending``, ``running``, ``suspended``, ``completed``, ``dead``, ``cancelled`` or
            ``skipped``.
        trigger: The newest of its ``triggers``.
        key: Runs that share it go one at a time.
        session_id: The session in which an invoker runs it.
        attempts: How many it has used. One that was deferred, suspended or shut down is not
            counted.
        accepted_at: When the queue took it.
        finished_at: When it ended, or ``None`` while it is open.
        failures: Its failed attempts, oldest first.
        id: The run's, for life. It is also its events' ``invocation_id``.
        triggers: One, or all of a batch.
        tenant: Whose limits it counts against.
        user_id: Its user, if the ``user_id`` option gave one other than the default.
        result: The JSON value that it completed with.
        note: Why it was cancelled or skipped, or why its result was not kept.
        usage: What its model requests have spent.
        started_at: When its latest attempt began.
        not_before: When its delay, or other timed wait, ends.
        worker: The process that made its latest attempt.
        waiting_for: Why it is not running, or ``None`` if it is running or has ended.
        parent_id: The run that started it with ``call`` or ``map``.
        not_undone: What it, or its children, should have undone and could not, and why.
        stop_reason: Why it has been told to stop, while it is still running.
        ending: The status that it will have, while it waits for its children to end or undoes its
            steps. Nothing cuts that short.
    """

    number: int
    queue: str
    status: Status
    trigger: TriggerEvent
    key: str | None
    session_id: str
    attempts: int
    accepted_at: datetime
    finished_at: datetime | None
    failures: tuple[Failure, ...]
    id: str = ""
    triggers: tuple[TriggerEvent, ...] = ()
    tenant: str | None = None
    result: Any = None
    note: str | None = None
    usage: Usage = attrs.Factory(Usage)
    started_at: datetime | None = None
    not_before: datetime | None = None
    worker: str | None = None
    waiting_for: WaitingFor | None = None
    stop_reason: str | None = None
    parent_id: str | None = None
    not_undone: tuple[str, ...] = ()
    ending: str | None = None
    user_id: str | None = None


@attrs.frozen(kw_only=True)
class Step:
    """One entry of a run's journal.

    Attributes:
        name: What the run's code called it.
        kind: ``step``, ``sleep``, ``signal``, ``call``, ``map``, ``ask`` or ``undo``.
        status: ``running``, ``waiting``, ``completed``, ``failed``, ``cancelled`` or ``undone``.
        started_at: When it began.
        finished_at: When it had its outcome.
        value: What it gave, as JSON.
        error: The type and the message of its failure.
        child_ids: The runs that a ``call`` or a ``map`` started, in order.
        child_statuses: For each of those, ``open`` or the status that it ended with.
        until: When a wait ends at the latest.
        signals: The names that a ``signal`` waits for.
        scope: The tool call or the team member that made it, or ``""``.
    """

    name: str
    kind: str
    status: str
    started_at: datetime
    finished_at: datetime | None
    value: Any
    error: str | None
    child_ids: tuple[str, ...] = ()
    child_statuses: tuple[str, ...] = ()
    until: datetime | None = None
    signals: tuple[str, ...] = ()
    scope: str = ""


def as_steps(
    entries: Iterable[Entry], has_ended: bool, epoch: float = 0.0, *, brief: bool = False
) -> list[Step]:
    """In the order in which they began."""
    calls: list[Entry] = []
    children: dict[str, dict[int, Entry]] = {}
    for entry in entries:
        if entry.kind == journal.CHILD:
            call, index = journal.call_of(entry.key)
            children.setdefault(call, {})[index] = entry
        elif entry.kind in _SHOWN and entry.status != journal.FORGOTTEN:
            calls.append(entry)
    calls.sort(key=lambda each: (each.started_at, each.order or math.inf, each.key))
    in_order = {call: [its[index] for index in sorted(its)] for call, its in children.items()}
    return [_as_step(each, in_order.get(each.key, []), has_ended, epoch, brief) for each in calls]


_SHOWN = journal.OWN_CALLS | {journal.UNDO}
_BRIEF_RESULTS = 20
_ENDINGS = {"run.dead": "dead", "run.skipped": "skipped", "run.bad_result": "completed"}


def _child_status(child: Entry) -> str:
    if child.status == journal.STARTED:
        return "open"
    if child.status == journal.DONE and not child.undone:
        return "completed"
    return _ENDINGS.get(child.error_type or "", "cancelled")


def _as_step(
    entry: Entry, children: list[Entry], has_ended: bool, epoch: float, brief: bool
) -> Step:
    status, value = entry.status, json.loads(entry.value or "null")
    if entry.undone or any(child.undone for child in children):
        status = "undone"
    elif status == journal.STARTED:
        is_work = entry.kind in (journal.STEP, journal.UNDO)
        status = (
            "cancelled" if entry.cancelled or has_ended else "running" if is_work else "waiting"
        )
    if entry.kind == journal.SIGNAL and isinstance(value, dict):
        value = {"name": value["name"], "payload": value["payload"]}
    elif children and entry.status == journal.DONE:
        wanted = children[:_BRIEF_RESULTS] if brief else children
        results = [json.loads(child.value or "null") for child in wanted]
        value = results if entry.kind == journal.MAP else results[0]
    return Step(
        name=entry.name,
        kind=entry.kind,
        status=status,
        started_at=as_date(epoch + entry.started_at),
        finished_at=None if entry.finished_at is None else as_date(epoch + entry.finished_at),
        value=value,
        error=entry.error_type and f"{entry.error_type}: {entry.error}".removesuffix(": "),
        child_ids=tuple(child.run_id or "" for child in children),
        child_statuses=tuple(map(_child_status, children)),
        until=None if entry.until in (None, math.inf) else as_date(epoch + (entry.until or 0.0)),
        signals=tuple(entry.names),
        scope=entry.scope.removeprefix(">"),
    )


@attrs.frozen(kw_only=True)
class QueueStatistics:
    """How many runs a queue has of each status. Finished ones count until they expire.

    Attributes:
        pending: Waiting to start, or to start again.
        running: In an attempt.
        completed: Ended with success.
        dead: Dead letters: their last attempt failed.
        cancelled: Ended by a cancel, a replacement or ``discard``.
        skipped: Ended by flow control.
        oldest_age: Seconds since the oldest open run was accepted, or ``None`` if none is open.
        suspended: Unloaded, to wait for a person, a time, a signal or children.
        oldest_wait: As ``oldest_age``, of the open runs that are not running.
        last_success: When a run last completed, even if that run has expired.
    """

    pending: int
    running: int
    completed: int
    dead: int
    cancelled: int
    skipped: int
    oldest_age: float | None
    suspended: int = 0
    oldest_wait: float | None = None
    last_success: datetime | None = None


def queue_statistics(
    totals: Totals, age_of_oldest: Callable[[Sequence[str]], float | None], epoch: float = 0.0
) -> QueueStatistics:
    counts: dict[str, int] = {
        status: sum(totals.counts[state] for state in states)
        for status, states in STATES_BY_STATUS.items()
    }
    wait = age_of_oldest([state for state in OPEN if state != RUNNING])
    ages = [age for age in (wait, age_of_oldest([RUNNING])) if age is not None]
    last = None if totals.last_success is None else as_date(epoch + totals.last_success)
    return QueueStatistics(
        **counts, oldest_age=max(ages, default=None), oldest_wait=wait, last_success=last
    )


def session_id_of(run: RunState) -> str:
    return PER_TRIGGER_PREFIX + run.id if run.session is None else run.session


def as_date(unix_time: float) -> datetime:
    return datetime.fromtimestamp(min(unix_time, _LATEST), UTC)


def as_record(run: RunState, queue: str, wait: Wait | None, epoch: float = 0.0) -> RunRecord:
    """``epoch`` is the Unix time at which the queue's clock read zero."""

    def date(time: float) -> datetime:
        return as_date(epoch + time)

    def date_if_any(time: float | None) -> datetime | None:
        return None if time is None or time == math.inf else date(time)

    return RunRecord(
        id=run.id,
        number=run.number,
        queue=queue,
        status=STATUS_OF[run.state],
        trigger=run.triggers[-1],
        triggers=run.triggers,
        key=run.key,
        tenant=run.tenant,
        user_id=run.user,
        session_id=session_id_of(run),
        attempts=run.attempts,
        accepted_at=date(run.accepted_at),
        started_at=date_if_any(run.started_at),
        not_before=None if run.state in FINAL else date_if_any(run.not_before),
        finished_at=date_if_any(run.finished_at),
        failures=tuple(Failure(n, date(at), error, lines) for n, at, error, lines in run.failures),
        result=None if run.result is None else json.loads(run.result),
        note=run.note,
        usage=Usage(run.input_tokens, run.output_tokens, run.usd),
        worker=run.worker,
        parent_id=run.parent and run.parent.run_id,
        not_undone=tuple(run.not_undone),
        ending=run.ending,
        waiting_for=wait and WaitingFor(wait.reason, date_if_any(wait.until), wait.run_id),
        stop_reason=run.stop if run.state == RUNNING else None,
    )


def result_of(record: RunRecord, kind: Any = Any) -> Any:
    """A finished run's result, or the error that says why it has none."""
    last_error = record.failures[-1].error if record.failures else None
    if error := why_no_result(record.id, record.status, record.note, last_error):
        raise AmbientError(*error)
    return typed_result(record.id, record.result, kind)


def typed_result(run_id: str | None, result: Any, kind: Any) -> Any:
    try:
        return structure(result, kind)
    except ValueError as misfit:
        why = f"run {run_id} completed, but its result does not fit {name_of(kind)}: {misfit}"
        raise AmbientError("run.bad_result", why) from None


def not_found(run: object) -> AmbientError:
    return AmbientError("run.not_found", f"there is no run {run!r}, or it has expired")


MAX_COUNTED = 5000
"""A throughput counts this many runs at most, so that its cost does not grow with the load."""

_BUCKETS = 30


@attrs.frozen
class RunPage:
    """One page of a search for runs.

    One call looks at a bounded number of runs. So where several filters are combined, a page may be
    short, or empty, and still have an ``older``.

    Attributes:
        runs: Newest first.
        older: Pass it as ``before`` for the next page. ``None`` ends the list.
    """

    runs: list[RunRecord]
    older: int | None


@attrs.frozen
class Throughput:
    """How many runs completed in each of 30 equal parts of a period.

    Attributes:
        since: The start of the period.
        until: Its end.
        counts: One for each part, oldest first.
    """

    since: datetime
    until: datetime
    counts: tuple[int, ...]


@attrs.frozen
class Spending:
    """What counts against a queue's ``Budget`` now. With no ``name``, only what it limits.

    Attributes:
        tokens: Input and output together.
        usd: Their price in US dollars.
        requests: Those that were let through to a model.
    """

    tokens: int = 0
    usd: float = 0.0
    requests: int = 0


def _as_text(label: object) -> str | None:
    return None if label is None else str(label)


@attrs.frozen
class Search:
    """The checked arguments of ``find_runs``."""

    status: str | None = None
    source: str | None = None
    # A queue keeps these as text, whatever the user's functions gave.
    key: str | None = attrs.field(default=None, converter=_as_text)
    tenant: str | None = attrs.field(default=None, converter=_as_text)
    trigger_id: str | None = attrs.field(default=None, converter=_as_text)
    before: int | None = None
    limit: int = 50
    short_id: str | None = None
    brief: bool = False
    parent_id: str | None = None

    def __attrs_post_init__(self) -> None:
        if self.status is not None and self.status not in STATES_BY_STATUS:
            raise ValueError(f"status is one of {list(STATES_BY_STATUS)}, not {self.status!r}")
        if self.before is not None and not 0 < self.before < 2**63:
            raise ValueError(f"before is the number of a run, not {self.before!r}")
        if self.short_id is not None and not is_short_id(self.short_id):
            raise ValueError(f"short_id is the last 8 digits of an id, not {self.short_id!r}")
        check_limit(self.limit)

    @property
    def states(self) -> Sequence[str]:
        return [state for state, status in STATUS_OF.items() if self.status in (None, status)]

    @property
    def below(self) -> int:
        return self.before or 2**63 - 1

    def page_of(self, matches: list[int], reached: int | None) -> tuple[list[int], int | None]:
        """A page's numbers and its ``older``. ``reached`` is where an unfinished search stopped."""
        if len(matches) > self.limit:
            return matches[: self.limit], matches[self.limit - 1]
        return matches, reached


def short_id(run_id: str) -> str:
    """Its end, since ids of about the same time start alike."""
    return run_id[-8:]


def is_short_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{8}", text) is not None


def check_limit(limit: int) -> None:
    if limit < 1:
        raise ValueError(f"limit must be positive, not {limit!r}")


def checked_period(period: float | timedelta) -> float:
    if not 0 < (seconds := in_seconds(period)) <= 366 * 86_400:
        raise ValueError(f"seconds must be positive, and a year at most, not {seconds!r}")
    return seconds


def throughput_of(
    ends: Sequence[tuple[float, str]], since: float, now: float, *, is_all: bool
) -> Throughput:
    """``ends`` has when and how runs ended. If some are missing, the period starts at the first."""
    if ends and not is_all:
        since = max(since, min(min(ends)[0], now - 0.001))
    counts = [0] * _BUCKETS
    for time, state in ends:
        if time >= since and state == COMPLETED:
            counts[min(int(_BUCKETS * (time - since) / (now - since)), _BUCKETS - 1)] += 1
    return Throughput(as_date(since), as_date(now), tuple(counts))
