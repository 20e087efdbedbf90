"""Journals and signals as rows."""

import json
from collections.abc import Iterable, Sequence

from ...queue.journal import Entry
from ...queue.signals import SignalName, SignalState
from ...queue.states import RunState
from ..drivers.driver import Transaction, overwrite
from ..text import name
from . import previews

_COLUMNS = ("run", "entry_key", "revision", "body")
_OVERWRITE = overwrite("run, entry_key", ["revision", "body"])
_ONE = "SELECT run, body FROM ambient_journal WHERE run = ? AND entry_key = ?"
_ALL = "SELECT body FROM ambient_journal WHERE run = ?"
_STARTS = f"""
SELECT entry_key, substr(body, 1, {previews.ENTRY_LENGTH}) FROM ambient_journal WHERE run = ?
"""
_VALUE = ',"value":"'
_CHANGED = """
SELECT body FROM ambient_journal $indexed_by_ambient_journal_revision
WHERE run + 0 = ? AND revision > 0 AND revision > ?
"""
_DEFAULTS = tuple(Entry._field_defaults.get(field) for field in Entry._fields)
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class JournalRows:
    """One transaction's view of its runs' journals."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._read: dict[tuple[int, str], Entry | None] = {}
        self._written: dict[int, dict[str, Entry]] = {}

    def prefetch(self, places: Iterable[tuple[RunState, str]]) -> None:
        wanted = {(run.number, key) for run, key in places} - self._read.keys()
        self._read.update(dict.fromkeys(wanted))
        for number, body in self._tx.select_each(_ONE, [(n, name(key)) for n, key in wanted]):
            entry = _decode(body)
            self._read[number, entry.key] = entry

    def get(self, run: RunState, key: str) -> Entry | None:
        if written := self._written.get(run.number, {}).get(key):
            return written
        self.prefetch([(run, key)])
        return self._read[run.number, key]

    def of(self, run: RunState, since: int | None) -> list[Entry]:
        if since is None:
            found = entries_of(self._tx, run.number)
        else:
            found = [_decode(body) for (body,) in self._tx.all(_CHANGED, run.number, since)]
        entries = {entry.key: entry for entry in found} | self._written.get(run.number, {})
        return [entry for entry in entries.values() if since is None or entry.revision > since]

    def put(self, run: RunState, entry: Entry) -> None:
        self._written.setdefault(run.number, {})[entry.key] = entry

    def save(self) -> None:
        rows = [
            (number, name(key), entry.revision, _body_of(entry))
            for number, entries in self._written.items()
            for key, entry in entries.items()
        ]
        self._tx.insert("ambient_journal", _COLUMNS, rows, on_conflict=_OVERWRITE)


def entries_of(tx: Transaction, number: int) -> list[Entry]:
    return [_decode(body) for (body,) in tx.all(_ALL, number)]


def brief_entries_of(tx: Transaction, number: int) -> list[Entry]:
    """A long value is a text that starts like it."""
    entries, long_otherwise = [], []
    for key, start in tx.all(_STARTS, number):
        if len(start) < previews.ENTRY_LENGTH:
            entries.append(_decode(start))
        elif _VALUE in start:
            fields, _, value = start.partition(_VALUE)
            entries.append(_decode(f"{fields}}}")._replace(value=previews.entry_value(value)))
        else:
            long_otherwise.append((number, key))
    return entries + [_decode(body) for _, body in tx.select_each(_ONE, long_otherwise)]


def _body_of(entry: Entry) -> str:
    fields = zip(Entry._fields, entry, _DEFAULTS, strict=True)
    body = {field: value for field, value, default in fields if value != default}
    if "value" in body:
        body["value"] = body.pop("value")  # last, so that the rest can be read without it
    return _encode(body)


def _decode(body: str) -> Entry:
    return Entry(**json.loads(body))


_SIGNAL_COLUMNS = ("queue", "sent_at", "topic", "identity", "bytes", "body")
_NAMED = """
SELECT body FROM ambient_signals $indexed_by_ambient_signals_topic
WHERE topic = ? AND sent_at >= ? ORDER BY sent_at LIMIT ?
"""
_OLDEST = "SELECT sent_at, bytes FROM ambient_signals WHERE queue = ? AND sent_at < ?"


class SignalRows:
    """A queue's signals, and the runs that wait for them. Changes are written at once."""

    def __init__(self, tx: Transaction, queue: str) -> None:
        self._tx = tx
        self._queue = queue

    def has(self, tenant: str | None, signal_id: str) -> bool:
        select = "SELECT 1 FROM ambient_signals WHERE identity = ?"
        return bool(self._tx.all(select, self._name(tenant, signal_id)))

    def add(self, signal: SignalState) -> None:
        identity = None if signal.id is None else self._name(signal.tenant, signal.id)
        topic = self._name(signal.tenant, signal.name)
        row = (self._queue, signal.sent_at, topic, identity, signal.bytes, _encode(signal))
        self._tx.insert("ambient_signals", _SIGNAL_COLUMNS, [row])

    def named(self, signal: SignalName, since: float, limit: int) -> list[SignalState]:
        found = self._tx.all(_NAMED, self._name(*signal), since, limit)
        return [SignalState(*json.loads(body)) for (body,) in found]

    def drop(self, before: float, limit: int) -> list[int]:
        oldest = self._tx.all(f"{_OLDEST} ORDER BY sent_at LIMIT ?", self._queue, before, limit)
        if oldest:
            delete = "DELETE FROM ambient_signals WHERE queue = ? AND sent_at <= ?"
            self._tx.run(delete, self._queue, oldest[-1][0])
        return [size for _, size in oldest]

    def set_awaited(self, run: RunState, signals: Sequence[SignalName]) -> None:
        self._tx.run("DELETE FROM ambient_signal_waits WHERE run = ?", run.number)
        rows = [(self._name(*signal), run.number) for signal in signals]
        self._tx.insert("ambient_signal_waits", ("topic", "run"), rows)

    def take_waiters(self, signal: SignalName) -> list[int]:
        delete = "DELETE FROM ambient_signal_waits WHERE topic = ? RETURNING run"
        return sorted(number for (number,) in self._tx.all(delete, self._name(*signal)))

    def _name(self, tenant: str | None, text: str) -> str:
        return name(_encode([self._queue, tenant, text]))
