"""Opens a run's approvals, and tells someone of them."""

import hashlib
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import trio

from ..agents.approver import check_timeout
from ..events.ids import random_uuid
from ..queue.approvals import OPEN, ApprovalState
from ..run.approval import Approval, as_approval, as_json
from ..run.run import current_run

logger = logging.getLogger("trio_ambient.runtime")

OnApproval = Callable[[Approval], Awaitable[object]]

NOTIFY_SECONDS = 30.0
_LONGEST_NOTIFY_RETRY = 600.0


class RunApprover:
    """One ``Approver`` serves all of an ambient agent's runs: each call is for the current one.

    ``on_approval`` is called inside the attempt, before it suspends. So if the process dies first,
    the attempt is made again, and so is the call.
    """

    def __init__(self, on_approval: OnApproval | None) -> None:
        self._on_approval = on_approval

    async def request(
        self,
        place: str,
        *,
        timeout: float,
        tool: str | None = None,
        args: Mapping[str, Any] | None = None,
        parameters: Mapping[str, Any] | None = None,
        question: Any = None,
    ) -> tuple[Approval, float]:
        check_timeout(timeout)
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
        asked.subject = _digest(asked)
        approval, state, now = await self._ask(asked)
        if approval.status == OPEN and self._on_approval and not state.notified:
            if not await _notify(self._on_approval, approval):
                # Try again after the approval's age, so that the delay doubles each time.
                backoff = min(max(now - state.asked_at, 1.0), _LONGEST_NOTIFY_RETRY)
                return approval, min(backoff, state.expires_at - now)
            asked.notified = True
            approval, state, now = await self._ask(asked)
        return approval, state.expires_at - now

    async def withdraw(self, place: str) -> None:
        run = current_run()
        await run._attempt.consumer.withdraw_approval(run._attempt, place)

    async def _ask(self, asked: ApprovalState) -> tuple[Approval, ApprovalState, float]:
        run = current_run()
        found = await run._attempt.consumer.request_approval(run._attempt, asked)
        return as_approval(found, run._host.queue), found.state, found.now


async def _notify(on_approval: OnApproval, approval: Approval) -> bool:
    try:
        with trio.fail_after(NOTIFY_SECONDS):
            await on_approval(approval)
    except Exception:
        logger.exception("on_approval failed for %s, and will be called again", approval.id)
        return False
    return True


def _digest(asked: ApprovalState) -> str:
    parts = [json.loads(text or "null") for text in (asked.args, asked.parameters, asked.question)]
    return hashlib.sha256(json.dumps([asked.tool, *parts], sort_keys=True).encode()).hexdigest()
