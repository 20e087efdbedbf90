"""Approvals as a session's events, in the shape of google-adk's confirmations and input requests.

They are a record for people and for ADK. The queue holds the decisions, so no event grants one.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from ..events import Content, Event, EventActions, FunctionCall, FunctionResponse, Part
from ..queue.approvals import APPROVED, OPEN
from ..run.approval import Approval
from ..run.asking import refusal_of

_KEY = "trio_ambient_approval"
_REQUEST = "adk_request_confirmation"
_QUESTION = "adk_request_input"
_WAITING = {"error": "This tool call requires confirmation, please approve or reject."}


def is_approval_event(event: Event) -> bool:
    return event.custom_metadata is not None and _KEY in event.custom_metadata


def in_words(event: Event) -> str | None:
    """For a terminal. Empty for the interim response, and ``None`` for any other kind of event."""
    if event.custom_metadata is None or _KEY not in event.custom_metadata:
        return None
    about = event.custom_metadata[_KEY]
    if about["status"] != OPEN:
        return f"approval {about['id']}: {about['status']}"
    return f"waits for approval {about['id']}" if event.function_calls() else ""


def request_events(approval_id: str, call: FunctionCall) -> tuple[Event, Event]:
    """The request, and the interim response that ADK gives to the call that waits."""
    confirmation = {"hint": f"Approve or reject this call of {call.name}.", "confirmed": False}
    # ADK refuses a request whose arguments are not spelled as in the model's own call.
    original = {"id": call.id, "name": call.name, "args": dict(call.args)}
    args = {"originalFunctionCall": original, "toolConfirmation": confirmation}
    request = _request(FunctionCall(_REQUEST, args, approval_id), call.id)
    waiting = FunctionResponse(call.name, dict(_WAITING), call.id)
    requested = {"requestedToolConfirmations": {call.id: dict(confirmation)}}
    return request, Event(
        content=Content("user", [Part(function_response=waiting)]),
        actions=EventActions(skip_summarization=True, extra=requested),
        custom_metadata=request.custom_metadata,
    )


def decision_event(
    approval_id: str,
    call: FunctionCall,
    status: str,
    by: str | None = None,
    edited_args: Mapping[str, Any] | None = None,
) -> Event:
    confirmation: dict[str, Any] = {"confirmed": status == APPROVED}
    if edited_args is not None:
        confirmation["payload"] = {"args": edited_args}
    return _decision(FunctionResponse(_REQUEST, confirmation, approval_id), call.id, status, by)


def question_event(approval: Approval) -> Event:
    field = "message" if isinstance(approval.question, str) else "payload"
    args = {"interruptId": approval.id, field: approval.question}
    return _request(FunctionCall(_QUESTION, args, approval.id), approval.id)


def answer_event(approval: Approval) -> Event:
    is_answered = approval.status == APPROVED
    said = {"result": approval.answer} if is_answered else {"error": refusal_of(approval)}
    response = FunctionResponse(_QUESTION, said, approval.id)
    return _decision(response, approval.id, approval.status, approval.decided_by)


def _request(request: FunctionCall, call_id: str | None) -> Event:
    return Event(
        content=Content("model", [Part(function_call=request)]),
        long_running_tool_ids={request.id or ""},
        custom_metadata={_KEY: {"id": request.id, "call": call_id, "status": OPEN}},
    )


def _decision(
    response: FunctionResponse, call_id: str | None, status: str, by: str | None
) -> Event:
    return Event(
        author="user",
        content=Content("user", [Part(function_response=response)]),
        custom_metadata={_KEY: {"id": response.id, "call": call_id, "status": status, "by": by}},
    )


@attrs.define
class ApprovalHistory:
    """What a session's events say of its approvals, by the id of the call or the question."""

    # Maps a call's id to its approvals' ids, and each of those to its status.
    statuses: dict[str | None, dict[str, str]] = attrs.Factory(dict)
    edited_args: dict[str | None, Mapping[str, Any] | None] = attrs.Factory(dict)

    def read(self, event: Event) -> None:
        noted = (event.custom_metadata or {})[_KEY]
        self.statuses.setdefault(noted["call"], {})[noted["id"]] = noted["status"]
        for answer in event.function_responses():
            self.edited_args[noted["call"]] = answer.response.get("payload", {}).get("args")

    def was_never_approved(self, call_id: str | None) -> bool:
        """If so it did not run, because a decision is stored before its call starts."""
        return call_id in self.statuses and APPROVED not in self.statuses[call_id].values()
