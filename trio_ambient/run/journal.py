"""An attempt's copy of its run's journal: what it writes, when, and what a failure takes back."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from itertools import islice

from ..errors import AmbientError, advise_retry
from ..queue.interface import Attempt
from ..queue.journal import (
    CALL,
    CHILD,
    FAILED,
    FORGOTTEN,
    MAP,
    OWN_CALLS,
    STARTED,
    Changes,
    Entry,
    News,
    call_of,
    child_key,
)

MAX_ENTRIES = 10_000
AT_ONCE = 256
"""How many entries or children go into one commit."""
_NO_CHANGES = Changes()


class Children:
    """Those of one ``call`` or ``map``, as the queue last told of them."""

    def __init__(self) -> None:
        self.by_index: dict[int, Entry] = {}
        self.open: set[int] = set()
        self.failed: dict[int, Entry] = {}
        self.last_end = 0.0

    def update(self, index: int, child: Entry) -> None:
        self.by_index[index] = child
        self.last_end = max(self.last_end, child.finished_at or 0.0)
        (self.open.add if child.status == STARTED else self.open.discard)(index)
        if child.status == FAILED and not child.cancelled:
            self.failed[index] = child
        else:
            self.failed.pop(index, None)


class Journal:
    def __init__(self, attempt: Attempt) -> None:
        self.entries: dict[str, Entry] = {}
        self.children: dict[str, Children] = {}
        self.revision = attempt.run.revision
        self.order = 0  # the latest that was given out
        self.went_on_at = 0  # that order, when the code last got further
        self._attempt = attempt
        self._size = 0
        self._unsaved: dict[str, Entry] = {}
        self._raised: dict[int, tuple[BaseException, str]] = {}  # by `id`, with its entry's key
        self._before_cancel: dict[str, Entry] = {}

    def absorb(self, news: News) -> set[str]:
        """Gives the keys of the calls whose children have changed."""
        changed = set()
        self.revision = news.revision
        for entry in news.entries:
            if entry.kind == CHILD:
                call, index = call_of(entry.key)
                self.children.setdefault(call, Children()).update(index, entry)
                changed.add(call)
            else:
                self._keep(entry)
                self.order = max(self.order, entry.order)
        return changed

    def next_order(self) -> int:
        self.order += 1
        return self.order

    def check_room(self) -> None:
        if self._size >= MAX_ENTRIES:
            raise final_error(
                "run.too_many_entries",
                f"a run has at most {MAX_ENTRIES:,} steps and waits: use `map`, which is one, or "
                "`submit` the rest of the work as a new run",
            )

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def work_that_stands(self) -> Iterator[tuple[str, Entry]]:
        """Each such step or child, with the key of its call."""
        yield from ((key, entry) for key, entry in self.entries.items() if entry.stands)
        for key, children in self.children.items():
            yield from ((key, child) for child in children.by_index.values() if child.stands)

    def put(self, entry: Entry) -> None:
        """It is saved with the next commit."""
        self._keep(entry)
        self._unsaved[entry.key] = entry

    def commit(self, changes: Changes = _NO_CHANGES) -> Callable[[], Awaitable[float]]:
        """Save all that was ``put``. The function that is returned waits for that."""
        unsaved, self._unsaved = list(self._unsaved.values()), {}
        record = self._attempt.consumer.record
        while len(unsaved) > 4 * AT_ONCE:
            record(self._attempt, Changes(unsaved[: 4 * AT_ONCE]))
            del unsaved[: 4 * AT_ONCE]
        return record(self._attempt, Changes(unsaved, *changes[1:]))

    def cancel_children(self, call: Entry, indexes: Iterable[int] | None = None) -> None:
        if indexes is None:
            indexes = range(call.size) if call.kind == MAP else [-1]
        keys = (child_key(call.key, index) for index in indexes)
        while some := list(islice(keys, AT_ONCE)):
            self._attempt.consumer.record(self._attempt, Changes(cancel=some))

    def note_cancel(self, entry: Entry, before: Entry) -> None:
        self._before_cancel.setdefault(entry.key, before)
        self.put(entry._replace(cancelled=True, order=self.next_order()))

    def note_raised(self, error: BaseException, key: str) -> None:
        self._raised[id(error)] = (error, key)

    def prepare_retry(self, error: BaseException | None) -> None:
        """Forget the failures in the attempt's ``error``, and the cancels that followed them."""
        related = () if error is None else _related(error)
        keys = {self._raised[id(each)][1] for each in related if id(each) in self._raised}
        failures = [self.entries[key] for key in keys if self.entries[key].repeatable]
        first_failure = min((entry.order for entry in failures), default=self.order)
        for key, before in self._before_cancel.items():
            if self.entries[key].order > min(first_failure, self.went_on_at):
                self.put(before)
        for entry in list(self.entries.values()):
            if entry.order > first_failure and not entry.optional:
                self.put(entry._replace(optional=True))
        for entry in failures:
            self.put(entry.forgotten())
        if self._unsaved:
            self.commit()
        for entry in failures:
            if entry.kind in (CALL, MAP) and entry.key in self.children:
                self.cancel_children(entry, list(self.children[entry.key].failed))

    def _keep(self, entry: Entry) -> None:
        old = self.entries.get(entry.key)
        self._size += _counts(entry) - (old is not None and _counts(old))
        self.entries[entry.key] = entry


def final_error(code: str, message: str) -> AmbientError:
    """One that another attempt would only meet again."""
    return advise_retry(AmbientError(code, message), permanent=True)


def _counts(entry: Entry) -> bool:
    return entry.kind in OWN_CALLS and entry.status != FORGOTTEN


def _related(error: BaseException) -> Iterator[BaseException]:
    """The error, its causes and the members of its groups."""
    found, seen = [error], {id(error)}
    for each in found:  # grows as we go
        yield each
        members = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        context = None if each.__suppress_context__ else each.__context__
        for other in (each.__cause__, context, *members):
            if other is not None and id(other) not in seen:
                seen.add(id(other))
                found.append(other)
