"""The rules of approvals: one question, one decision, and what that means for its run."""

import json
from typing import Final, NamedTuple

import attrs

from ..errors import AmbientError

OPEN: Final = "open"
APPROVED: Final = "approved"
REJECTED: Final = "rejected"
EXPIRED: Final = "expired"
WITHDRAWN: Final = "withdrawn"  # its run has ended, or now asks something else


@attrs.define(eq=False, kw_only=True)
class ApprovalState:
    """All that a queue knows of one approval. Values from users and models are JSON text."""

    id: str
    place: str  # where in the run it is asked. A later attempt asks in the same place
    subject: str  # a digest of what exactly is asked: a decision holds for nothing else
    timeout: float
    tool: str | None = None
    args: str | None = None
    parameters: str | None = None  # the tool's JSON Schema, which edited arguments must fit
    question: str | None = None

    run_id: str = ""
    ticket: int = 0
    asked_at: float = 0.0
    notified: bool = False
    status: str = OPEN
    decided_at: float | None = None
    decided_by: str | None = None
    edited_args: str | None = None
    answer: str | None = None
    reason: str | None = None

    @property
    def expires_at(self) -> float:
        return self.asked_at + self.timeout

    def status_at(self, now: float) -> str:
        """It expires on time even if no worker is up to record that."""
        return EXPIRED if self.status == OPEN and now >= self.expires_at else self.status


class FoundApproval(NamedTuple):
    """An approval as a queue gives it out."""

    state: ApprovalState
    queue: str
    now: float
    epoch: float = 0.0  # the Unix time at which the queue's clock read zero


class Decision(NamedTuple):
    status: str
    by: str | None
    edited_args: str | None = None
    answer: str | None = None
    reason: str | None = None
    cause: str | None = None  # the trace of whoever decides


def earlier_approval(
    approvals: list[ApprovalState], asked: ApprovalState, now: float
) -> ApprovalState | None:
    """The run's earlier approval of exactly this. Any other in the same place is withdrawn."""
    same = None
    for earlier in approvals:
        earlier.status = earlier.status_at(now)
        if earlier.place == asked.place:
            if earlier.subject == asked.subject and earlier.status != WITHDRAWN:
                same = earlier
            elif earlier.status == OPEN:
                earlier.status = WITHDRAWN
    return same


def withdraw_open(approvals: list[ApprovalState], now: float) -> None:
    for approval in approvals:
        status = approval.status_at(now)
        approval.status = WITHDRAWN if status == OPEN else status


def forget_refusals(approvals: list[ApprovalState]) -> None:
    """So that a dead letter that is retried asks again."""
    for approval in approvals:
        if approval.status in (EXPIRED, REJECTED):
            approval.subject = ""


def record_decision(approval: ApprovalState, decision: Decision, now: float) -> bool:
    """The first decision counts. False for a repeat of it; any other raises."""
    status = approval.status_at(now)
    if status == OPEN:
        approval.status, approval.decided_by = decision.status, decision.by
        approval.decided_at = now
        approval.edited_args, approval.answer = decision.edited_args, decision.answer
        approval.reason = decision.reason
        return True
    first = (status, approval.edited_args or approval.args, approval.answer)
    again = (decision.status, decision.edited_args or approval.args, decision.answer)
    if first[0] == again[0] and list(map(_value, first[1:])) == list(map(_value, again[1:])):
        return False
    by = f" by {approval.decided_by}" if approval.decided_by else ""
    how = "has expired" if status == EXPIRED else f"was already {status}{by}"
    raise AmbientError("approval.decided", f"approval {approval.id} {how}")


def approval_not_found(approval_id: str) -> AmbientError:
    return AmbientError("approval.not_found", f"there is no approval {approval_id!r}")


def attempt_has_ended() -> AmbientError:
    return AmbientError("run.attempt_ended", "this attempt has ended, or lost its lease")


def _value(text: str | None) -> object:
    return json.loads(text or "null")
