"""PostgreSQL: one connection for transactions, and one that listens to other replicas."""

import json
import math
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from ...errors import AmbientError
from .. import schema
from .driver import (
    CHANNEL,
    Answer,
    Dialect,
    InDoubt,
    NoRoom,
    Row,
    Transaction,
    Unavailable,
    insert_statement,
)
from .escaping import escape
from .pipeline import Pipeline, Statement

MIN_VERSION = 12
SETUP_SECONDS = 5.0  # for the answer to a statement that takes no lock
SILENCE_SECONDS = 20.0  # for any other. The server's own statement_timeout comes first
PING_EVERY_SECONDS = 5.0

_WRITER_LOCK = int.from_bytes(b"TrAw")  # shared by all our transactions, which it marks as ours
_MIGRATION_LOCK = int.from_bytes(b"TrAmbSch")
_MIGRATION_SECONDS = 600.0

_CONNECT_DEFAULTS = {
    "application_name": "trio_ambient",
    "connect_timeout": 3,
    "keepalives_idle": 10,
    "keepalives_interval": 2,
    "tcp_user_timeout": 10_000,
}

_SETTINGS = {
    # A replica that freezes inside a transaction must not keep its locks from the rest.
    "idle_in_transaction_session_timeout": "'2s'",
    "lock_timeout": "'2500ms'",  # see `_END_FROZEN_TRANSACTIONS`
    "statement_timeout": "'15s'",
    "default_transaction_isolation": "'read committed'",
    # A webhook's 200 means "synced". A server's stricter setting is kept.
    "synchronous_commit": "replace(current_setting('synchronous_commit'), 'off', 'on')",
    # A queue's size swings faster than its statistics: a plan made while it was empty would scan it
    # once it is full. Every statement here has its index, so the other plans are ruled out.
    "plan_cache_mode": "'force_generic_plan'",
    "jit": "'off'",
    **{
        f"enable_{plan}": "'off'"
        for plan in ("seqscan", "bitmapscan", "sort", "hashjoin", "mergejoin")
    },
}
_APPLY_SETTINGS = "SELECT pg_backend_pid(), " + ", ".join(
    f"set_config('{name}', {value}, false)" for name, value in _SETTINGS.items()
)
_RESET_SETTINGS = "SELECT " + ", ".join(f"set_config('{name}', NULL, false)" for name in _SETTINGS)

_LOCK_AND_READ_CLOCK = f"""
SELECT date_part('epoch', clock_timestamp()), pg_advisory_xact_lock_shared({_WRITER_LOCK}) IS NULL
FROM (SELECT count(pg_advisory_xact_lock(name)) FROM unnest($1::bigint[]) AS name) AS locked
"""
# No timeout of the server's fires while it is in the middle of a message to or from a frozen
# replica. So whoever has waited too long for a lock disconnects such replicas.
_END_FROZEN_TRANSACTIONS = f"""
SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE datname = current_database() AND usename = current_user
    AND wait_event IN ('ClientRead', 'ClientWrite') AND state_change < now() - interval '2s'
    AND pid IN (
        SELECT pid FROM pg_locks
        WHERE locktype = 'advisory' AND classid = 0 AND objid = {_WRITER_LOCK} AND objsubid = 1
    )
"""
# Each transaction that wrote anything leaves its number, so that we can tell whether it committed
# if the reply is lost. Asking also refuses that number: should the transaction still be on its way
# to the server, it then fails for its NULL.
_NOTE_COMMIT = """
INSERT INTO ambient_commits AS c (writer, committed, refused, written_at)
SELECT ?::bigint, ?::bigint, 0, date_part('epoch', now())
WHERE txid_current_if_assigned() IS NOT NULL
ON CONFLICT (writer) DO UPDATE SET written_at = excluded.written_at,
    committed = CASE WHEN c.refused < excluded.committed THEN excluded.committed END
"""
_ASK_ABOUT_COMMIT = """
INSERT INTO ambient_commits (writer, committed, refused, written_at)
VALUES (?, 0, ?, date_part('epoch', now()))
ON CONFLICT (writer) DO UPDATE SET refused = excluded.refused RETURNING committed
"""
_FORGET_OLD_WRITERS = """
DELETE FROM ambient_commits WHERE written_at < date_part('epoch', now() - interval '30 days')
"""
_REFUSALS = (
    psycopg.DataError,
    psycopg.IntegrityError,
    psycopg.ProgrammingError,
    psycopg.errors.ProgramLimitExceeded,
)
_UPTIME = "SELECT abs(date_part('epoch', now() - pg_postmaster_start_time()))"
_NOTIFY = f"SELECT pg_notify('{CHANNEL}', $1)"
_COLUMN_TYPES = """
SELECT attname::text, format_type(atttypid, NULL) FROM pg_attribute WHERE attrelid = $1::regclass
"""
DIALECT = Dialect(
    {
        "in_list": "= ANY(?)",
        "for_update": "FOR UPDATE",
        "for_share": "FOR SHARE",
        "skip_locked": "SKIP LOCKED",
        "name": 'TEXT COLLATE "C"',
        "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "number_key": "BIGINT PRIMARY KEY",
        "run_numbers": "CREATE SEQUENCE IF NOT EXISTS ambient_run_numbers",
    },
    indexed_by="",  # the connection's settings leave the planner no other choice
)
_SQL_TYPES = {str: "text", int: "bigint", float: "float8", bool: "boolean"}
# A group of rows travels as one JSON parameter, so one prepared statement serves any number.
_EACH_ROW = "jsonb_array_elements($1::jsonb) AS each (item)"
_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")
).encode


def _parse(url: str) -> dict[str, Any]:
    # psycopg's messages quote the URL, and a stray "@" or "/" moves part of a password into the
    # host, the port or the database's name, which are then quoted too.
    with suppress(psycopg.Error, UnicodeError):
        found = conninfo_to_dict(url)
        ports = str(found.get("port", "")).replace(",", "") or "0"
        if ports.isdigit() and "@" not in f"{found.get('host')}{found.get('dbname')}":
            # Of several hosts, only the primary is of any use.
            primary = (
                {"target_session_attrs": "read-write"} if "," in str(found.get("host")) else {}
            )
            return _CONNECT_DEFAULTS | primary | found | {"client_encoding": "UTF8"}
    raise AmbientError(
        "store.bad_url", "the PostgreSQL URL is malformed: percent-encode any @ / % in its password"
    )


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


class PostgresDriver:
    broadcasts = True
    files = ()
    started_at = -math.inf

    def __init__(self, url: str) -> None:
        self._options = _parse(url)
        where = ":".join(str(self._options.get(part, "")) for part in ("host", "port"))
        self.name = f"PostgreSQL at {where.rstrip(':')}/{self._options.get('dbname', '')}"
        self._pipeline: Pipeline | None = None
        self._backend = 0
        self._writer = secrets.randbits(63)
        self._transactions = 0
        self._was_kept_waiting = False
        self._closing = threading.Event()
        self._listener: threading.Thread | None = None

    def open(self, create: bool, hear: Callable[[str | None], None] | None) -> None:
        try:
            self._pipeline = self._connect(check=True)
            self.started_at = time.monotonic() - self._pipeline.ask(_UPTIME, SETUP_SECONDS)[0]
            self._migrate(self._pipeline, create)
        except (psycopg.Error, OSError, Unavailable) as error:
            message = f"cannot open {self.name}: {_first_line(error)}"
            raise AmbientError("store.unavailable", message) from None
        if hear is not None:
            self._listener = threading.Thread(
                target=self._listen, args=(hear,), name="trio_ambient listener", daemon=True
            )
            self._listener.start()

    @contextmanager
    def transaction(
        self, locks: Collection[int], writes: bool, now: float | None
    ) -> Iterator[Transaction]:
        number = self._transactions = self._transactions + 1
        was_committed = partial(self._was_committed, number) if writes else None
        with self._transaction(locks, now, was_committed) as tx:
            yield tx
            if writes:
                if number % 1000 == 1:
                    tx.run(_FORGET_OLD_WRITERS)
                tx.run(_NOTE_COMMIT, self._writer, number)

    @contextmanager
    def _transaction(
        self,
        locks: Collection[int],
        now: float | None,
        was_committed: Callable[["PostgresTransaction"], bool] | None,
        patience: float | None = None,
    ) -> Iterator["PostgresTransaction"]:
        tx = None
        try:
            pipeline, self._pipeline = self._pipeline or self._connect(), None
            try:
                seconds = patience or SILENCE_SECONDS
                tx = PostgresTransaction(pipeline, locks, time.monotonic(), now, seconds)
                yield tx
                tx.commit()
                self._pipeline = pipeline
            finally:
                # Closing also rolls back. A new connection may reach a new primary, or be rid of a
                # read-only setting that was in force when this one was opened.
                if self._pipeline is None:
                    pipeline.close()
        except (psycopg.Error, OSError) as error:
            if was_committed and tx and tx.may_have_committed(error):
                raise InDoubt(_first_line(error), partial(was_committed, tx)) from None
            if isinstance(error, _REFUSALS):
                raise
            self._was_kept_waiting |= isinstance(error, psycopg.errors.LockNotAvailable)
            is_full = isinstance(error, psycopg.errors.DiskFull)
            raise (NoRoom if is_full else Unavailable)(_first_line(error)) from None

    def look_for_changes(self) -> None:
        """The listener's thread hears of them."""

    def interrupt(self) -> None:
        self._closing.set()

    def close(self) -> None:
        self._closing.set()
        if (pipeline := self._pipeline) is not None:
            if pipeline.announced_pid != self._backend:  # a pooler keeps the session for others
                with suppress(psycopg.Error, OSError):
                    pipeline.ask(_RESET_SETTINGS, SETUP_SECONDS)
            pipeline.close()
        if self._listener is not None:
            self._listener.join(0.2)

    def _was_committed(self, number: int, lost: "PostgresTransaction") -> bool:
        with self._transaction((), None, None) as tx:
            if committed := tx.value(_ASK_ABOUT_COMMIT, self._writer, number) == number:
                tx.ask_again(lost)
        return bool(committed)

    def _connect(self, check: bool = False) -> Pipeline:
        pipeline = Pipeline(self._options, self._closing)
        try:
            if check:
                self._check_server(pipeline)
            # A pooler may hand us a session that still has its former client's statements.
            pipeline.send(Statement("DEALLOCATE ALL", prepare=False))
            self._backend = pipeline.ask(_APPLY_SETTINGS, SETUP_SECONDS)[0]
            if self._was_kept_waiting:
                self._was_kept_waiting = False
                pipeline.ask(_END_FROZEN_TRANSACTIONS, SETUP_SECONDS)
        except BaseException:
            pipeline.close()
            raise
        return pipeline

    def _check_server(self, pipeline: Pipeline) -> None:
        if (major := pipeline.server_version // 10_000) < MIN_VERSION:
            problem = f"is version {major}, and a store needs {MIN_VERSION} or later"
        elif self._is_behind_transaction_pooler(pipeline):
            problem = (
                "is behind a pooler in transaction mode, such as PgBouncer's. A store needs a "
                "session of its own for LISTEN, its timeouts and its prepared statements: connect "
                "directly, or through a pool in session mode"
            )
        else:
            return
        raise AmbientError("store.unsupported", f"{self.name} {problem}")

    def _is_behind_transaction_pooler(self, pipeline: Pipeline) -> bool:
        """Then two clients share a server process, or one client moves between several."""
        whose = "SELECT pg_backend_pid()"
        if (mine := pipeline.ask(whose, SETUP_SECONDS)) == (pipeline.announced_pid,):
            return False  # a pooler announces an id of its own
        with closing(Pipeline(self._options, self._closing)) as other:
            return any(
                other.ask(whose, SETUP_SECONDS) == mine
                or pipeline.ask(whose, SETUP_SECONDS) != mine
                for _ in range(5)
            )

    def _migrate(self, pipeline: Pipeline, create: bool) -> None:
        """Takes no lock on a store that is up to date."""
        if pipeline.ask("SELECT to_regclass('ambient_schema') IS NULL", SETUP_SECONDS)[0]:
            if not create:
                raise schema.not_found(self.name)
        else:
            (version,) = pipeline.ask("SELECT version FROM ambient_schema", SILENCE_SECONDS)
            schema.check_version(version, self.name)
            if version == schema.VERSION:
                return
        with self._transaction((), None, None, _MIGRATION_SECONDS) as tx:
            tx.script(
                f"SET LOCAL statement_timeout = '{_MIGRATION_SECONDS:g}s';\n"
                "SET LOCAL lock_timeout = 0;\n"
                "SET LOCAL idle_in_transaction_session_timeout = '5s';\n"
                f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK}) IS NULL;\n"
                "CREATE TABLE IF NOT EXISTS ambient_schema AS SELECT 0 AS version;\n"
                # It has no key, so a publication of all tables would forbid updating it.
                "ALTER TABLE ambient_schema REPLICA IDENTITY FULL"
            )
            version = tx.value("SELECT version FROM ambient_schema")  # another may have been first
            schema.check_version(version, self.name)
            schema.migrate(tx, version)
            tx.run("UPDATE ambient_schema SET version = ?", schema.VERSION)

    def _listen(self, hear: Callable[[str | None], None]) -> None:
        while not self._closing.is_set():
            # Errors are not logged here, because the store's transactions report the same outage.
            with (
                suppress(psycopg.Error, OSError),
                closing(Pipeline(self._options, self._closing)) as pipeline,
            ):
                pipeline.ask(f"LISTEN {CHANNEL}", SETUP_SECONDS)
                # We may have missed notifications, so everyone must look again.
                hear(None)
                self._pass_on_broadcasts(pipeline, hear)
            self._closing.wait(0.5)

    def _pass_on_broadcasts(self, pipeline: Pipeline, hear: Callable[[str | None], None]) -> None:
        pinged = time.monotonic()
        while not self._closing.is_set():
            for sender, message in pipeline.notifications():
                if sender != self._backend:
                    hear(message)
            if time.monotonic() > pinged + PING_EVERY_SECONDS:
                # A ping, because a dead connection looks just like an idle one.
                pipeline.ask("SELECT 1", SETUP_SECONDS)
                pinged = time.monotonic()


def _spell(sql: str, parameter: Callable[[int], str]) -> str:
    """``parameter(n)`` takes the place of each ``?``, counted from 0."""
    first, *rest = DIALECT.spell(sql).split("?")
    return first + "".join(parameter(index) + text for index, text in enumerate(rest))


def _items(types: Iterable[str]) -> list[str]:
    """The fields of one of ``_EACH_ROW``."""
    return [f"(item->>{index})::{kind}" for index, kind in enumerate(types)]


@lru_cache(maxsize=256)
def _for_one(sql: str) -> str:
    return _spell(sql, lambda index: f"${index + 1}")


@lru_cache(maxsize=256)
def _select_for_each(sql: str, types: tuple[type, ...]) -> str:
    select = _spell(sql, _items(_SQL_TYPES[each] for each in types).__getitem__)
    # OFFSET 0 stops the planner from making a join of it, which might read the whole table.
    return f"SELECT found.* FROM {_EACH_ROW}, LATERAL ({select} OFFSET 0) AS found"


def _as_text(value: object) -> bytes | None:
    if value is None:
        return None
    return ("{" + ",".join(map(str, value)) + "}" if type(value) is list else str(value)).encode()


def _as_json(rows: Sequence[Sequence[object]]) -> bytes:
    try:
        return _encode(rows).encode()
    except ValueError:  # JSON has no infinity, but a cast takes it as text
        finite = [[str(v) if v in (math.inf, -math.inf) else v for v in row] for row in rows]
        return _encode(finite).encode()


class PostgresTransaction(Transaction):
    is_postgres = True

    def __init__(
        self,
        pipeline: Pipeline,
        locks: Collection[int],
        began: float,
        now: float | None,
        patience: float,
    ) -> None:
        super().__init__(began, now)
        self._pipeline = pipeline
        self._patience = patience
        self._asked: list[Statement] = []
        self._after_commit: list[Statement] = []
        self._commit: Statement | None = None
        pipeline.send(Statement("BEGIN"))
        # All locks first and in order, so that two replicas cannot each hold what the other needs.
        self._clock = self._send(_LOCK_AND_READ_CLOCK, [_as_text(sorted(locks))])

    def ask(self, sql: str, *parameters: object) -> Answer:
        return self._send(_for_one(sql), self._texts(parameters))

    def ask_after_commit(self, sql: str, *parameters: object) -> Answer:
        self._after_commit.append(statement := Statement(_for_one(sql), self._texts(parameters)))
        return partial(self._rows_of, statement)

    def ask_each(self, sql: str, rows: Sequence[Sequence[object]]) -> Answer:
        if not rows:
            return list
        return self._send(_select_for_each(sql, tuple(map(type, rows[0]))), [self._json(rows)])

    def insert(
        self,
        table: str,
        columns: tuple[str, ...],
        rows: Sequence[Sequence[object]],
        *,
        on_conflict: str = "",
        returning: str = "",
    ) -> Answer:
        if not rows:
            return list
        key = (table, columns, on_conflict, returning)
        if (sql := self._pipeline.inserts.get(key)) is None:
            types: dict[str, str] = dict(self._send(_COLUMN_TYPES, [table.encode()])())
            select = f"SELECT {', '.join(_items(types[each] for each in columns))} FROM {_EACH_ROW}"
            sql = insert_statement(table, columns, select, on_conflict, returning)
            self._pipeline.inserts[key] = sql
        return self._send(sql, [self._json(rows)])

    def ask_for_run_numbers(self, count: int) -> Callable[[int], Sequence[int]]:
        next_ones = "SELECT nextval('ambient_run_numbers') FROM generate_series(1, ?::integer)"
        answer = self.ask(next_ones, count) if count else list
        return lambda used: [number for (number,) in answer()[:used]]

    def script(self, statements: str) -> None:
        for statement in DIALECT.spell(statements).split(";\n"):
            self._pipeline.send(Statement(statement, prepare=False))
        self._pipeline.exchange(self._patience)

    def commit(self) -> None:
        for message in self.broadcasts:
            self._pipeline.send(Statement(_NOTIFY, [message.encode()]))
        self._commit = Statement("COMMIT")
        for statement in (self._commit, *self._after_commit):
            self._pipeline.send(statement)
        self._pipeline.exchange(self._patience)

    def may_have_committed(self, error: Exception) -> bool:
        if self._commit is None:
            return False
        was_refused = (
            isinstance(error, psycopg.Error) and error.diag.severity_nonlocalized == "ERROR"
        )
        return self._commit.rows is not None or not was_refused

    def ask_again(self, lost: "PostgresTransaction") -> None:
        """Fetch the answers that were lost together with the reply to a commit."""
        for statement in (*lost._asked, *lost._after_commit):
            if statement.rows is None and statement.sql.lstrip().startswith("SELECT"):
                self._after_commit.append(statement)

    def _read_clock(self) -> float:
        return float(self._clock()[0][0])

    def _send(self, sql: str, parameters: Sequence[bytes | None]) -> Answer:
        self._asked.append(statement := Statement(sql, parameters))
        self._pipeline.send(statement)
        return partial(self._rows_of, statement)

    def _rows_of(self, statement: Statement) -> list[Row]:
        if statement.rows is None:
            self._pipeline.exchange(self._patience)
        assert statement.rows is not None, "this is answered only after the commit"
        return statement.rows

    def _texts(self, values: Iterable[object]) -> list[bytes | None]:
        return [*map(_as_text, values if self._pipeline.is_utf8 else map(escape, values))]

    def _json(self, rows: Sequence[Sequence[object]]) -> bytes:
        return _as_json(rows if self._pipeline.is_utf8 else [[*map(escape, row)] for row in rows])
