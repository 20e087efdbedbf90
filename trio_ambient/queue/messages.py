"""What the runs of a tree tell each other.

A parent and its child may be in different queues, and no transaction holds two queues' locks. So a
change to one run leaves a message for the other's queue, in the same commit. Messages from one
queue to another arrive once each, in order.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .states import RunState


class Start(NamedTuple):
    """To a child's queue."""

    run: RunState
    body: str


class Cancel(NamedTuple):
    """To a child that its parent no longer wants."""

    run_id: str
    why: str


class Undo(NamedTuple):
    """To a completed child, whose steps must be undone."""

    run_id: str
    parent: Sequence[Any]  # a `Parent`, to answer even if the child is gone


class Ended(NamedTuple):
    """To a parent."""

    run_id: str
    key: str  # of its entry for the child
    child_id: str
    error_code: str | None
    error: str | None
    result: str | None = None
    usage: Sequence[Any] = (0, 0, None)
    has_undo: bool = False
    not_undone: Sequence[str] = ()


class Probe(NamedTuple):
    """Looks for a deadlock. It goes from a blocked child to each run that the child waits for.

    If it comes to one of the child's ancestors, then that run waits for itself.
    """

    run_id: str
    child_queue: Any
    child_id: str
    ancestors: Sequence[str]
    visited: Sequence[str] = ()


Message = Start | Cancel | Undo | Ended | Probe
