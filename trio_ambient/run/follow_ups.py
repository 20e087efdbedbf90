"""Default ids for what a run submits or asks."""

import hashlib
import json
from collections import Counter

import trio

from ..queue.states import RunState


class FollowUpIds:
    """Default ids for what one attempt submits, which the next attempt will give again.

    In a handler's own task, an id comes from the call's position, so a retry may change the
    payload. Elsewhere the order of calls can vary: tasks interleave, and an agent passes over the
    steps that it has finished. There the id comes from the payload.
    """

    def __init__(self, run: RunState, task_that_starts_over: trio.lowlevel.Task | None) -> None:
        self._run = run
        self._task = task_that_starts_over
        self._seen: Counter[str] = Counter()
        self.by_payload: dict[str, str] = {}  # for each payload, the positional id that it got

    def next(self, queue: str, payload: object) -> str:
        by_payload = self._count(queue, _spelled(payload))
        if trio.lowlevel.current_task() is not self._task:
            return f"{self._run.id}/{by_payload}"
        # After a `Defer`, positions get new ids. A payload submitted before it keeps its old id.
        by_position = f"{self._count(queue, '')}/{self._run.deferrals}"
        self.by_payload[by_payload] = (self._run.follow_ups or {}).get(by_payload, by_position)
        return f"{self._run.id}/{self.by_payload[by_payload]}"

    def _count(self, queue: str, content: str) -> str:
        digest = hashlib.blake2s(ascii((queue, content)).encode(), digest_size=8).hexdigest()
        self._seen[digest] += 1
        return f"{digest}/{self._seen[digest]}"


def _spelled(payload: object) -> str:
    try:
        return json.dumps(payload, sort_keys=True)
    except (TypeError, ValueError, RecursionError):
        return repr(payload)  # only the in-memory queue takes such a payload
