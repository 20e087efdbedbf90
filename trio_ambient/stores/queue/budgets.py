"""A worker's budgets in a store: see ``queue/budgets.py``."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import trio

from ...queue import budgets
from ...queue.budgets import Account, WindowOf
from ...queue.flow import Flow
from ...queue.table import Totals, Window
from ...usage import Usage
from ..database import DatabaseRequest
from ..drivers.driver import Transaction
from ..text import number
from .changes import Operation, QueueChange
from .client import QueueClient
from .paging import START, SortKey
from .tenants import ALL_QUEUES, WindowRows

# Not the queue's lock, since a named budget belongs to no one queue.
_LOCK = number("budgets")
_WOKEN_AT_ONCE = 256
_WAKE_EVERY_SECONDS = 60.0


class StoreBudgets:
    """A named budget is also kept in memory, for this process's agents that use another queue."""

    def __init__(self, client: QueueClient, flow: Flow) -> None:
        self._client = client
        self._flow = flow
        self._summary = budgets.summary_of(flow)
        self._waits_for_others: dict[str, int] = {}
        self._waker = trio.lowlevel.ParkingLot()

    def spend(self, tenant: str | None, usage: Usage) -> None:
        if accounts := budgets.accounts_of(self._flow, tenant):
            amounts, now = budgets.amounts_of(usage), trio.current_time()
            rule = partial(budgets.charge, accounts=accounts, amounts=amounts)
            self._client.database.submit(self._request(rule, writes=True))
            budgets.charge(_in_process, _shared(accounts), amounts, now)

    async def admit_request(self, accounts: Sequence[Account]) -> float:
        shared = _shared(accounts)
        if seconds := budgets.seconds_to_wait(_in_process, shared, trio.current_time()):
            return seconds
        writes = any(account.counts("requests") for account in accounts)
        request = self._request(partial(budgets.admit_request, accounts=accounts), writes=writes)
        seconds = await self._client.database.ask(request, math.inf)
        return seconds or budgets.admit_request(_in_process, shared, trio.current_time())

    def hear(self, totals: Totals) -> None:
        waits = totals.budget_waits.items()
        self._waits_for_others = {each: ticket for each, ticket in waits if each != self._summary}
        if self._waits_for_others:
            self._waker.unpark_all()

    async def wake_runs_of_other_budgets(self) -> None:
        """Runs until cancelled. A budget that has been raised or removed holds no run back."""
        while True:
            while not (waits := self._waits_for_others):
                await self._waker.park()
            after: SortKey | None = START
            while after is not None:
                after = await self._client.ask(Operation(_wake_some, (waits, after)), math.inf)
            # During a deploy, old and new workers would otherwise keep waking each other's runs.
            await trio.sleep(_WAKE_EVERY_SECONDS)

    def _request(self, rule: Callable[..., object], *, writes: bool) -> DatabaseRequest:
        item = (self._client.queue.stored, rule)
        return DatabaseRequest(_apply_rules, item, _LOCK if writes else None, writes)


def _apply_rules(tx: Transaction, items: list[tuple[str, Callable[..., object]]]) -> list[object]:
    rows: dict[str, WindowRows] = {}

    def windows_for(queue: str) -> WindowOf:
        def window_of(is_shared: bool, scope: str) -> Window:
            owner = ALL_QUEUES if is_shared else queue
            return rows.setdefault(owner, WindowRows(tx, owner, len(items) + 1)).get(scope)

        return window_of

    results = [rule(windows_for(queue), now=tx.now) for queue, rule in items]
    for each in rows.values():
        each.save()
    return results


def _wake_some(change: QueueChange, waits: dict[str, int], after: SortKey) -> SortKey | None:
    """Gives the place to go on from, if there is one."""
    page = change.table.read_timers(after, _WOKEN_AT_ONCE)
    for _, ticket, run in page:
        if ticket <= max(waits.values()):
            change.scheduler.stop_waiting_for_budget(run, change.now)
    if len(page) == _WOKEN_AT_ONCE:
        return page[-1][:2]
    totals = change.table.totals
    totals.budget_waits = dict(totals.budget_waits.items() - waits.items())
    return None


def _shared(accounts: Sequence[Account]) -> list[Account]:
    return [account for account in accounts if account.is_shared]


def _in_process(is_shared: bool, scope: str) -> Window:
    return budgets.windows_of_process().get(scope, trio.current_time())
