"""A run's questions for a person: opening them, telling someone, and waiting for the answer."""

import hashlib
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import trio

from ..events.ids import random_uuid
from ..queue.approvals import APPROVED, OPEN, ApprovalState
from ..queue.journal import ASK, DONE, ROUND, Entry, News
from ..values import in_seconds
from .approval import Approval, as_approval, as_json
from .calls import Call
from .follow_ups import content_digest, content_fields
from .journal import final_error
from .waits import Wait

if TYPE_CHECKING:
    from .run import Run

logger = logging.getLogger("trio_ambient.runtime")

OnApproval = Callable[[Approval], Awaitable[object]]

WEEK = 7 * 86_400.0
NOTIFY_SECONDS = 30.0
_LONGEST_NOTIFY_RETRY = 600.0
_LONGEST_TIMEOUT = 100 * 366 * 86_400

on_question: ContextVar[OnApproval | None] = ContextVar("on_question", default=None)
"""Set during an agent's turn, which stores each question and its answer in the session."""


async def ask(run: "Run", question: Any, timeout: float | timedelta) -> Any:
    timeout, text = checked_timeout(timeout), as_json(question, "question")
    name = " ".join((question if isinstance(question, str) else text).split())[:200] or "?"
    digests = content_digest("?", question), content_fields("?", question)
    with Call(run, ASK, name, *digests) as call:
        if await call.begin():
            approval = await _ask_until_closed(call, json.loads(text), timeout)
            if approval.status == APPROVED:
                call.complete(json.dumps(approval.answer))
            else:
                call.fail(f"approval.{approval.status}", refusal_of(approval), permanent=True)
        entry = await call.outcome()
    if entry.status != DONE:
        raise call.raising(final_error(entry.error_type or "", entry.error or ""))
    return json.loads(entry.value or "null")


async def _ask_until_closed(call: Call, question: Any, timeout: float) -> Approval:
    def keep_question(asked: ApprovalState) -> None:
        """As it was asked, since a deploy may have changed its class's fields."""
        nonlocal question
        question = json.loads(asked.question or "null")

    run, entry = call.run, call.entry
    place = f"{run.id}/{entry.digest}/{entry.key.rpartition('#')[2]}"
    if (rounds := run._journal.entries.get(f"round {entry.scope}")) is not None:
        place += f" in round {rounds.size + 1}"
    while True:
        if call.entry.approval is not None:
            until = call.entry.until or 0.0
            await run._waits.wait(approval_wait(call.entry.approval, until, call, keep_question))
        approval, until = await request_approval(run, place, timeout=timeout, question=question)
        if (record := on_question.get()) is not None:
            await record(approval)
        if approval.status != OPEN:
            return approval
        await call.start(approval=approval.id, until=until)


def start_new_round(run: "Run", path: str) -> None:
    """After a ``Defer`` from this part's own code, its questions are asked anew."""
    journal, key = run._journal, f"round {path}"
    if asked := [
        e for e in journal.entries.values() if e.kind == ASK and e.name and e.scope == path
    ]:
        rounds = journal.entries.get(key) or Entry(key, ROUND, status=DONE)
        for entry in (rounds._replace(size=rounds.size + 1), *(e.forgotten() for e in asked)):
            journal.put(entry)


def approval_wait(
    approval_id: str,
    until: float,
    call: Call | None = None,
    on_state: Callable[[ApprovalState], None] | None = None,
) -> Wait:
    def came_at(news: News) -> float | None:
        state = next(each for each in news.approvals if each.id == approval_id)
        if on_state is not None:
            on_state(state)
        return None if state.status == OPEN else state.decided_at or min(until, news.now)

    return Wait("approval", until, came_at, call=call)


async def request_approval(
    run: "Run",
    place: str,
    *,
    timeout: float,
    tool: str | None = None,
    args: Mapping[str, Any] | None = None,
    parameters: Mapping[str, Any] | None = None,
    question: Any = None,
) -> tuple[Approval, float]:
    """The run's approval of exactly this, in this place. It is opened if it is new.

    While it is open, the caller must ask again by the time that comes with it. ``on_approval`` is
    called inside the attempt, so if the process dies first, the next attempt calls it.
    """
    attempt, host = run._attempt, run._host
    asked = ApprovalState(
        id=f"a-{random_uuid()}",
        place=place,
        subject="",
        timeout=timeout,
        tool=tool,
        args=None if args is None else as_json(dict(args), "arguments"),
        parameters=None if parameters is None else as_json(dict(parameters), "schema"),
        question=None if question is None else as_json(question, "question"),
    )
    asked.subject = _subject_of(asked)
    found = await attempt.consumer.request_approval(attempt, asked)
    approval, state, now = as_approval(found, host.queue), found.state, found.now
    if approval.status == OPEN and host.on_approval and not state.notified:
        if not await _notify(host.on_approval, approval):
            # Try again after the approval's age, so that the delay doubles each time.
            backoff = min(max(now - state.asked_at, 1.0), _LONGEST_NOTIFY_RETRY)
            return approval, min(attempt.consumer.now() + backoff, state.expires_at)
        asked.notified = True
        found = await attempt.consumer.request_approval(attempt, asked)
    return as_approval(found, host.queue), found.state.expires_at


def checked_timeout(timeout: float | timedelta) -> float:
    # With a limit, because the time of the expiry must be one that a datetime can hold.
    length = in_seconds(timeout)
    if not isinstance(length, int | float) or not 0 < length <= _LONGEST_TIMEOUT:
        raise ValueError(
            f"an approval's timeout is a positive number of seconds, 100 years at most: {timeout!r}"
        )
    return length


def refusal_of(approval: Approval) -> str:
    """Why a closed approval gives no permission, for a model or for the code that asked."""
    if approval.status != "rejected":
        return "its approval expired before anyone decided"
    by = f" by {approval.decided_by}" if approval.decided_by else ""
    return f"it was rejected{by}" + (f": {approval.reason}" if approval.reason else "")


async def _notify(on_approval: OnApproval, approval: Approval) -> bool:
    try:
        with trio.fail_after(NOTIFY_SECONDS):
            await on_approval(approval)
    except Exception:
        logger.exception("on_approval failed for %s, and will be called again", approval.id)
        return False
    return True


def _subject_of(asked: ApprovalState) -> str:
    parts = [json.loads(text or "null") for text in (asked.args, asked.parameters, asked.question)]
    return hashlib.sha256(json.dumps([asked.tool, *parts], sort_keys=True).encode()).hexdigest()
