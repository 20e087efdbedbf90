"""What ``current_run().ask`` stores in the session, if it is called in a turn."""

from ..queue.approvals import OPEN
from ..run.approval import Approval
from .agent import current_context
from .approval_events import answer_event, question_event


async def record_question(approval: Approval) -> None:
    """If cancelled, the next attempt stores what is missing."""
    if (ctx := current_context.get()) is None:
        return
    turn = ctx._turn
    turn.index.catch_up(turn.session.events)
    recorded = turn.index.approvals.statuses.get(approval.id, {}).get(approval.id)
    if recorded is None:
        await turn.store(ctx._stamped(question_event(approval)))
    if approval.status not in (OPEN, recorded):
        await turn.store(ctx._stamped(answer_event(approval)))
