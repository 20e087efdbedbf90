"""An attempt's waits, and the task that ends them or unloads the attempt."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from datetime import datetime, timedelta
from time import time as unix_time
from typing import TYPE_CHECKING

import attrs
import trio

from ..errors import AmbientError
from ..queue.journal import CALL, MAP, SIGNAL, SLEEP, News, Question
from ..queue.signals import SignalQuery
from ..queue.states import UNLOADED, Ending, Outcome
from ..queue.table import HeapIndex
from ..values import seconds
from .calls import Call, check_may_wait
from .parts import Moment, announce, current_part

if TYPE_CHECKING:
    from .run import Run

LINGER_SECONDS = 1.0
"""How long an idle attempt stays loaded, in case its wait ends soon."""

# Past this many waits a run is a loop, and to replay it for each would cost their square.
_WAITS_OF_A_LOOP = 32


@attrs.define(eq=False)
class Wait:
    """Times are on the queue's clock."""

    reason: str
    until: float = math.inf
    # From the queue's news, when what it waits for came, if it has.
    came_at: Callable[[News], float | None] | None = None
    signals: Callable[[], Sequence[SignalQuery]] | None = None
    children_of: str | None = None  # the key of a call
    call: Call | None = None

    is_alone: bool = False
    began: float = 0.0
    added_at: float = attrs.Factory(trio.current_time)  # on Trio's clock
    ended: trio.Event = attrs.Factory(trio.Event)


class Waits:
    def __init__(self, run: "Run") -> None:
        self.unloading: Ending | None = None
        self._run = run
        self._attempt = run._attempt
        self._activity = run._activity
        self._waits: dict[Wait, None] = {}
        self._timers: HeapIndex[Wait] = HeapIndex()
        self._unchecked: dict[Wait, None] = {}  # new ones, that need news
        self._of_children: dict[str, Wait] = {}
        self._of_messages: dict[Wait, None] = {}  # for signals and approvals
        self._tickets = self._not_alone = 0
        self._has_news = False
        self._poked = trio.Event()
        self._watch_scope: trio.CancelScope | None = None
        earlier = [
            entry.finished_at - entry.started_at
            for entry in run._journal.entries.values()
            if entry.kind in (SLEEP, SIGNAL, CALL, MAP) and entry.finished_at is not None
        ]
        self._count, self._longest = len(earlier), max(earlier, default=0.0)
        self._attempt.on_news = self.hear_news
        self._activity.on_change = self.poke

    async def wait(self, wait: Wait) -> None:
        """Its ``call``, if it has one, has its place among the outcomes once this returns."""
        await announce(Moment.WAITS)
        part, call = current_part(), wait.call
        assert part is not None
        wait.is_alone = part.is_alone()
        wait.began = self._attempt.consumer.now() if call is None else call.entry.started_at
        self._add(wait)
        if call is not None:
            call.return_ticket()
            call.stop_returning()
        try:
            with part.waiting(), nullcontext() if call is None else call.not_at_work():
                await wait.ended.wait()
        finally:
            self._remove(wait)

    async def wait_unrecorded(self, wait: Wait) -> None:
        """For one that the next attempt can find again with no entry, such as a budget's."""
        check_may_wait(self._run)
        await self.wait(wait)
        self._activity.change(working=+1)
        try:
            await announce(Moment.GOES_ON)
            await self._activity.take_slot()
        finally:
            self._activity.change(working=-1)

    def hear_news(self) -> None:
        self._has_news = True
        self.poke()

    def poke(self) -> None:
        self._poked.set()

    def close(self) -> None:
        if self._watch_scope is not None:
            self._watch_scope.cancel()

    def _add(self, wait: Wait) -> None:
        self._waits[wait] = None
        self._not_alone += not wait.is_alone
        self._tickets += 1
        self._timers.add(wait, wait.until, self._tickets)
        if wait.came_at is not None:
            self._unchecked[wait] = None
            if wait.children_of is None:
                self._of_messages[wait] = None
            else:
                self._of_children[wait.children_of] = wait
        self.poke()
        if self._watch_scope is None:
            self._watch_scope = trio.CancelScope()
            self._run._host.start_soon(self._watch, self._watch_scope)

    def _remove(self, wait: Wait) -> None:
        if wait in self._waits:
            del self._waits[wait]
            self._not_alone -= not wait.is_alone
            self._timers.discard(wait)
            self._unchecked.pop(wait, None)
            self._of_messages.pop(wait, None)
            self._of_children.pop(wait.children_of or "", None)
            self.poke()

    async def _watch(self, scope: trio.CancelScope) -> None:
        """It is a task of the worker, since the attempt's own may be anywhere."""
        with scope, self._run._host.poked_at_drain(self.poke):
            try:
                while self._waits and self._attempt.stopped is None:
                    self._poked = trio.Event()
                    pause = math.inf if self._run._replay.returning_waits else await self._look()
                    with trio.move_on_after(pause):
                        await self._poked.wait()
            except AmbientError as error:
                if error.code != "run.attempt_ended":  # then its lease is gone, and it is stopped
                    self._run._fail_for_good(error)
            finally:
                self._watch_scope = None

    async def _look(self) -> float:
        """End the waits that are due, or perhaps unload. Gives the seconds to the next look."""
        consumer = self._attempt.consumer
        now = consumer.now()
        came: dict[Wait, float] = {}
        needs_news = self._of_messages or self._of_children
        if needs_news and (self._has_news or self._unchecked or self._soonest() <= now):
            now, came = await self._ask_queue()
        due = dict(came)
        while (first := self._timers.first()) is not None and first.until <= now:
            if first in self._unchecked:
                break  # it began during the question, and what it waits for may have come in time
            due.setdefault(first, first.until)
            self._remove(first)
        for wait in sorted(due, key=lambda each: (due[each], each.began, _key_of(each))):
            self._end(wait, now)
        if due or self._poked.is_set():
            return 0
        # At least a microsecond: less may round away, and we would spin on a mock clock.
        return max(min(self._soonest() - now, self._unload_if_due(now)), 1e-6)

    async def _ask_queue(self) -> tuple[float, dict[Wait, float]]:
        journal, checked = self._run._journal, self._unchecked | self._of_messages
        self._has_news, self._unchecked = False, {}
        queries = {query for wait in self._of_messages if wait.signals for query in wait.signals()}
        approvals = any(wait.signals is None for wait in self._of_messages)
        question = Question(journal.revision, list(queries), approvals)
        news = await self._attempt.consumer.news(self._attempt, question)
        calls = journal.absorb(news) & self._of_children.keys()
        checked |= dict.fromkeys(self._of_children[key] for key in calls)
        came = {}
        for wait in checked:
            if wait in self._waits and wait not in self._unchecked and wait.came_at is not None:
                if (time := wait.came_at(news)) == math.inf:
                    self._unchecked[wait] = None  # it needs another page of news
                    self.poke()
                elif time is not None:
                    came[wait] = time
        return news.now, came

    def _end(self, wait: Wait, now: float) -> None:
        self._remove(wait)
        self._count += 1
        self._longest = max(self._longest, now - wait.began)
        if wait.call is not None:
            wait.call.take_ticket()
        wait.ended.set()

    def _soonest(self) -> float:
        return math.inf if (first := self._timers.first()) is None else first.until

    def _unload_if_due(self, now: float) -> float:
        """Gives the seconds until that is worth asking again."""
        activity, host = self._activity, self._run._host
        if activity.idle_since is None or activity.pins or not self._waits:
            return math.inf
        idle_for, until = trio.current_time() - activity.idle_since, self._soonest()
        linger = LINGER_SECONDS
        if self._count >= _WAITS_OF_A_LOOP and not (activity.has_slot or host.draining.is_set()):
            linger = max(linger, 2 * self._longest)
        elif not self._not_alone and (activity.has_slot or not self._may_end_soon(until - now)):
            linger = 0
        if host.draining.is_set() and host.queue.durable:
            if self._not_alone and idle_for < linger:
                until = min(until, now + linger)  # another task may have been on its way to a step
        elif (lend_at := self._time_to_lend_session()) < math.inf:
            if lend_at > trio.current_time():
                return lend_at - trio.current_time()
        elif idle_for < linger or (linger and until - now <= LINGER_SECONDS):
            return linger - idle_for if idle_for < linger else math.inf
        self._unload(until - now)
        return math.inf

    def _time_to_lend_session(self) -> float:
        """A child that needs our session gets it only once we are unloaded."""
        if self._attempt.run.session is None or not self._of_children:
            return math.inf
        return next(iter(self._of_children.values())).added_at + LINGER_SECONDS

    def _may_end_soon(self, seconds_left: float) -> bool:
        reasons = {wait.reason for wait in self._waits}
        return seconds_left <= LINGER_SECONDS or not reasons <= {"sleep", "approval", "budget"}

    def _unload(self, seconds_left: float) -> None:
        reasons = {wait.reason for wait in self._waits}
        reason = next(each for each in _REASONS if each in reasons)
        # A run that waits only for its budget is pending, as one that has yet to start would be.
        outcome = Outcome.DEFERRED if reasons == {"budget"} else Outcome.SUSPENDED
        revision = self._run._journal.revision
        self.unloading = Ending(
            outcome,
            wait=seconds_left,
            reason=reason,
            revision=revision,
            awaits_budget="budget" in reasons,
        )
        self._attempt.stop(UNLOADED)


_REASONS = ("undo", "approval", "signal", "children", "sleep", "budget")
"""A run that waits for several things shows the first of these."""


def _key_of(wait: Wait) -> str:
    return "" if wait.call is None else wait.call.key


async def sleep(run: "Run", name: str, duration: float | timedelta | datetime) -> None:
    if isinstance(duration, datetime):
        length = checked_time(duration, "duration") - unix_time()
    else:
        length = checked_duration(duration, "duration")
    with Call(run, SLEEP, name) as call:
        if await call.begin():
            if call.is_new and isinstance(duration, datetime) and run._host.queue.durable:
                await call.start(until=duration.timestamp())  # the store's clock decides
            elif call.entry.until is None:
                await call.start(seconds=length)
            await run._waits.wait(Wait("sleep", call.entry.until or 0.0, call=call))
            call.complete(None)
        await call.outcome()


def checked_duration(duration: float | timedelta, what: str) -> float:
    if (length := seconds(duration, what)) < 0:
        raise ValueError(f"{what} cannot be negative, not {duration!r}")
    return length


def checked_time(time: datetime, what: str) -> float:
    if not isinstance(time, datetime) or time.utcoffset() is None:
        raise ValueError(f"{what} must be a datetime with a time zone, not {time!r}")
    return time.timestamp()
