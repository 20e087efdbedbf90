"""Signals: sending one, and waiting for one."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

import attrs
import trio

from ..queue.interface import Queue
from ..queue.journal import DONE, SIGNAL, News
from ..queue.records import as_date
from ..queue.signals import SignalQuery, SignalState
from ..values import to_json
from .calls import Call, check_may_begin, digest_of
from .follow_ups import content_fields, default_id, key_in, note_sent
from .parts import run_under_way
from .waits import Wait, checked_duration, checked_time

if TYPE_CHECKING:
    from .run import Run

_MAX_PAGE = 64


@attrs.frozen
class Signal:
    """What ``wait_for`` gives.

    Attributes:
        name: Which of the names it was sent under.
        payload: What came with it, as JSON.
        principal: Who sent it, if it came as a trigger that a verifier had checked.
        sent_at: When the queue took it.
    """

    name: str
    payload: Any = attrs.field(repr=False)
    principal: str | None
    sent_at: datetime


async def send_signal(queue: Queue, signal: SignalState, payload: object) -> None:
    """Inside a run, its ``id`` defaults to one that a replay will give again."""
    if (caller := run_under_way()) is not None:
        if signal.id is None:
            fields = content_fields(f"!{[queue.name, signal.name, signal.tenant]}", payload)
            id = default_id(caller, f"!{queue.name}", signal, fields)
            signal = signal._replace(id=id)
            if fields is not None:
                note_sent(caller, key_in(caller, id), fields)
        if caller._is_repeating():
            await trio.lowlevel.checkpoint()
            return
    await queue.put_signal(signal)


class SignalsHad:
    """The signals that a run has been given, each known by its time."""

    def __init__(self, run: "Run") -> None:
        self._times: defaultdict[str, set[float]] = defaultdict(set)
        # For a name and the time that a wait counts from: all before this have been had.
        self._cursors: defaultdict[str, dict[float, float]] = defaultdict(dict)
        for entry in run._journal.entries.values():
            if (
                entry.kind == SIGNAL
                and entry.status == DONE
                and entry.value
                and not entry.cancelled
            ):
                found = json.loads(entry.value)
                self._times[found["name"]].add(found["sent_at"])
        self._backlog = {name: len(times) for name, times in self._times.items()}

    def query(self, name: str, since: float) -> SignalQuery:
        # A replay pages past those that it has had. After that, the next one or two are enough.
        limit = min(self._backlog.get(name, 0) + 2, _MAX_PAGE)
        return SignalQuery(name, self._cursors[name].get(since, since), limit)

    def oldest(self, query: SignalQuery, since: float, news: News) -> SignalState | bool:
        """If there is none in the news, says whether the next page may have one."""
        page = news.signals[query]
        for signal in page:
            if signal.sent_at not in self._times[query.name]:
                return signal
            self._cursors[query.name][since] = math.nextafter(signal.sent_at, math.inf)
            self._backlog[query.name] = max(self._backlog.get(query.name, 0) - 1, 0)
        return len(page) == query.limit

    def add(self, signal: SignalState) -> None:
        self._times[signal.name].add(signal.sent_at)

    def give_back(self, name: str, sent_at: float) -> None:
        self._times[name].discard(sent_at)
        self._cursors[name].clear()


class _SignalWait:
    def __init__(self, had: SignalsHad, names: Sequence[str], since: float, until: float) -> None:
        self.found: SignalState | None = None
        self._had, self._names, self._since, self._until = had, names, since, until
        self._asked: list[SignalQuery] = []

    def queries(self) -> Sequence[SignalQuery]:
        self._asked = [self._had.query(name, self._since) for name in self._names]
        return self._asked

    def came_at(self, news: News) -> float | None:
        answers = [self._had.oldest(query, self._since, news) for query in self._asked]
        if any(answer is True for answer in answers):
            return math.inf
        signals = [a for a in answers if isinstance(a, SignalState) and a.sent_at <= self._until]
        if not signals:
            return None
        self.found = min(signals, key=lambda signal: signal.sent_at)
        self._had.add(self.found)
        return self.found.sent_at


async def wait_for(
    run: "Run", names: Sequence[str], timeout: float | timedelta | None, since: datetime | None
) -> Signal | None:
    for name in names[1:]:
        check_may_begin(run, SIGNAL, name)
    length = math.inf if timeout is None else checked_duration(timeout, "timeout")
    epoch, had = run._attempt.consumer.epoch, run._signals_had
    start = run._attempt.run.first_signal_time
    if since is not None:
        start = checked_time(since, "since") - epoch - 1e-6  # a datetime rounds to microseconds
    waiting = None
    with Call(run, SIGNAL, names[0], digest_of(repr(sorted(set(names[1:]))))) as call:
        try:
            if await call.begin():
                if call.entry.until is None:
                    await call.start(seconds=length, names=list(names), since=start)
                until = call.entry.until or 0.0
                waiting = _SignalWait(had, names, call.entry.since, until)
                await run._waits.wait(
                    Wait("signal", until, waiting.came_at, waiting.queries, call=call)
                )
                call.complete(waiting.found and _value_of(waiting.found))
            entry = await call.outcome()
        except BaseException:
            # It was never returned, so the run has not had it.
            if waiting is not None and waiting.found is not None:
                had.give_back(waiting.found.name, waiting.found.sent_at)
            elif call.entry.value is not None and not call.entry.cancelled:
                had.give_back(*map(json.loads(call.entry.value).get, ("name", "sent_at")))
            run._waits.hear_news()
            raise
    if entry.value is None:
        return None
    found = json.loads(entry.value)
    sent_at = as_date(epoch + found["sent_at"])
    return Signal(found["name"], found["payload"], found["principal"], sent_at)


def _value_of(signal: SignalState) -> str:
    rest = {"name": signal.name, "principal": signal.principal, "sent_at": signal.sent_at}
    return f'{{"payload":{signal.payload},{to_json(rest)[1:]}'
