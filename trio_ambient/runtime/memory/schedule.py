"""Which waiting jobs may start. No I/O and no clock: the time is always passed in."""

import heapq
import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Sequence

from ..flow import Burst, KeyState
from ..job import Job

Lane = tuple[str, str]


def _lanes_of(job: Job) -> list[Lane]:
    named = (("key", job.key), ("session", job.session))
    return [(kind, name) for kind, name in named if name is not None]


class Schedule:
    """A job stands in line in its key's lane and its session's until it has finished.

    At the head of both it is either ready, or asleep until its debounce or retry delay is over.
    Lanes are ordered by arrival, so two jobs never wait for each other.
    """

    def __init__(self) -> None:
        self.ready: OrderedDict[Job, None] = OrderedDict()
        self._lanes: dict[Lane, deque[Job]] = {}
        self._bursts: dict[Job, Burst] = {}
        self.asleep: set[Job] = set()
        self._alarms: list[tuple[float, int, Job]] = []  # a heap; may name jobs that are gone
        self._tiebreak = itertools.count()

    def add(self, job: Job, burst: Burst | None = None) -> None:
        if burst is not None:
            self._bursts[job] = burst
        for lane in _lanes_of(job):
            self._lanes.setdefault(lane, deque()).append(job)
        self._advance(job)

    def remove(self, job: Job) -> None:
        self.ready.pop(job, None)
        self.asleep.discard(job)
        self._bursts.pop(job, None)
        for lane in _lanes_of(job):
            line = self._lanes[lane]
            line.remove(job)
            if line:
                self._advance(line[0])
            else:
                del self._lanes[lane]

    def sleep_until(self, job: Job, when: float) -> None:
        self.asleep.add(job)
        heapq.heappush(self._alarms, (when, next(self._tiebreak), job))
        if len(self._alarms) > 2 * len(self.asleep) + 64:
            self._alarms = sorted(alarm for alarm in self._alarms if alarm[2] in self.asleep)

    def wake(self, now: float) -> float:
        """Make ready whatever is due, and return when to look again."""
        while self._alarms and self._alarms[0][0] <= now:
            job = heapq.heappop(self._alarms)[2]
            if job in self.asleep:
                self.asleep.remove(job)
                self.ready[job] = None
        return self._alarms[0][0] if self._alarms else math.inf

    def end_bursts(self) -> None:
        early = [job for job in self._bursts if job in self.asleep and job.attempt == 0]
        self._bursts.clear()
        self.asleep.difference_update(early)
        self._alarms = sorted(alarm for alarm in self._alarms if alarm[2] in self.asleep)
        self.ready.update(dict.fromkeys(early))

    def line_of(self, key: str) -> Sequence[Job]:
        return self._lanes.get(("key", key), ())

    def state_of(self, key: str) -> KeyState:
        line = self.line_of(key)
        if not line:
            return KeyState()
        waiting = not line[-1].claimed
        burst = self._bursts.get(line[-1]) if line[-1].attempt == 0 else None
        return KeyState(running=line[0].claimed, waiting=waiting, burst=burst)

    def _advance(self, job: Job) -> None:
        # After its first attempt a job moves only by `sleep_until` and `remove`.
        if job.attempt or job in self.asleep or job in self.ready:
            return
        if all(self._lanes[lane][0] is job for lane in _lanes_of(job)):
            if burst := self._bursts.get(job):
                self.sleep_until(job, burst.due)
            else:
                self.ready[job] = None
