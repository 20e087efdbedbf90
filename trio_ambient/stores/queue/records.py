"""Reading runs for people: finding them, listing them, and saying why they wait."""

import json
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...queue.flow import NO_FLOW
from ...queue.records import QueueStatistics, RunRecord, Wait, as_record, queue_statistics
from ...queue.scheduler import Scheduler
from ...queue.states import FINAL, RUNNING, FailedAttempt, RunState, has_lost_worker
from ..drivers.driver import Transaction
from ..text import name, readable
from . import previews, rows
from .rows import decode_triggers
from .table import SqlTable

_BY_NUMBER = "SELECT number, queue, id, state FROM ambient_runs WHERE number = ?"
_BY_ID = "SELECT number, queue, id, state FROM ambient_runs WHERE id = ?"
_BY_FORMER_ID = "SELECT former_run, run FROM ambient_run_triggers WHERE former_run = ?"
_BY_ALIAS = "SELECT alias, run_id FROM ambient_run_aliases WHERE alias = ?"
_NEWEST_BODY = """
SELECT run, body FROM ambient_run_triggers WHERE run = ? ORDER BY position DESC LIMIT 1
"""


class Located(NamedTuple):
    number: int
    queue: str  # as stored
    id: str
    state: str


class UndecodedRuns(NamedTuple):
    """Runs whose triggers are still text."""

    runs: list[tuple[RunState, str, Wait | None]]
    bodies: dict[int, list[str]]

    async def records(self) -> list[RunRecord]:
        await decode_triggers([run for run, _, _ in self.runs], self.bodies)
        return self._as_records()

    def records_nowait(self) -> list[RunRecord]:
        """For a caller outside Trio."""
        for run, _, _ in self.runs:
            run.triggers = tuple(map(rows.decode_trigger, self.bodies[run.number]))
        return self._as_records()

    def _as_records(self) -> list[RunRecord]:
        return [as_record(run, readable(queue), wait) for run, queue, wait in self.runs]


def locate(tx: Transaction, runs: Sequence[int | str]) -> list[Located | None]:
    """A procedure. The id of a run that has joined a batch leads to the batch, and one that a
    client was given for a duplicate leads to the original."""
    found = _locate(tx, runs)
    unknown = {run for run, at in zip(runs, found, strict=True) if isinstance(run, str) and not at}
    aliases: dict[int | str, str] = dict(tx.select_each(_BY_ALIAS, [(name(n),) for n in unknown]))
    if aliases:
        return _locate(tx, [aliases.get(run, run) for run in runs])
    return found


def _locate(tx: Transaction, runs: Sequence[int | str]) -> list[Located | None]:
    ids = {name(run) for run in runs if isinstance(run, str)}
    # Sorted, so that the newest wins: the first release could give two runs the same id.
    found: dict[int | str, Located] = {
        row[2]: Located(*row) for row in sorted(tx.select_each(_BY_ID, [(id,) for id in ids]))
    }
    batches: dict[str, int] = dict(
        tx.select_each(_BY_FORMER_ID, [(id,) for id in ids - found.keys()])
    )
    numbers = {run for run in runs if isinstance(run, int) and 0 < run < 2**63}
    asked = [(number,) for number in {*numbers, *batches.values()}]
    found |= {row[0]: Located(*row) for row in tx.select_each(_BY_NUMBER, asked)}
    keys = [batches.get(name(run), name(run)) if isinstance(run, str) else run for run in runs]
    return [found.get(key) for key in keys]


def read(
    tx: Transaction, numbers: Sequence[int], *, brief: bool = False, whole_batches: bool = True
) -> UndecodedRuns:
    """Those of these runs that exist, in this order. A batch that is not whole has only its newest
    trigger."""
    result = f"substr(result, 1, {previews.LENGTH})" if brief else "result"
    select = f"SELECT {rows.COLUMNS}, queue, {result} FROM ambient_runs WHERE number $in_list"
    found = {row[0]: row for row in tx.all(select, list(numbers))}
    runs = {number: rows.run_of(found[number]) for number in numbers if number in found}
    select = "SELECT seq, run, failure FROM ambient_failures WHERE run $in_list"
    for _, number, failure in sorted(tx.all(select, list(runs))):
        runs[number].failures += (FailedAttempt(*json.loads(failure)),)
    waiting: dict[str, list[int]] = {}
    for number, run in runs.items():
        *_, queue, run.result = found[number]
        if brief:
            run.result = previews.result(run.result)
        if run.state not in FINAL and (run.state != RUNNING or has_lost_worker(run, tx.now)):
            waiting.setdefault(queue, []).append(number)
    waits = {n: wait for queue, its in waiting.items() for n, wait in _waits(tx, queue, its)}
    if whole_batches:
        bodies = (previews if brief else rows).load_bodies(tx, runs.values())
    else:
        bodies = {n: [body] for n, body in tx.select_each(_NEWEST_BODY, [(n,) for n in runs])}
    # A run with no trigger has expired, or joined a batch, since its row was read.
    return UndecodedRuns(
        [(run, found[n][-2], waits.get(n)) for n, run in runs.items() if bodies.get(n)], bodies
    )


def read_each(
    tx: Transaction, runs: Sequence[int | str], whole_batches: bool = True
) -> list[UndecodedRuns | None]:
    """A procedure: ``locate``, then ``read``."""
    places = locate(tx, runs)
    undecoded = read(tx, [place.number for place in places if place], whole_batches=whole_batches)
    alone = {each[0].number: UndecodedRuns([each], undecoded.bodies) for each in undecoded.runs}
    return [place and alone.get(place.number) for place in places]


read_each_outcome = partial(read_each, whole_batches=False)
"""Each member of a batch may await its result, and must not pay for reading all the others."""


def dead_letters(tx: Transaction, queue: str | None) -> list[int]:
    return rows.numbers_in_state(tx, [(each, "dead") for each in stored_queues(tx, queue)], 2**62)


def statistics(tx: Transaction, queue: str) -> QueueStatistics:
    totals = rows.totals_of(tx.value("SELECT totals FROM ambient_queues WHERE name = ?", queue))

    def age_of_oldest(states: Sequence[str]) -> float | None:
        places = [(queue, state) for state in states if totals.counts[state]]
        select = "SELECT accepted_at FROM ambient_runs WHERE number $in_list"
        oldest = tx.value(select, rows.numbers_in_state(tx, places, 1)) if places else None
        return None if oldest is None else tx.now - oldest

    return queue_statistics(totals, age_of_oldest)


def all_statistics(tx: Transaction) -> dict[str, QueueStatistics]:
    found = sorted(tx.all("SELECT name, totals FROM ambient_queues"))
    in_use = [queue for queue, totals in found if any(rows.totals_of(totals).counts.values())]
    return {readable(queue): statistics(tx, queue) for queue in in_use}


def stored_queues(tx: Transaction, queue: str | None) -> list[str]:
    if queue is not None:
        return [name(queue)]
    return [each for (each,) in tx.all("SELECT name FROM ambient_queues")]


def _waits(tx: Transaction, queue: str, numbers: list[int]) -> list[tuple[int, Wait | None]]:
    table = SqlTable(tx, queue, None)
    runs, scheduler = table.load(numbers), Scheduler(table, NO_FLOW)
    table.prefetch_for(runs, ())
    return [(run.number, scheduler.waiting_for(run, tx.now)) for run in runs]
