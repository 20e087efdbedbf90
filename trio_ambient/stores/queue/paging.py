"""Indexes and windows that are read from the database only as far as they are used."""

import bisect
from collections.abc import Callable, Sequence

from ...queue.table import HeapIndex, Item, Window, WindowEntry

SortKey = tuple[float, int]
START: SortKey = (-1e18, 0)
_MAX_PAGE = 256


class PagedIndex(HeapIndex[Item]):
    """The rows that were in an index when the transaction began, with its changes laid over them.

    ``fetch(after, limit)`` gives the next stored entries. It is ``None`` if there are none.
    """

    def __init__(
        self,
        fetch: Callable[[SortKey, int], Sequence[tuple[float, int, Item]]] | None,
        page: int = 2,
    ) -> None:
        super().__init__()
        self._fetch = fetch
        self._page = page
        self._read_until = START
        self._moved: set[Item] = set()  # what the database says of these is out of date

    @property
    def is_unread(self) -> bool:
        return self._fetch is not None and self._read_until is START

    def add(self, item: Item, order: float, ticket: int) -> None:
        self._moved.add(item)
        super().add(item, order, ticket)

    def discard(self, item: Item) -> None:
        self._moved.add(item)
        if item in self._entries:
            super().discard(item)

    def first(self) -> Item | None:
        while True:
            item = super().first()
            if self._fetch is None or (item is not None and self._heap[0][:2] <= self._read_until):
                return item
            self._read_page()

    def all(self) -> list[Item]:
        while self._fetch is not None:
            self._read_page()
        return [item for _, _, item in sorted(self._entries.values())]

    def fill(self, entries: Sequence[tuple[float, int, Item]], asked: int) -> None:
        """Take the next page, for which ``asked`` entries were asked."""
        for order, ticket, item in entries:
            self._read_until = max(self._read_until, (order, ticket))
            if item not in self._moved:
                super().add(item, order, ticket)
        if len(entries) < asked:
            self._fetch = None

    def _read_page(self) -> None:
        assert self._fetch is not None
        self.fill(self._fetch(self._read_until, self._page), self._page)
        self._page = min(2 * self._page, _MAX_PAGE)


class PagedWindow(Window):
    """``entries`` has only what this transaction added. ``fetch(total)`` reads those above it."""

    def __init__(self, total: int, fetch: Callable[[int], list[WindowEntry]]) -> None:
        super().__init__()
        self.total = self._stored_total = total
        self._fetch = fetch
        self._page: list[WindowEntry] = []
        self._page_above = 0

    def fill(self, above: int, page: list[WindowEntry]) -> None:
        self._page_above, self._page = above, page

    def first_above(self, total: int) -> WindowEntry | None:
        if max(total, 0) < self._stored_total:
            if not (self._page and self._page_above <= total < self._page[-1].total):
                self.fill(total, self._fetch(total))
            if self._page:
                return self._page[bisect.bisect_left(self._page, (total + 1,))]
        return super().first_above(total)
