"""``Approval``: a run's question, as the person who decides it sees it."""

import json
from collections.abc import Mapping
from datetime import datetime
from itertools import islice
from typing import Any

import attrs
import trio

from ..causes import current_cause
from ..errors import AmbientError, describe_error, missing_extra
from ..queue.approvals import APPROVED, REJECTED, Decision, FoundApproval
from ..queue.interface import Queue
from ..queue.records import as_date
from ..values import NotAValue, to_json

MAX_TEXT_BYTES = 2**20


@attrs.define(kw_only=True)
class Approval:
    """A call of a tool, or a question, that waits for a person.

    It is a snapshot, which ``approve`` and ``reject`` bring up to date.

    Attributes:
        id: What ``ambient.approval`` and the command find it by.
        run_id: The run that asked.
        queue: That run's queue.
        tool: The name of the tool, or ``None`` for a question.
        args: The call's arguments, as they were asked. They come from a model: treat them as
            untrusted text.
        parameters: The tool's JSON Schema, which an edit must fit.
        question: What was passed to ``ask``. For a call that is asked about again, why the tool
            refused the last edit.
        asked_at: When it was opened.
        expires_at: When it is refused, if nobody has decided.
        status: ``open``, ``approved``, ``rejected``, ``expired`` or ``withdrawn``.
        decided_by: The label that was passed as ``by``.
        decided_at: When it was decided.
        edited_args: The arguments that a person gave in place of ``args``.
        answer: The answer to a question.
        reason: Why it was rejected.
    """

    id: str
    run_id: str
    queue: str
    tool: str | None
    args: dict[str, Any] | None = attrs.field(repr=False)
    parameters: dict[str, Any] | None = attrs.field(repr=False)
    question: Any = attrs.field(repr=False)
    asked_at: datetime
    expires_at: datetime
    status: str
    decided_by: str | None
    decided_at: datetime | None
    edited_args: dict[str, Any] | None = attrs.field(repr=False)
    answer: Any = attrs.field(repr=False)
    reason: str | None = attrs.field(repr=False)
    _owner: Queue = attrs.field(repr=False, eq=False)

    async def approve(
        self, *, args: Mapping[str, Any] | None = None, answer: Any = None, by: str | None = None
    ) -> None:
        """Let the call run, with ``args`` in place of its own if given; or answer the question.

        Raises ``approval.bad_args`` for arguments that the tool would refuse, and
        ``approval.decided`` after a different decision. If cancelled, the decision was recorded
        whole or not at all, and repeating it is harmless.
        """
        edited = None if args is None else await self._checked(args)
        given = None if answer is None else as_json(answer, "answer")
        await self._decide(Decision(APPROVED, by, edited, given))

    async def reject(self, reason: str | None = None, *, by: str | None = None) -> None:
        """Refuse, and tell the model or the code that asked why. Otherwise as ``approve``."""
        await self._decide(Decision(REJECTED, by, reason=reason))

    async def _decide(self, decision: Decision) -> None:
        for name, text in (("by", decision.by), ("reason", decision.reason)):
            if text is not None and (not isinstance(text, str) or len(text) > 10_000):
                raise ValueError(f"{name} must be a text of at most 10,000 characters")
        found = await self._owner.decide(self.id, decision._replace(cause=current_cause()))
        decided = as_approval(found, self._owner)
        for field in attrs.fields(Approval):
            setattr(self, field.name, getattr(decided, field.name))

    async def _checked(self, args: object) -> str:
        """Against the stored schema, since the tool itself may be in another process."""
        if self.tool is None:
            raise _bad_args("a question takes an `answer`, not `args`")
        if not isinstance(args, Mapping):
            raise _bad_args(f"args must be a JSON object, not a {type(args).__name__}")
        text = as_json(dict(args), "args")
        try:
            faults = await schema_faults(self.parameters or {}, json.loads(text), is_edit=True)
        except ImportError:
            raise
        except Exception as error:
            raise _bad_args(f"the tool's schema cannot be used: {describe_error(error)}") from None
        if faults:
            raise _bad_args(f"{self.tool} cannot take these: {faults}")
        return text


def as_approval(found: FoundApproval, owner: Queue) -> Approval:
    """``owner`` is what a decision will be sent to."""
    state, queue, now, epoch = found
    return Approval(
        id=state.id,
        run_id=state.run_id,
        queue=queue,
        tool=state.tool,
        args=json.loads(state.args or "null"),
        parameters=json.loads(state.parameters or "null"),
        question=json.loads(state.question or "null"),
        asked_at=as_date(epoch + state.asked_at),
        expires_at=as_date(epoch + state.expires_at),
        status=state.status_at(now),
        decided_by=state.decided_by,
        decided_at=None if state.decided_at is None else as_date(epoch + state.decided_at),
        edited_args=json.loads(state.edited_args or "null"),
        answer=json.loads(state.answer or "null"),
        reason=state.reason,
        owner=owner,
    )


def as_json(value: object, what: str) -> str:
    try:
        text = to_json(value)
    except NotAValue as error:
        raise AmbientError("approval.not_json", f"the {what} must be JSON: {error}") from None
    if len(text.encode()) > MAX_TEXT_BYTES:
        raise AmbientError("approval.too_large", f"the {what} may have {MAX_TEXT_BYTES:,} bytes")
    return text


def _bad_args(why: str) -> AmbientError:
    return AmbientError("approval.bad_args", why)


async def schema_faults(
    schema: Mapping[str, Any], args: Mapping[str, Any], *, is_edit: bool = False
) -> str:
    """What is wrong with ``args``, or ``""``. Raises if the schema itself cannot be used.

    A model is told of its mistake and tries again, but a person's edit uses the approval up. So
    ``is_edit`` also checks formats, and refuses the nested keys that the tool would ignore.
    Cancelling abandons the check.
    """
    return await trio.to_thread.run_sync(_faults, schema, args, is_edit, abandon_on_cancel=True)


def _faults(schema: Mapping[str, Any], args: Mapping[str, Any], is_edit: bool) -> str:
    try:
        import jsonschema
        import referencing
        from jsonschema.exceptions import best_match

        if is_edit:
            from . import edits
    except ModuleNotFoundError as error:
        raise missing_extra("tools", "Checking a call's arguments") from error
    kind = jsonschema.validators.validator_for(schema)
    validator = kind(
        edits.closed(schema) if is_edit else dict(schema),
        registry=referencing.Registry(),  # empty, so that an MCP server's schema fetches nothing
        format_checker=edits.FORMATS if is_edit else None,
    )
    # Of a union's alternatives, the one that went furthest names the field.
    faults = [best_match([fault]) for fault in islice(validator.iter_errors(dict(args)), 10)]
    return "; ".join(
        f"{'.'.join(map(str, e.absolute_path)) or 'args'}: {e.message[:200]}" for e in faults
    )
