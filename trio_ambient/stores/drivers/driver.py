"""What the store needs of a database. All of it blocks, and runs in the store's thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from string import Template
from typing import Any, ClassVar, Protocol

CHANNEL = "trio_ambient"
"""On which PostgreSQL carries broadcasts."""

Row = tuple[Any, ...]
Answer = Callable[[], list[Row]]
"""Waits for a statement's rows. That of a ``SELECT`` may also be called after the commit."""


class Unavailable(Exception):
    """The transaction failed for a reason that may pass: a full disk, a lock, a lost server."""


class NoRoom(Unavailable):
    """The disk is too full for this transaction. A smaller one may fit."""


class InDoubt(Unavailable):
    """The connection was lost during the commit, which may have counted.

    ``was_committed()`` finds out for certain, or raises ``Unavailable`` and can be called again.
    """

    def __init__(self, message: str, was_committed: Callable[[], bool]) -> None:
        super().__init__(message)
        self.was_committed = was_committed


class Dialect(dict[str, str]):
    """How one database spells each ``$word`` that a statement may contain.

    - ``column $in_list`` takes one parameter, a list of integers.
    - ``$indexed_by_<index>``, after a table's name, holds SQLite's planner to that index.
    - ``$for_update``, ``$for_share`` and ``$skip_locked`` lock rows on PostgreSQL.
    - ``$name``, ``$serial``, ``$number_key`` and ``$run_numbers`` are for the schema.
    """

    def __init__(self, words: Mapping[str, str], indexed_by: str) -> None:
        super().__init__(words)
        self._indexed_by = indexed_by

    def __missing__(self, word: str) -> str:
        if not word.startswith("indexed_by_"):
            raise KeyError(word)
        return self._indexed_by.format(index=word.removeprefix("indexed_by_"))

    def spell(self, sql: str) -> str:
        return Template(sql).substitute(self)


def overwrite(key: str, columns: Iterable[str]) -> str:
    """An ``on_conflict`` for ``insert``: a row that has the same ``key`` gets these columns."""
    return f"({key}) DO UPDATE SET " + ", ".join(f"{each} = excluded.{each}" for each in columns)


def insert_statement(
    table: str, columns: Sequence[str], rows: str, on_conflict: str, returning: str
) -> str:
    return (
        f"INSERT INTO {table} ({', '.join(columns)}) {rows}"
        + (f" ON CONFLICT {on_conflict}" if on_conflict else "")
        + (f" RETURNING {returning}" if returning else "")
    )


class Statements(Protocol):
    """What an application's own transaction can do too. Its SQL is that of a ``Transaction``."""

    @property
    def is_postgres(self) -> bool: ...

    def all(self, sql: str, *parameters: object) -> list[Row]: ...


class Transaction(ABC):
    """Takes SQL that both databases understand, with ``?`` for each parameter.

    The few words that differ between them are placeholders: see ``Dialect``. A text parameter is
    ASCII, or else JSON as ``values.to_json`` gives it. Either comes back unchanged.
    """

    is_postgres: ClassVar[bool]

    def __init__(self, began: float, now: float | None) -> None:
        self.began = began  # this process's monotonic clock, read no later than `now`
        self.has_users_clock = now is not None
        self._now = now
        self.notices: list[Any] = []  # for this process's listeners, after the commit
        self.broadcasts: set[str] = set()  # for other processes'

    @property
    def now(self) -> float:
        """The database's clock, in seconds since the epoch. It stands still in a transaction."""
        if self._now is None:
            self._now = self._read_clock()
        return self._now

    @abstractmethod
    def ask(self, sql: str, *parameters: object) -> Answer:
        """Statements that are asked before any answer is read share one round trip."""

    @abstractmethod
    def ask_each(self, sql: str, rows: Sequence[Sequence[object]]) -> Answer:
        """What ``sql`` selects for each row of parameters.

        All rows have the same types as the first, and none holds ``None``.
        """

    @abstractmethod
    def insert(
        self,
        table: str,
        columns: tuple[str, ...],
        rows: Sequence[Sequence[object]],
        *,
        on_conflict: str = "",
        returning: str = "",
    ) -> Answer:
        """Write many rows with few statements. The options are what follows those words in SQL."""

    @abstractmethod
    def ask_for_run_numbers(self, count: int) -> Callable[[int], Sequence[int]]:
        """Gives up to ``count`` numbers that no run of this store has had, in ascending order."""

    @abstractmethod
    def _read_clock(self) -> float: ...

    def ask_after_commit(self, sql: str, *parameters: object) -> Answer:
        """For a large ``SELECT``: no lock is held while it travels. Read it after the commit."""
        return self.ask(sql, *parameters)

    def run(self, sql: str, *parameters: object) -> None:
        """Need not wait for the database, so an error may be raised later."""
        self.ask(sql, *parameters)

    def run_each(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        """An ``UPDATE`` or a ``DELETE`` for each row of parameters, in one round trip."""
        for row in rows:
            self.ask(sql, *row)

    def all(self, sql: str, *parameters: object) -> list[Row]:
        return self.ask(sql, *parameters)()

    def select_each(self, sql: str, rows: Sequence[Sequence[object]]) -> list[Row]:
        return self.ask_each(sql, rows)()

    def one(self, sql: str, *parameters: object) -> Row | None:
        return next(iter(self.all(sql, *parameters)), None)

    def value(self, sql: str, *parameters: object) -> Any:
        row = self.one(sql, *parameters)
        return None if row is None else row[0]

    def script(self, statements: str) -> None:
        """Statements without parameters, each of which but the last ends its line with ``;``."""
        for statement in statements.split(";\n"):
            self.run(statement)


class Driver(Protocol):
    name: str  # for messages, so without any password
    broadcasts: bool  # whether other processes hear `Transaction.broadcasts`
    started_at: float  # its server's, on the monotonic clock, as of `open`

    @property
    def files(self) -> Sequence[Path]:
        """Those on this machine that it writes, which a watch must leave out."""

    def open(self, create: bool, hear: Callable[[str | None], None] | None) -> None:
        """Connect and migrate. ``hear`` gets other processes' broadcasts, from any thread.

        ``None`` means that anything may have changed.
        """

    def transaction(
        self, locks: Collection[int], writes: bool, now: float | None
    ) -> AbstractContextManager[Transaction]:
        """Commits durably on exit, and excludes all others that name one of ``locks``.

        After any error but ``InDoubt``, it has had no effect.
        """

    def look_for_changes(self) -> float | None:
        """Call ``hear`` if need be. Gives the seconds until the next look, if one is needed."""

    def interrupt(self) -> None:
        """Make a transaction under way fail soon. Called from another thread; does not block."""

    def close(self) -> None: ...
