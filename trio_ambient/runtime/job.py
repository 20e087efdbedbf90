"""A trigger on its way through a queue, and how an attempt at it can end."""

import enum
import hashlib

import attrs
import trio

from ..events import TriggerEvent
from ..sessions.session import PER_TRIGGER_PREFIX


class Outcome(enum.StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


@attrs.frozen
class Ending:
    outcome: Outcome
    error: BaseException | None = None
    retry_in: float | None = None


class Stop(enum.Enum):
    """Why a queue cancelled a run."""

    REPLACED = "replaced by a newer trigger"
    LEASE_LOST = "its lease was lost"


@attrs.define(eq=False)
class Job:
    trigger: TriggerEvent
    rerun_failed: bool = True
    key: str | None = None
    session: str | None = None  # only one that other triggers may use too
    unsorted: bool = False  # `accept` or a key function raised
    attempt: int = 0
    claimed: bool = False
    scope: trio.CancelScope | None = None  # set while it runs
    stopped: Stop | None = None

    def stop(self, reason: Stop) -> None:
        self.stopped = self.stopped or reason
        if self.scope is not None:
            self.scope.cancel(reason.value)


def invocation_id(trigger: TriggerEvent) -> str:
    """The same for every attempt, in any process. A later delivery of the id gets another."""
    identity = ascii((trigger.source, trigger.id, trigger.received_at.timestamp()))
    h = hashlib.blake2s(identity.encode(), digest_size=16).hexdigest()
    return f"e-{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:]}"


def session_id(job: Job) -> str:
    return PER_TRIGGER_PREFIX + invocation_id(job.trigger) if job.session is None else job.session
