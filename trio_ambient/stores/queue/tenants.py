"""One transaction's view of a queue's tenants and sliding windows."""

import json
from collections.abc import Iterable
from functools import partial
from operator import attrgetter

from ...queue.table import Tenant, WindowEntry
from ..drivers.driver import Row, Transaction, overwrite
from ..text import name
from .paging import PagedWindow, SortKey
from .rows import tenant_name

ALL_QUEUES = '"all"'
"""Owns the windows of named budgets. No queue's stored name has a bare quotation mark."""

_FIELDS = ("backlog", "ready", "running", "turn", "throttled_until", "ticket")
_values_of = attrgetter(*_FIELDS)
_COLUMNS = ", ".join(["full_name", *_FIELDS])
_SAVED_COLUMNS = ("queue", "name", "full_name", *_FIELDS)
_OVERWRITE = overwrite("queue, name", _FIELDS)
_NEXT_IN_TURN = f"""
SELECT {_COLUMNS} FROM ambient_tenants $indexed_by_ambient_tenants_turn
WHERE queue = ? AND turn > ? ORDER BY turn LIMIT ?
"""
_NEXT_THROTTLED = f"""
SELECT {_COLUMNS} FROM ambient_tenants $indexed_by_ambient_tenants_throttled
WHERE queue = ? AND throttled_until IS NOT NULL AND (throttled_until, ticket) > (?, ?)
ORDER BY throttled_until, ticket LIMIT ?
"""

_WINDOW = "FROM ambient_windows WHERE queue = ? AND scope = ?"
_LAST_TOTAL = f"SELECT scope, total {_WINDOW} ORDER BY total DESC LIMIT 1"
_ENTRIES_ABOVE = f"""
SELECT scope, total, amount, added_at, expires_at {_WINDOW} AND total > ?
ORDER BY total LIMIT ?
"""
_ENTRY_COLUMNS = ("queue", "scope", "total", "amount", "added_at", "expires_at")


class TenantRows:
    def __init__(self, tx: Transaction, queue: str) -> None:
        self._tx = tx
        self._queue = queue
        self._tenants: dict[str, Tenant] = {}
        self._stored: dict[str, Row] = {}

    def get(self, tenant: str) -> Tenant:
        if tenant not in self._tenants:
            self.prefetch([tenant])
        return self._tenants[tenant]

    def prefetch(self, tenants: Iterable[str]) -> None:
        wanted = {tenant for tenant in tenants if tenant not in self._tenants}
        select = f"SELECT {_COLUMNS} FROM ambient_tenants WHERE queue = ? AND name = ?"
        for row in self._tx.select_each(select, [(self._queue, tenant_name(t)) for t in wanted]):
            self._adopt(row)
        for tenant in wanted - self._tenants.keys():
            self._tenants[tenant] = Tenant(tenant)

    def next_in_turn(self, after: SortKey, limit: int) -> list[tuple[float, int, Tenant]]:
        rows = self._tx.all(_NEXT_IN_TURN, self._queue, int(after[0]), limit)
        return [(row[4], 0, self._adopt(row)) for row in rows]

    def next_throttled(self, after: SortKey, limit: int) -> list[tuple[float, int, Tenant]]:
        rows = self._tx.all(_NEXT_THROTTLED, self._queue, *after, limit)
        return [(row[5], row[6], self._adopt(row)) for row in rows]

    def save(self) -> None:
        changed, idle = [], []
        for text, tenant in self._tenants.items():
            if tenant.is_idle:
                idle += [(self._queue, tenant_name(text))] if text in self._stored else []
            elif (values := _values_of(tenant)) != self._stored.get(text):
                changed.append((self._queue, tenant_name(text), json.dumps(text), *values))
        self._tx.insert("ambient_tenants", _SAVED_COLUMNS, changed, on_conflict=_OVERWRITE)
        self._tx.run_each("DELETE FROM ambient_tenants WHERE queue = ? AND name = ?", idle)

    def _adopt(self, row: Row) -> Tenant:
        if (text := json.loads(row[0])) not in self._tenants:
            self._tenants[text], self._stored[text] = Tenant(text, *row[1:]), row[1:]
        return self._tenants[text]


class WindowRows:
    def __init__(self, tx: Transaction, queue: str, page: int) -> None:
        self._tx = tx
        self._queue = queue
        self._page = page
        self._windows: dict[str, PagedWindow] = {}  # by stored name

    def get(self, scope: str) -> PagedWindow:
        if (stored := name(scope)) not in self._windows:
            self._open([stored])
        return self._windows[stored]

    def prefetch(self, scopes: Iterable[str], limit: int, page: int) -> None:
        """Read what ``free_at(limit, ...)`` needs, for the next ``page`` starts of each."""
        wanted = [stored for stored in set(map(name, scopes)) if stored not in self._windows]
        self._open(wanted)
        above = {each: total - limit for each in wanted if (total := self._windows[each].total)}
        pages: dict[str, list[WindowEntry]] = {stored: [] for stored in above}
        asked = [(self._queue, stored, total, page) for stored, total in above.items()]
        for stored, *entry in sorted(self._tx.select_each(_ENTRIES_ABOVE, asked)):
            pages[stored].append(WindowEntry(*entry))
        for stored, entries in pages.items():
            self._windows[stored].fill(above[stored], entries)

    def save(self) -> None:
        added = [
            (self._queue, stored, *entry)
            for stored, window in self._windows.items()
            for entry in window.entries
        ]
        self._tx.insert("ambient_windows", _ENTRY_COLUMNS, added)

    def _open(self, names: list[str]) -> None:
        totals: dict[str, int] = dict(
            self._tx.select_each(_LAST_TOTAL, [(self._queue, each) for each in names])
        )
        for stored in names:
            self._windows[stored] = PagedWindow(totals.get(stored, 0), partial(self._above, stored))

    def _above(self, stored: str, total: int) -> list[WindowEntry]:
        rows = self._tx.all(_ENTRIES_ABOVE, self._queue, stored, total, self._page)
        return [WindowEntry(*row[1:]) for row in rows]
