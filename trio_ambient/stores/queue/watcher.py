"""Keeps a worker's picture of its queue fresh, and does the work that needs no slot."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import trio

from ...queue.classifier import Classifier
from ...queue.states import INCOMING, RunState
from ...queue.table import Totals
from ..database import QueueNotice
from ..drivers.driver import Transaction
from . import inbox, messages, operations, rows
from .changes import Operation, QueueProcedure
from .client import QueueClient
from .erasures import classify_unless_erased
from .relabelling import Relabeller
from .rows import QueueName, decode_triggers

_CLASSIFIED_AT_ONCE = 128


class QueueWatcher:
    """Re-reads the totals after another process's change, takes in the inbox, delivers messages,
    classifies what was submitted to the bare queue, and fires timers."""

    def __init__(
        self, client: QueueClient, classifier: Classifier, on_change: Callable[[], object]
    ) -> None:
        self.totals = Totals()
        self.has_totals = False
        self._client = client
        self._classifier = classifier
        self.relabeller = Relabeller(client, classifier)
        self._on_change = on_change
        self._seen = (0.0, 0.0)  # the store's clock and Trio's, at the latest notice
        self._classified = self._relabelling_passes = 0
        self._has_ended = False
        self._is_stale = True
        self._has_inbox_rows = self._has_looked = False
        self._have_messages: set[QueueName] = set()
        self._idle = trio.lowlevel.ParkingLot()
        self._pass_done = trio.Event()

    @property
    def now(self) -> float:
        """The store's clock, as near as can be told without asking."""
        return self._seen[0] + (trio.current_time() - self._seen[1])

    def trio_time_of(self, time: float) -> float:
        return self._seen[1] + (time - self._seen[0])

    def hear(self, notice: QueueNotice | None) -> None:
        if notice is None:
            self._is_stale = True
            self._idle.unpark_all()
            return
        if notice.sent_to:
            self._have_messages.update(map(QueueName, notice.sent_to.values()))
            self._idle.unpark_all()
        has_work = notice.totals.counts[INCOMING] or self.relabeller.has_work(notice.totals)
        if has_work or notice.totals.next_timer < self.totals.next_timer:
            self._idle.unpark_all()
        self.totals, self._seen = notice.totals, (notice.now, trio.current_time())
        self.has_totals = True
        self._on_change()

    async def let_incoming_go_first(self) -> None:
        """So that what was submitted earlier is ahead in its key's line."""
        if not self.has_totals:
            await self._pass_done.wait()
        await self.let_relabelling_go_first()
        until = self._classified + self.totals.counts[INCOMING]
        while self.totals.counts[INCOMING] and self._classified < until and not self._has_ended:
            await self._pass_done.wait()

    async def let_inbox_go_first(self) -> None:
        """So that no wait times out on a signal that a client sent in time."""
        while (self._has_inbox_rows or not self._has_looked) and not self._has_ended:
            await self._pass_done.wait()
        if self._classifier.signal is not None and self.totals.counts[INCOMING]:
            await self.let_incoming_go_first()

    async def let_relabelling_go_first(self) -> None:
        """One pass: an old replica may keep making work for the next."""
        passes = self._relabelling_passes
        while self.relabeller.has_work(self.totals) and passes == self._relabelling_passes:
            if self._has_ended:
                return
            await self._pass_done.wait()

    @property
    def is_behind(self) -> bool:
        has_work = self.totals.counts[INCOMING] > 0 or self.relabeller.has_work(self.totals)
        return has_work or not self.has_totals

    async def run(self) -> None:
        """Runs until cancelled."""
        try:
            while True:
                await self._step()
                self._pass_done.set()
                self._pass_done = trio.Event()
        finally:
            self._has_ended = True
            self._pass_done.set()

    async def _step(self) -> None:
        if self._is_stale:
            self._is_stale = False
            read = self._client.database.read
            self._has_inbox_rows, have_messages = await read(self._read_totals, math.inf)
            self._have_messages |= have_messages
            self._has_looked = True
            await self._take_in()
        elif self._has_inbox_rows or self._have_messages or self.is_behind:
            await self._take_in()
        elif (due := self.trio_time_of(self.totals.next_timer)) <= trio.current_time():
            await self._client.ask(Operation(operations.pass_time), math.inf)
        else:
            with trio.move_on_at(due):
                await self._idle.park()

    async def _take_in(self) -> None:
        """One portion at each stage, so that a steady stream of changes starves neither."""
        if self._has_inbox_rows:
            queue = self._client.queue
            take = partial(inbox.take_some, queue=queue)
            self._has_inbox_rows = await self._client.database.run(
                take, lock=queue.lock, patience=math.inf
            )
        for queue in list(self._have_messages):
            await self._deliver_messages(queue)
        if self.relabeller.has_work(self.totals):
            await self.relabeller.relabel()
            self._relabelling_passes += 1
        if self.totals.counts[INCOMING]:
            await self._classify_incoming()

    async def _deliver_messages(self, queue: QueueName) -> None:
        self._have_messages.discard(queue)
        is_ours = queue == self._client.queue
        procedure = self._client.procedure if is_ours else QueueProcedure(queue, None)
        deliver = partial(messages.deliver_some, procedure=procedure)
        if await self._client.database.run(deliver, lock=queue.lock, patience=math.inf):
            self._have_messages.add(queue)

    def _read_totals(self, tx: Transaction) -> tuple[bool, set[QueueName]]:
        """Says whether the inbox has rows for this queue, and which queues have messages."""
        queue = self._client.queue
        has_rows = inbox.has_rows(tx, queue)
        stored = tx.value("SELECT totals FROM ambient_queues WHERE name = ?", queue.stored)
        tx.notices.append(QueueNotice(queue.topic, rows.totals_of(stored), tx.now))
        return has_rows(), messages.queues_with_messages(tx)

    async def _classify_incoming(self) -> None:
        runs, bodies = await self._client.database.read(self._read_incoming, math.inf)
        await decode_triggers(runs, bodies)
        runs = _in_order_of_coming_due(runs)
        labelled = [run if self._classifier.classify(run) or run.signal else None for run in runs]
        # As one operation, so that they enter their lines in order.
        numbers = [run.number for run in runs]
        await self._client.ask(Operation(classify_unless_erased, (numbers, labelled)), math.inf)
        self._classified += len(runs)

    def _read_incoming(self, tx: Transaction) -> tuple[list[RunState], dict[int, list[str]]]:
        numbers = rows.numbers_in_state(
            tx, [(self._client.queue.stored, INCOMING)], _CLASSIFIED_AT_ONCE
        )
        return rows.load_with_bodies(tx, numbers)


def _in_order_of_coming_due(runs: list[RunState]) -> list[RunState]:
    # The running maximum keeps the order of arrival even if the clock has stepped back.
    arrivals = itertools.accumulate((run.accepted_at for run in runs), max)
    due = {run: run.not_before or arrived for run, arrived in zip(runs, arrivals, strict=True)}
    return sorted(runs, key=due.__getitem__)
