"""What undo asks of agents, which go on from their session and do not start from the top.

To find the undos, tools and team members that have finished are replayed. The session must then
stop counting what was undone as done, in later turns and if the dead letter is retried.
"""

from collections.abc import Iterator

from ..events import Event
from ..run.run import Run
from ..run.undo import forget_undone_parts, undone_parts
from .agent import Context
from .progress import Progress, Undone, in_line


async def note_undone_calls(ctx: Context, part: str, is_undone: bool) -> None:
    """So that later turns of the session do not take them for done."""
    turn = ctx._turn
    turn.index.catch_up(turn.session.events)
    if calls := [each for each in part.split(">") if each in turn.index.call_ids]:
        await turn.store(ctx._stamped(Undone([], calls, not is_undone).stored_on(Event())))


async def note_what_was_undone(ctx: Context, run: Run) -> None:
    """If cancelled, the next attempt stores the note, which does no harm twice."""
    if not (parts := undone_parts(run)):
        return
    undone = _to_do_again(ctx._turn.progress, parts)
    if undone.steps:
        await ctx._turn.store(ctx._stamped(undone.stored_on(Event())))
        await forget_undone_parts(run)


def _to_do_again(progress: Progress, parts: list[str]) -> Undone:
    """Those with a step that was undone, and those that may have built on their output."""

    def was_undone(name: str) -> bool:
        return any(f">{name}>" in f"{part}>" for part in parts)

    steps, undone = progress.steps(), Undone([], [])
    for path, step in steps.items():
        # A call that is still open runs again anyway.
        ended = [call.id or "" for call in step.all_calls if call not in step.open_calls]
        undone.calls.extend(calls := list(filter(was_undone, ended)))
        if calls or was_undone(path):
            undone.steps.extend([path, *_after(progress, path)])
        if calls:
            undone.steps.extend(each for each in steps if each.startswith(f"{path}/"))
    return Undone(sorted(set(undone.steps)), undone.calls)


def _after(progress: Progress, path: str) -> Iterator[str]:
    step = progress.step(path)
    for other_path, other in progress.steps().items() if step.finished else ():
        if (other.first_at or 0) > step.last_at and in_line(other.branch, step.branch):
            yield other_path
