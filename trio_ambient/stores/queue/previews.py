"""The start of runs' payloads and results, for a list. A page of batches may hold a gigabyte."""

import json
import re
from collections.abc import Collection

from ...events import TriggerEvent
from ...queue.records import as_date
from ...queue.states import RunState
from ..drivers.driver import Transaction
from ..text import readable
from .rows import body_of

LENGTH = 4000
"""How many characters are read of a trigger's or a result's JSON."""
ENTRY_LENGTH = 1500
"""And of an entry of a journal, which may have one for each of many children."""

_LABELS = "SELECT run, position, source, id FROM ambient_run_triggers WHERE run $in_list"
_START = f"""
SELECT run, substr(body, 1, {LENGTH}) FROM ambient_run_triggers WHERE run = ? AND position = ?
"""
_ESCAPES = re.compile(r"(?:\\u[0-9a-f]{4}|\\[^u])+")


def result(start: str | None) -> str | None:
    """As JSON: the result itself if it is short, or else a text that starts like it."""
    return start if start is None or len(start) < LENGTH else json.dumps(_as_text(start))


def entry_value(start: str) -> str:
    """As JSON. In an entry's body a value is JSON inside a JSON text, so it is escaped twice."""
    return json.dumps(_as_text(_as_text(start).removesuffix("…")))


def load_bodies(tx: Transaction, runs: Collection[RunState]) -> dict[int, list[str]]:
    """As ``rows.load_bodies``. Only each run's newest trigger has a payload, which may be cut."""
    labels: dict[int, list[tuple[int, str, str]]] = {run.number: [] for run in runs}
    for number, position, source, id in sorted(tx.all(_LABELS, list(labels))):
        labels[number].append((position, source, id))
    newest = [(number, its[-1][0]) for number, its in labels.items() if its]
    starts: dict[int, str] = dict(tx.select_each(_START, newest))
    bodies: dict[int, list[str]] = {number: [] for number in labels}
    for run in runs:
        if (start := starts.get(run.number)) is not None:
            *older, (_, source, id) = labels[run.number]
            bodies[run.number] = [_stand_in(run, source, id, None) for _, source, id in older]
            is_whole = len(start) < LENGTH
            bodies[run.number] += [start if is_whole else _stand_in(run, source, id, _cut(start))]
    return bodies


def _stand_in(run: RunState, source: str, id: str, payload: object) -> str:
    at = as_date(run.accepted_at)
    return body_of(TriggerEvent(readable(source), payload, id=readable(id), received_at=at))


def _cut(start: str) -> object:
    """The payload in the start of a body. It may be whole, if the headers are what is long."""
    text = start.partition('"payload":')[2].lstrip()
    try:
        return json.JSONDecoder().raw_decode(text)[0]
    except (ValueError, RecursionError):
        return _as_text(text)


def _as_text(start: str) -> str:
    return _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), start.removeprefix('"')) + "…"
