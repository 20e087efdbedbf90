"""A run's steps, waits, model requests, tools and undos, as bars on one time axis.

The journal and the approvals have their own times. An event has only the time at which it was made,
so a model request is taken to start at the event before it, and a tool at its call or its approval.
"""

import bisect
import hashlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import attrs

from ..events import Event, FunctionCall
from ..queue.records import RunRecord, Step
from ..queue.states import FINAL
from ..run.approval import Approval
from .formats import as_run

_WAITS = ("sleep", "signal", "ask", "approval")
_PERSON = ("adk_request_confirmation", "adk_request_input")
_APPROVAL_STATUSES = {"open": "waiting", "approved": "completed", "withdrawn": "cancelled"}
_MOST_SPANS = 100
_MOST_IDLE = 0.2  # of the time at work, for each stretch in which a run only waits
_LEAST_FOLDED = timedelta(seconds=1)


@attrs.frozen(kw_only=True)
class Span:
    """``kind`` and ``status`` are as a ``Step``'s, with ``model``, ``tool``, ``approval`` and
    ``attempt`` as further kinds. It has no ``end`` while it lasts."""

    id: str
    kind: str
    name: str
    status: str
    start: datetime
    end: datetime | None
    given: Any = None
    value: Any = None
    error: str | None = None
    note: str = ""
    until: datetime | None = None
    is_replayed: bool = False


class Bar(NamedTuple):
    """Its place on the axis, in percent."""

    left: float
    width: float


class Timeline(NamedTuple):
    rows: list[tuple[Span, Bar]]
    folds: list[Bar]  # the stretches that are drawn shorter than they were
    start: datetime
    end: datetime
    left_out: int


def timeline_of(
    run: RunRecord,
    steps: Sequence[Step],
    events: Sequence[Event],
    approvals: Sequence[Approval],
    *,
    uncut: bool,
) -> Timeline | None:
    tools = {span.id: span for span in _tools(run, events, approvals)}
    spans = [
        *_requests(run, events),
        *map(_approval, (each for each in approvals if each.tool)),
        *tools.values(),
        *_steps(run, steps, tools),
    ]
    if not spans:
        return None
    spans += _failed_attempts(run)
    spans.sort(key=lambda span: span.start)
    shown = spans if uncut else _most_telling(spans)
    now = run.finished_at or datetime.now(UTC)
    periods = [(span.start, max(span.start, span.end or now)) for span in shown]
    places, folds = _axis(periods, [span.kind not in _WAITS for span in shown])
    bars = [Bar(places[start], places[end] - places[start]) for start, end in periods]
    rows = list(zip(shown, bars, strict=True))
    return Timeline(rows, folds, min(places), max(places), len(spans) - len(shown))


def id_of(step: Step) -> str:
    """Tells it from the run's other steps, also from another use of its name."""
    marks = (step.scope, step.kind, step.name, step.started_at.isoformat())
    return hashlib.blake2s(ascii(marks).encode(), digest_size=8).hexdigest()


def _most_telling(spans: list[Span]) -> list[Span]:
    """What is open or has failed, and then the newest."""
    ranked = sorted(spans, key=lambda span: span.end is None or span.status == "failed")
    kept = set(map(id, ranked[-_MOST_SPANS:]))
    return [span for span in spans if id(span) in kept]


def _axis(
    periods: list[tuple[datetime, datetime]], is_work: list[bool]
) -> tuple[dict[datetime, float], list[Bar]]:
    """Each moment's place. Waits are folded, or a week's would leave no room for any step."""
    changes: Counter[datetime] = Counter()
    for (start, end), works in zip(periods, is_work, strict=True):
        changes[start] += works
        changes[end] -= works
    moments = sorted(changes)
    lengths = [later - earlier for earlier, later in itertools.pairwise(moments)]
    at_work = list(itertools.accumulate(changes[moment] for moment in moments[:-1]))
    most = sum(itertools.compress(lengths, at_work), timedelta()) * _MOST_IDLE
    drawn = [
        min(length, most) if most and not works and length > _LEAST_FOLDED else length
        for length, works in zip(lengths, at_work, strict=True)
    ]
    total = sum(drawn, timedelta()) or _LEAST_FOLDED
    places = [100 * each / total for each in itertools.accumulate(drawn, initial=timedelta())]
    folds = [
        Bar(places[n], places[n + 1] - places[n])
        for n in range(len(drawn))
        if drawn[n] < lengths[n]
    ]
    return dict(zip(moments, places, strict=True)), folds


def _steps(run: RunRecord, steps: Sequence[Step], tools: dict[str, Span]) -> Iterator[Span]:
    # The attempt that undoes a run replays it only as far as the last step that has an undo.
    undone = {(step.scope, step.name) for step in steps if step.kind == "undo"}
    reach = [s.started_at for s in steps if s.kind == "step" and (s.scope, s.name) in undone]
    last_reached = max(reach, default=None)

    def is_replayed(step: Step, tool: Span | None) -> bool:
        if run.started_at is None or step.finished_at is None or step.kind == "undo":
            return False
        if last_reached is not None and step.started_at > last_reached:
            return False
        is_in_finished_tool = tool and tool.end and tool.end < run.started_at
        return step.finished_at < run.started_at and not is_in_finished_tool

    for step in steps:
        parts = step.scope.split(">") if step.scope else []
        tool = next((tools[part] for part in reversed(parts) if part in tools), None)
        scope = ", ".join(tools[part].name if part in tools else part for part in parts)
        is_timeout = (step.kind, step.status, step.value) == ("signal", "completed", None)
        is_open = step.status in ("running", "waiting")
        yield Span(
            id=id_of(step),
            kind=step.kind,
            name=" or ".join(step.signals) or step.name,
            status="timed out" if is_timeout else step.status,
            start=step.started_at,
            end=step.finished_at or (None if is_open else _cut_off(run, steps, step)),
            value=step.value,
            error=step.error,
            note=scope and f"in {scope}",
            until=step.until if is_open else None,
            is_replayed=is_replayed(step, tool),
        )


def _cut_off(run: RunRecord, steps: Sequence[Step], step: Step) -> datetime:
    """A cancel has no time of its own. It came no later than whatever began next."""
    after = bisect.bisect_right(steps, step.started_at, key=lambda each: each.started_at)
    return steps[after].started_at if after < len(steps) else run.finished_at or step.started_at


def _requests(run: RunRecord, events: Sequence[Event]) -> Iterator[Span]:
    restarts = [each.at for each in run.failures] + [run.started_at or run.accepted_at]
    latest: dict[str, datetime] = {}  # by branch, since parallel agents don't wait for each other
    for event in events:
        end, branch = _time_of(event), f"{event.branch}." if event.branch else ""
        if event.finish_reason or event.model_version:
            before = [t for b, t in latest.items() if b.startswith(branch) or branch.startswith(b)]
            calls = ", ".join(call.name for call in event.function_calls())
            yield Span(
                id=event.id,
                kind="model",
                name=event.model_version or event.author,
                status="failed" if event.error_code else "completed",
                start=max((time for time in before + restarts if time <= end), default=end),
                end=end,
                value=event.content_text() or (f"Calls {calls}" if calls else None),
                error=event.error_code and f"{event.error_code}: {event.error_message or ''}",
                note=f"for {event.author}{_tokens_of(event)}",
            )
        latest[branch] = end


def _tokens_of(event: Event) -> str:
    if (usage := event.usage_metadata) is None:
        return ""
    read, written = usage.prompt_token_count or 0, usage.candidates_token_count or 0
    return f", {read:,} tokens in and {written:,} out"


def _tools(
    run: RunRecord, events: Sequence[Event], approvals: Sequence[Approval]
) -> Iterator[Span]:
    by_id = {approval.id: approval for approval in approvals}
    calls: list[tuple[FunctionCall, Event]] = []
    gates: dict[object, Approval] = {}  # the latest of each call
    responses: dict[str | None, tuple[Any, datetime]] = {}
    for event in events:
        for call in event.function_calls():
            if call.id in by_id and (original := call.args.get("originalFunctionCall")):
                gates[original["id"]] = by_id[call.id]
            elif call.name not in _PERSON:
                calls.append((call, event))
        # A call that waits for approval has a stand-in for its result.
        if "requestedToolConfirmations" not in (event.actions.extra or ()):
            responses |= {r.id: (r.response, _time_of(event)) for r in event.function_responses()}
    unanswered = "cancelled" if run.status in FINAL else "waiting" if run.waiting_for else "running"
    for call, event in calls:
        if (gate := gates.get(call.id)) is not None and gate.status != "approved":
            continue
        response, end = responses.get(call.id, (None, None))
        error = response.get("error") if response else None
        yield Span(
            id=call.id or f"{event.id} {call.name}",
            kind="tool",
            name=call.name,
            status=unanswered if end is None else "failed" if error else "completed",
            start=(gate and gate.decided_at) or _time_of(event),
            end=end or run.finished_at,
            given=call.args if gate is None else as_run(gate),
            value=None if error else response,
            error=str(error) if error else None,
        )


def _approval(approval: Approval) -> Span:
    is_open, by = approval.status == "open", approval.decided_by
    edited = "" if approval.edited_args is None else "edited and "
    return Span(
        id=f"span-{approval.id}",
        kind="approval",
        name=approval.tool or "",
        status=_APPROVAL_STATUSES.get(approval.status, approval.status),
        start=approval.asked_at,
        end=None if is_open else approval.decided_at or approval.expires_at,
        given=as_run(approval),
        error=approval.reason,
        note=f"{edited}{approval.status} by {by}" if by else edited and f"{edited}approved",
        until=approval.expires_at if is_open else None,
    )


def _failed_attempts(run: RunRecord) -> Iterator[Span]:
    """A retry forgets the step that failed, so this is all that is left of it."""
    for count, failure in enumerate(run.failures):
        yield Span(
            id=f"failure-{count}",
            kind="attempt",
            name=str(failure.attempt),
            status="failed",
            start=failure.at,
            end=failure.at,
            error=failure.error,
        )


def _time_of(event: Event) -> datetime:
    return datetime.fromtimestamp(event.timestamp / 1000, UTC)
