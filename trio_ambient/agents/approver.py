"""How a tool call reaches the run that can wait for a person."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from ..run.approval import Approval

WEEK = 7 * 86_400.0
_LONGEST_TIMEOUT = 100 * 366 * 86_400


class Approver(Protocol):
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
        """The current run's approval of exactly this, in this place. It is opened if it is new.

        While it is open, the caller must end the attempt with ``Suspend``, for the seconds that
        come with it. If cancelled, the approval may exist, and the next attempt finds it.
        """

    async def withdraw(self, place: str) -> None:
        """Close an approval that this run no longer needs, if there is one."""


current_approver: ContextVar[Approver | None] = ContextVar("current_approver", default=None)

current_call: ContextVar[str] = ContextVar("current_call", default="")
"""Names the tool call or the step under way, in the same way at every attempt.

It keeps two that ask, or submit, the same thing from being taken for one.
"""


@contextmanager
def inside_call(name: str) -> Iterator[None]:
    """Add ``name`` to ``current_call``. A tool may run an agent, so calls can nest."""
    token = current_call.set(f"{current_call.get()}>{name}")
    try:
        yield
    finally:
        current_call.reset(token)


def check_timeout(timeout: float) -> None:
    # With a limit, because the time of the expiry must be one that a datetime can hold.
    if not isinstance(timeout, int | float) or not 0 < timeout <= _LONGEST_TIMEOUT:
        raise ValueError(
            f"an approval's timeout is a positive number of seconds, 100 years at most: {timeout!r}"
        )


def refusal_of(approval: Approval) -> str:
    """Why a closed approval gives no permission, for a model or for the code that asked."""
    if approval.status != "rejected":
        return "its approval expired before anyone decided"
    by = f" by {approval.decided_by}" if approval.decided_by else ""
    return f"it was rejected{by}" + (f": {approval.reason}" if approval.reason else "")
