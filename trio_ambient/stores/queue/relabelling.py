"""Makes the backlog follow a deploy's new options.

The options of the worker that started last are the queue's. The runs that were labelled by any
others, before that start or by an old replica since, are labelled again before it starts them.
"""

import math
from functools import partial

from ...queue.classifier import Classifier
from ...queue.states import INCOMING, OPEN, RunState
from ...queue.table import ALL_TIME, Period, Totals, spanning
from ..drivers.driver import Transaction
from . import rows
from .changes import Operation, QueueChange
from .client import QueueClient

_AT_ONCE = 128
_ACCEPTED_IN = f"""
SELECT number FROM ambient_runs $indexed_by_ambient_runs_state
WHERE queue = ? AND state = ? AND number + 0 > ? AND accepted_at BETWEEN ? AND ?
ORDER BY number + 0 LIMIT {_AT_ONCE}
"""


class Relabeller:
    def __init__(self, client: QueueClient, classifier: Classifier) -> None:
        self._client = client
        self._classifier = classifier

    async def adopt_options(self) -> None:
        """A function can change by what it calls, so the oldest runs are checked in any case."""
        totals, runs = await self._read(ALL_TIME, 0)
        differs = any(_names(self._classifier.relabelled(run)) != _names(run) for run in runs)
        if differs or totals.options != self._classifier.flow.options:
            await self._client.ask(Operation(_adopt), math.inf)

    def has_work(self, totals: Totals) -> bool:
        is_due = totals.mislabelled is not None or totals.relabelling is not None
        return is_due and totals.options == self._classifier.flow.options

    async def relabel(self) -> None:
        """One pass, in order of acceptance, so that the runs enter their new lines in order."""
        period, after = await self._client.ask(Operation(_begin), math.inf), 0
        while period is not None and (runs := (await self._read(period, after))[1]):
            labelled = list(map(self._classifier.relabelled, runs))
            await self._client.ask(Operation(_relabel, (labelled,)), math.inf)
            after = runs[-1].number
        await self._client.ask(Operation(_finish, (period,)), math.inf)

    async def _read(self, period: Period, after: int) -> tuple[Totals, list[RunState]]:
        read = partial(self._read_page, period, after)
        totals, runs, bodies = await self._client.database.read(read, math.inf)
        await rows.decode_triggers(runs, bodies)
        return totals, runs

    def _read_page(
        self, period: Period, after: int, tx: Transaction
    ) -> tuple[Totals, list[RunState], dict[int, list[str]]]:
        queue = self._client.queue.stored
        totals = rows.totals_of(tx.value("SELECT totals FROM ambient_queues WHERE name = ?", queue))
        states = [state for state in OPEN if totals.counts[state] and state != INCOMING]
        found = tx.select_each(_ACCEPTED_IN, [(queue, state, after, *period) for state in states])
        return totals, *rows.load_with_bodies(tx, sorted(n for (n,) in found)[:_AT_ONCE])


def _names(run: RunState) -> object:
    return run.key, run.session, run.tenant, run.user


def _adopt(change: QueueChange) -> None:
    change.scheduler.adopt_options(change.now)


def _begin(change: QueueChange) -> Period | None:
    """What is marked from here on is for the next pass."""
    totals = change.table.totals
    totals.relabelling, totals.mislabelled = spanning(totals.relabelling, totals.mislabelled), None
    return totals.relabelling


def _relabel(change: QueueChange, labelled: list[RunState]) -> None:
    runs = {run.number: run for run in change.table.load([like.number for like in labelled])}
    change.table.prefetch_for(labelled, list(runs.values()))
    for like in labelled:
        if like.number in runs:
            change.scheduler.relabel(runs[like.number], like, change.now)


def _finish(change: QueueChange, period: Period | None) -> None:
    totals = change.table.totals
    # A newer worker's pass may have begun meanwhile.
    if totals.relabelling == period and change.scheduler.has_newest_options:
        totals.relabelling = None
