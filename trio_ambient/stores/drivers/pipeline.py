"""One connection to PostgreSQL, in libpq's pipeline mode, with a deadline on every wait.

psycopg's own cursors wait for the server without limit. So psycopg connects and decodes rows, and
this sends and waits.
"""

import selectors
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.errors import error_from_result
from psycopg.pq.abc import PGresult

from .driver import Row
from .escaping import unescape

_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # needs no descriptor
_SLICE_SECONDS = 0.05  # how soon a wait notices `abort`
_LIBPQ_BUFFER = 60_000


@attrs.define(eq=False)
class Statement:
    sql: str
    parameters: Sequence[bytes | None] = ()
    prepare: bool = True
    rows: list[Row] | None = None  # until it is answered


class Pipeline:
    """After any error the connection is in an unknown state: close it."""

    def __init__(self, options: Mapping[str, Any], abort: threading.Event) -> None:
        self._connection = psycopg.connect(**options)
        self._pq = self._connection.pgconn
        self._pq.enter_pipeline_mode()
        self._rows = Transformer(self._connection)
        self._abort = abort
        self._selector = _Selector()
        self._selector.register(self._pq.socket, selectors.EVENT_READ)
        self._prepared: dict[str, bytes] = {}
        self._unsent: list[Statement] = []
        # The SQL of each kind of insert, which needs the columns' types.
        self.inserts: dict[tuple[object, ...], str] = {}
        self.is_utf8 = self._pq.parameter_status(b"server_encoding") == b"UTF8"
        self.announced_pid = self._pq.backend_pid
        self.server_version = self._pq.server_version

    def send(self, statement: Statement) -> None:
        """It goes out with the next ``exchange``."""
        self._unsent.append(statement)

    def exchange(self, seconds: float) -> None:
        """Send the waiting statements, and fill in their rows. Raises the first one's error."""
        deadline = time.monotonic() + seconds
        statements, self._unsent = self._unsent, []
        expected: list[Statement | None] = []  # one for each result, in order
        unsynced = 0
        for statement in statements:
            self._hand_to_libpq(statement, expected)
            unsynced += 100 + sum(len(value or b"") for value in statement.parameters)
            # Each sync wakes us once more, so usually there is one. But libpq sends a full buffer
            # by itself, and only a sync starts the server's timer for an idle transaction.
            if unsynced > _LIBPQ_BUFFER or statement is statements[-1]:
                self._pq.pipeline_sync()
                expected.append(None)
                unsynced = 0
        for awaiting in expected:
            result = self._next_result(deadline)
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise error_from_result(result)
            if awaiting is not None:
                awaiting.rows = self._rows_of(result) if result.ntuples else []

    def ask(self, sql: str, seconds: float) -> Row:
        self.send(statement := Statement(sql, prepare=False))
        self.exchange(seconds)
        return (statement.rows or [()])[0]

    def notifications(self) -> list[tuple[int, str]]:
        """Each sender's process and payload. Waits a moment for them."""
        if self._selector.select(_SLICE_SECONDS):
            self._pq.consume_input()
        return [(each.be_pid, each.extra.decode()) for each in iter(self._pq.notifies, None)]

    def close(self) -> None:
        self._connection.close()

    def _hand_to_libpq(self, statement: Statement, expected: list[Statement | None]) -> None:
        sql, parameters = statement.sql, statement.parameters
        if not statement.prepare:
            self._pq.send_query_params(sql.encode(), parameters, result_format=pq.Format.BINARY)
        else:
            if (name := self._prepared.get(sql)) is None:
                name = self._prepared[sql] = b"ambient_%d" % len(self._prepared)
                self._pq.send_prepare(name, sql.encode())
                expected.append(None)
            self._pq.send_query_prepared(name, parameters, result_format=pq.Format.BINARY)
        expected.append(statement)

    def _next_result(self, deadline: float) -> PGresult:
        while True:  # libpq gives a None between two statements' results
            while (sending := self._pq.flush()) or self._pq.is_busy():
                self._wait(deadline, bool(sending))
            if (result := self._pq.get_result()) is not None:
                return result
            if self._pq.status == pq.ConnStatus.BAD:
                raise psycopg.OperationalError("the connection was lost")

    def _rows_of(self, result: PGresult) -> list[Row]:
        self._rows.set_pgresult(result)
        rows: list[Row] = self._rows.load_rows(0, result.ntuples, tuple)
        return rows if self.is_utf8 else [tuple(map(unescape, row)) for row in rows]

    def _wait(self, deadline: float, sending: bool) -> None:
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if sending else 0)
        self._selector.modify(self._pq.socket, events)
        while not self._selector.select(_SLICE_SECONDS):
            if self._abort.is_set() or time.monotonic() > deadline:
                raise psycopg.OperationalError("the server does not answer")
        self._selector.modify(self._pq.socket, selectors.EVENT_READ)
        self._pq.consume_input()
