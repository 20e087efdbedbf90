"""Statements on an application's own connection, as part of its transaction.

Nothing here commits, rolls back or changes a setting. Errors stay those of ``sqlite3`` or psycopg,
since the application's transaction may be broken, and it knows how to handle them.
"""

import sqlite3
import sys
from contextlib import closing
from functools import lru_cache
from typing import Any

from . import sqlite
from .driver import Row, Statements
from .escaping import escape


def statements_on(connection: Any, store: str) -> Statements:
    """``connection`` may be wrapped in Django's or SQLAlchemy's. ``store`` is for messages."""
    found = _unwrapped(connection)
    if isinstance(found, sqlite3.Connection):
        return _OnSqlite(found, store)
    psycopg = sys.modules.get("psycopg")  # whoever has such a connection has imported it
    if psycopg is not None and isinstance(found, psycopg.Connection):
        return _OnPostgres(found, store)
    kind = f"{type(found).__module__}.{type(found).__qualname__}"
    raise TypeError(f"connection must be a blocking one of sqlite3 or psycopg 3, not a {kind}")


def _unwrapped(found: Any) -> Any:
    if hasattr(found, "ensure_connection"):  # Django
        found.ensure_connection()
        return found.connection
    if hasattr(found, "run_sync"):  # SQLAlchemy on asyncio, whose methods must not be called here
        return found
    if hasattr(found, "get_bind"):  # SQLAlchemy's Session
        found = found.connection()
    if hasattr(found, "exec_driver_sql"):  # its Connection, which commits only what it has begun
        if not found.in_transaction():
            found.begin()
        found = found.connection
    return getattr(found, "driver_connection", found)


class _OnConnection:
    def __init__(self, connection: Any, store: str) -> None:
        self._connection = connection
        self._store = store

    def _fetch(self, cursor: Any, sql: str, parameters: tuple[object, ...]) -> list[Row]:
        with closing(cursor):
            try:
                rows = cursor.execute(sql, parameters).fetchall()
            except Exception as error:
                error.add_note(f"`connection` must be an open connection to {self._store}")
                raise
        # A connection may be set up to give text as bytes.
        return [tuple(v.decode() if type(v) is bytes else v for v in row) for row in rows]


class _OnSqlite(_OnConnection):
    is_postgres = False

    def all(self, sql: str, *parameters: object) -> list[Row]:
        cursor = self._connection.cursor()
        cursor.row_factory = None
        return self._fetch(cursor, sqlite.spell(sql), parameters)


class _OnPostgres(_OnConnection):
    is_postgres = True

    def all(self, sql: str, *parameters: object) -> list[Row]:
        psycopg, setting = sys.modules["psycopg"], self._connection.pgconn.parameter_status
        if not setting(b"server_encoding") == setting(b"client_encoding") == b"UTF8":
            parameters = tuple(map(escape, parameters))
        cursor = psycopg.Cursor(self._connection, row_factory=psycopg.rows.tuple_row)
        return self._fetch(cursor, _for_psycopg(sql), parameters)


@lru_cache(maxsize=32)
def _for_psycopg(sql: str) -> str:
    from .postgres import DIALECT

    return DIALECT.spell(sql).replace("?", "%s")
