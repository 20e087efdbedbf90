"""What the scheduler needs of the place where a queue's runs are kept.

In memory the table is the queue. In a store it lasts for one transaction: it loads the rows that
are asked for, and afterwards writes back those that changed. No method decides anything.
"""

import bisect
import heapq
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import attrs

from .approvals import ApprovalState
from .journal import Entry
from .messages import Message
from .signals import SignalName, SignalState
from .states import NEW, STATUS_OF, FailedAttempt, RunState

Item = TypeVar("Item")

Period = list[float]
"""From one time of acceptance to another, both included."""
ALL_TIME: Period = [-1e300, 1e300]

KeyQueueName = tuple[str, str]
"""``("key", name)`` or ``("session", name)``: the line of open runs that go one at a time."""


class Index(Protocol[Item]):
    """Items in ascending order of ``(order, ticket)``."""

    def add(self, item: Item, order: float, ticket: int) -> None: ...

    def discard(self, item: Item) -> None: ...

    def first(self) -> Item | None: ...


@attrs.define
class Totals:
    """A queue in a few numbers. Only the scheduler's transitions change them."""

    counts: dict[str, int] = attrs.Factory(lambda: dict.fromkeys([NEW, *STATUS_OF], 0))
    backlog: int = 0  # runs that count against `max_pending`, unless they are set aside
    set_aside: int = 0  # behind a long wait, or past their tenant's limit: only bytes bound these
    bytes: int = 0  # of the open runs that are neither running nor delayed
    delayed_bytes: int = 0
    tickets: int = 0  # the last one handed out: they order things that happen at the same time
    next_timer: float = math.inf  # no timer is due before this
    throttled_until: float = -math.inf
    tenants_in_turn: int = 0
    ready_without_tenant: int = 0
    turn_without_tenant: int = 0
    latest_time: float = -math.inf  # about the latest that a store's clock has shown
    wakes: int = 0  # of running runs: by this a store's other workers know to look
    has_priorities: bool = False  # a ready run may have one
    reports_dead: bool = False  # a worker has had an `on_dead`
    unreported: int = 0  # dead letters that it has yet to hear of
    next_report: float = math.inf  # none of those is due before this
    signals: int = 0
    signal_bytes: int = 0
    last_success: float | None = None  # when a run last completed
    last_signal: float = -math.inf  # when the latest was sent
    # By a summary of the budgets that runs may be waiting for: the ticket of the last to begin.
    budget_waits: dict[str, int] = attrs.Factory(dict)
    options: str = ""  # `Flow.options` of the worker that started last
    mislabelled: Period | None = None  # runs of this period may have been labelled by other options
    relabelling: Period | None = None  # likewise, and a worker is going through them

    @property
    def pending(self) -> int:
        return self.backlog - self.set_aside

    def next_ticket(self) -> int:
        self.tickets += 1
        return self.tickets


def spanning(*periods: Period | None) -> Period | None:
    times = [time for period in periods for time in period or ()]
    return [min(times), max(times)] if times else None


@attrs.define(eq=False)
class Tenant:
    """One tenant's part of a queue. It is forgotten whenever it has no runs to count."""

    name: str
    backlog: int = 0
    ready: int = 0
    running: int = 0
    turn: int | None = None  # its place among the tenants that may start a run now
    throttled_until: float | None = None
    ticket: int = 0  # orders tenants whose throttles end together

    @property
    def is_idle(self) -> bool:
        return not (self.backlog or self.running)


class HeapIndex(Generic[Item]):
    """An ``Index`` in memory. A discarded item's entry stays until it comes to the top."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Item]] = []
        self._entries: dict[Item, tuple[float, int, Item]] = {}

    def add(self, item: Item, order: float, ticket: int) -> None:
        entry = self._entries[item] = (order, ticket, item)
        heapq.heappush(self._heap, entry)

    def discard(self, item: Item) -> None:
        if self._entries.pop(item) is self._heap[0]:
            heapq.heappop(self._heap)
        elif len(self._heap) > 2 * len(self._entries) + 64:
            self._heap = sorted(self._entries.values())

    def first(self) -> Item | None:
        heap = self._heap
        while heap:
            if self._entries.get(heap[0][2]) is heap[0]:
                return heap[0][2]
            heapq.heappop(heap)
        return None


class WindowEntry(NamedTuple):
    total: int
    amount: int
    at: float
    expires_at: float


class Window:
    """A sliding window, for throttles and budgets.

    Each entry carries the running total up to itself, so "how much in the last hour?" takes one
    look-up, however long the window is.
    """

    def __init__(self) -> None:
        self.entries: list[WindowEntry] = []
        self.total = 0

    def add(self, amount: int, now: float, per: float) -> None:
        if amount > 0:
            self.total += amount
            self.entries.append(WindowEntry(self.total, amount, now, now + per))

    def free_at(self, limit: int, per: float) -> float:
        """From when less than ``limit`` has been used in the last ``per`` seconds."""
        oldest_that_matters = self.first_above(self.total - limit)
        if oldest_that_matters is None or self.used_from(oldest_that_matters) < limit:
            return -math.inf
        return oldest_that_matters.at + per

    def used_from(self, entry: WindowEntry) -> int:
        return self.total - entry.total + entry.amount

    def first_above(self, total: int) -> WindowEntry | None:
        index = bisect.bisect_left(self.entries, (total + 1,))
        return self.entries[index] if index < len(self.entries) else None


class Windows:
    """Windows in memory, by scope. Each use drops the expired entries of two, so all stay small."""

    def __init__(self) -> None:
        self._by_scope: OrderedDict[str, Window] = OrderedDict()

    def get(self, scope: str, now: float | None = None) -> Window:
        if now is not None:
            self.trim(now)
        if scope not in self._by_scope:
            self._by_scope[scope] = Window()
        return self._by_scope[scope]

    def used(self, scope: str, now: float) -> int:
        window = self.get(scope, now)
        expired = _count_expired(window, now)
        return window.used_from(window.entries[expired]) if expired < len(window.entries) else 0

    def trim(self, now: float) -> None:
        for _ in range(min(2, len(self._by_scope))):
            scope, window = self._by_scope.popitem(last=False)
            del window.entries[: _count_expired(window, now)]
            if window.entries:
                self._by_scope[scope] = window


def _count_expired(window: Window, now: float) -> int:
    return bisect.bisect(window.entries, now, key=lambda entry: entry.expires_at)


def scope_of(measure: str, tenant: str | None) -> str:
    """Names a window: ``starts`` or a budget's measure, of the whole queue or of one tenant."""
    return measure if tenant is None else f"{measure}:{tenant}"


class RunTable(Protocol):
    totals: Totals
    timers: Index[RunState]  # by `not_before`
    unreported: Index[RunState]  # dead letters, by `not_before`
    resumed: Index[RunState]  # by `number`
    ready_without_tenant: Index[RunState]  # by `rank`
    turns: Index[Tenant]  # by `turn`
    throttled: Index[Tenant]  # by `throttled_until`

    @property
    def address(self) -> Any:
        """By which other queues' messages find this one."""

    def ready(self, tenant: Tenant) -> Index[RunState]: ...

    def tenant(self, name: str) -> Tenant:
        """The same object each time, until ``release``."""

    def release(self, tenant: Tenant) -> None:
        """The tenant is idle, and need not be kept."""

    def window(self, scope: str) -> Window: ...

    def append_to_key_queue(self, line: KeyQueueName, run: RunState) -> None: ...

    def remove_from_key_queue(self, line: KeyQueueName, run: RunState) -> None: ...

    def head_of_key_queue(self, line: KeyQueueName) -> RunState | None: ...

    def tail_of_key_queue(self, line: KeyQueueName) -> RunState | None: ...

    def runs_in_key_queue(self, line: KeyQueueName) -> Sequence[RunState]: ...

    def newest_in_key_queue(self, line: KeyQueueName) -> Iterable[RunState]:
        """From its back, as far as they are at hand."""

    def original_of(self, run: RunState) -> str | None:
        """The id of the run of its tenant that has this new run's trigger, if one is remembered."""

    def insert(self, run: RunState) -> None:
        """Keep a new run, give it a number, and remember its trigger's id."""

    def join(self, batch: RunState, member: RunState) -> None:
        """Give ``member``'s trigger to ``batch``. Its id then leads to the batch."""

    def forget_triggers(self, run: RunState) -> None:
        """Let the ids of this run's triggers be delivered again."""

    def recall_triggers(self, run: RunState) -> bool:
        """Undo ``forget_triggers``. False, with no change, if all have been delivered again."""

    def add_failure(self, run: RunState, failure: FailedAttempt) -> None: ...

    def approvals_of(self, run: RunState) -> list[ApprovalState]:
        """The run's own list, oldest first: what is appended to it is kept."""

    def stopping(self, run: RunState) -> None:
        """The run's worker must be told to cancel it."""

    def ended(self, run: RunState) -> None:
        """The run has reached a final state."""

    def reopen(self, run: RunState) -> None:
        """A run that had ended is about to be open again."""

    def woken(self, run: RunState) -> None:
        """The run's worker must be told that there is news for it."""

    def run_by_id(self, run_id: str) -> RunState | None: ...

    def result_of(self, run: RunState) -> str | None: ...

    def send(self, address: Any, message: Message) -> None: ...

    def entry(self, run: RunState, key: str) -> Entry | None: ...

    def prefetch_entries(self, run: RunState, keys: Sequence[str]) -> None:
        """``entry`` is about to be asked for these."""

    def entries_of(self, run: RunState, since: int | None = None) -> Sequence[Entry]:
        """All of them, or those whose ``revision`` is above ``since``."""

    def put_entry(self, run: RunState, entry: Entry) -> None: ...

    def has_signal(self, tenant: str | None, signal_id: str) -> bool: ...

    def add_signal(self, signal: SignalState) -> None: ...

    def signals(self, name: SignalName, since: float, limit: int) -> Sequence[SignalState]:
        """The oldest that were sent at ``since`` or later."""

    def drop_signals(self, before: float, limit: int) -> Sequence[int]:
        """Delete the oldest that no open run could be given. Returns the ``bytes`` of each."""

    def await_signals(self, run: RunState, names: Sequence[SignalName]) -> None:
        """Replace the names for which ``take_signal_waiters`` gives this run."""

    def take_signal_waiters(self, name: SignalName) -> Sequence[RunState]:
        """Each is given once, until it awaits the name again."""
