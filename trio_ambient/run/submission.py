"""The arguments of ``submit``, as a new run."""

import math
from datetime import datetime

from ..causes import CAUSE_HEADER, current_cause
from ..events import TriggerEvent
from ..queue.classifier import checked_priority
from ..queue.interface import NOW, Due
from ..queue.states import RunState, new_run

SOURCE = "submit"


def submitted_run(
    payload: object,
    id: str | None,
    delay: float | None,
    at: datetime | None,
    priority: float | None,
) -> tuple[RunState, Due]:
    if delay is not None and at is not None:
        raise ValueError("pass `delay` or `at`, not both")
    if delay is not None and not (isinstance(delay, int | float) and 0 <= delay < math.inf):
        raise ValueError(f"delay is a number of seconds, 0 or more, not {delay!r}")
    if at is not None and not (isinstance(at, datetime) and at.utcoffset() is not None):
        raise ValueError(f"at must be a datetime with a time zone, not {at!r}")
    headers = {} if (cause := current_cause()) is None else {CAUSE_HEADER: cause}
    if id is None:
        trigger = TriggerEvent(SOURCE, payload, headers=headers)
    else:
        trigger = TriggerEvent(SOURCE, payload, id=str(id), headers=headers)
    run = new_run(trigger, rerun_failed=False)  # a repeated id always leads to the first run
    run.head_start = checked_priority(priority)
    return run, Due(delay or None, at) if delay or at else NOW
