"""From version 1 to 2: triggers move into runs. Sessions and watermarks keep their tables.

It has its own copy of version 2's tables, and calls none of the queue's code, because those change
with each release and this must not.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from ..drivers.driver import Row, Transaction

_VERSION_2_TABLES = """
CREATE TABLE ambient_queues (
    name $name PRIMARY KEY, totals TEXT NOT NULL
);

CREATE TABLE ambient_runs (
    number $number_key, id $name NOT NULL, queue $name NOT NULL, state $name NOT NULL,
    key_name $name, session_name $name, tenant_name $name NOT NULL, position BIGINT,
    rank DOUBLE PRECISION, ticket BIGINT, not_before DOUBLE PRECISION, attempts INTEGER NOT NULL,
    bytes BIGINT NOT NULL, rerun_failed BOOLEAN NOT NULL, worker TEXT, lease BIGINT,
    lease_until DOUBLE PRECISION, accepted_at DOUBLE PRECISION NOT NULL,
    started_at DOUBLE PRECISION, finished_at DOUBLE PRECISION, details TEXT, result TEXT
);
CREATE INDEX ambient_runs_id ON ambient_runs (id);
CREATE INDEX ambient_runs_state ON ambient_runs (queue, state, (number + 0));
CREATE INDEX ambient_runs_ready ON ambient_runs (queue, tenant_name, rank, ticket)
    WHERE state = 'ready';
CREATE INDEX ambient_runs_timer ON ambient_runs (queue, not_before, ticket)
    WHERE state = 'delayed' OR state = 'sleeping' OR state = 'suspended';
CREATE INDEX ambient_runs_key ON ambient_runs (queue, key_name, position)
    WHERE position IS NOT NULL AND key_name IS NOT NULL;
CREATE INDEX ambient_runs_session ON ambient_runs (queue, session_name, position)
    WHERE position IS NOT NULL AND session_name IS NOT NULL;
CREATE INDEX ambient_runs_expiry ON ambient_runs (queue, finished_at)
    WHERE finished_at IS NOT NULL AND state <> 'dead';
CREATE INDEX ambient_runs_of_key ON ambient_runs ((queue || '"' || key_name), (-number))
    WHERE key_name >= '';
CREATE INDEX ambient_runs_of_tenant ON ambient_runs ((queue || '"' || tenant_name), (-number))
    WHERE tenant_name <> '';

CREATE TABLE ambient_run_triggers (
    run BIGINT NOT NULL, position INTEGER NOT NULL, queue $name NOT NULL, source $name NOT NULL,
    id $name NOT NULL, remembered BOOLEAN NOT NULL, former_run $name, body TEXT NOT NULL,
    PRIMARY KEY (run, position)
);
CREATE INDEX ambient_run_triggers_id ON ambient_run_triggers (id, source, queue);
CREATE INDEX ambient_run_triggers_source
    ON ambient_run_triggers ((queue || '"' || source), (-run));
CREATE INDEX ambient_run_triggers_former ON ambient_run_triggers (former_run)
    WHERE former_run IS NOT NULL;

CREATE TABLE ambient_failures (
    seq $serial, run BIGINT NOT NULL, failure TEXT NOT NULL
);
CREATE INDEX ambient_failures_run ON ambient_failures (run);

CREATE TABLE ambient_deaths (worker TEXT PRIMARY KEY, found_at DOUBLE PRECISION NOT NULL);

CREATE TABLE ambient_tenants (
    queue $name NOT NULL, name $name NOT NULL, full_name TEXT NOT NULL, backlog BIGINT NOT NULL,
    ready BIGINT NOT NULL, running BIGINT NOT NULL, turn BIGINT, throttled_until DOUBLE PRECISION,
    ticket BIGINT NOT NULL, PRIMARY KEY (queue, name)
);
CREATE INDEX ambient_tenants_turn ON ambient_tenants (queue, turn) WHERE turn IS NOT NULL;
CREATE INDEX ambient_tenants_throttled ON ambient_tenants (queue, throttled_until, ticket)
    WHERE throttled_until IS NOT NULL;

CREATE TABLE ambient_windows (
    queue $name NOT NULL, scope $name NOT NULL, total BIGINT NOT NULL, amount BIGINT NOT NULL,
    added_at DOUBLE PRECISION NOT NULL, expires_at DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (queue, scope, total)
);
CREATE INDEX ambient_windows_expiry ON ambient_windows (expires_at);

CREATE TABLE ambient_cursors (
    name $name PRIMARY KEY, value TEXT, holder BIGINT, held_until DOUBLE PRECISION
);

CREATE TABLE ambient_approvals (
    id $name PRIMARY KEY, run BIGINT NOT NULL, queue $name NOT NULL, ticket BIGINT NOT NULL,
    open_until DOUBLE PRECISION, body TEXT NOT NULL
);
CREATE INDEX ambient_approvals_run ON ambient_approvals (run);
CREATE INDEX ambient_approvals_open ON ambient_approvals (queue, ticket)
    WHERE open_until IS NOT NULL;

CREATE TABLE ambient_schedules (
    queue $name NOT NULL, name $name NOT NULL, definition TEXT NOT NULL, cursor_at BIGINT NOT NULL,
    next_tick BIGINT, revision BIGINT NOT NULL, PRIMARY KEY (queue, name)
);
CREATE INDEX ambient_schedules_tick ON ambient_schedules (queue, next_tick)
    WHERE next_tick IS NOT NULL;

DROP INDEX ambient_sessions_user;
CREATE INDEX ambient_sessions_user ON ambient_sessions ((app_name || '"' || user_id));

$run_numbers
"""

_PAGE = 200
_YEAR = 366 * 86_400
_OLD = (
    "seq, queue, key_name, session_name, state, due, accepted_at, burst_began, attempts, lease,"
    " replaced, failures, body"
)
_RUN_COLUMNS = (
    *("number", "id", "queue", "state", "key_name", "session_name", "tenant_name", "position"),
    *("rank", "ticket", "not_before", "attempts", "bytes", "rerun_failed", "lease", "lease_until"),
    *("accepted_at", "finished_at", "details"),
)

_COPY = f"""
INSERT INTO ambient_run_triggers (run, position, queue, source, id, remembered, body)
SELECT seq, 0, queue, source, id, forgotten = 0, body FROM ambient_triggers;

INSERT INTO ambient_windows (queue, scope, total, amount, added_at, expires_at)
SELECT queue, 'starts',
    sum(runs) OVER (PARTITION BY queue ORDER BY started_at ROWS UNBOUNDED PRECEDING),
    runs, started_at, started_at + {_YEAR}
FROM ambient_starts;

UPDATE ambient_sessions SET per_trigger = 2
WHERE per_trigger = 1 AND EXISTS (SELECT 1 FROM ambient_runs WHERE number = trigger_seq);

DROP TABLE ambient_triggers;
DROP TABLE ambient_starts
"""


def upgrade(tx: Transaction) -> None:
    tx.script(_VERSION_2_TABLES)
    if tx.is_postgres:
        tx.script("LOCK TABLE ambient_triggers, ambient_starts, ambient_sessions")
        last = tx.value("SELECT last_value FROM ambient_triggers_seq_seq")
        tx.all("SELECT setval('ambient_run_numbers', ?)", last)
    else:
        last = tx.value("SELECT seq FROM sqlite_sequence WHERE name = 'ambient_triggers'") or 0
        tx.run("UPDATE ambient_run_numbers SET last = ?", last)
    counts: dict[str, Counter[str]] = {}
    for page in _pages(tx):
        runs = [_as_run(row) for row in page]
        tx.insert("ambient_runs", _RUN_COLUMNS, runs)
        tx.insert("ambient_failures", ("run", "failure"), _failures(page))
        for run in runs:
            queue, state, size, finished_at = run[2], run[3], run[12], run[17]
            counts.setdefault(queue, Counter())[state] += 1
            counts[queue]["bytes"] += size if finished_at is None and state != "running" else 0
    queues = [(queue, _totals(found, last)) for queue, found in counts.items()]
    tx.insert("ambient_queues", ("name", "totals"), queues)
    tx.script(_COPY)


def _pages(tx: Transaction) -> Iterator[list[Row]]:
    after = 0
    select = f"SELECT {_OLD} FROM ambient_triggers WHERE seq > ? ORDER BY seq LIMIT {_PAGE}"
    while page := tx.all(select, after):
        yield page
        after = page[-1][0]


def _as_run(row: Row) -> Row:
    """Version 1's ``due`` was the rank, the timer, the lease's end and the time of finishing."""
    seq, queue, key, session, old, due, accepted_at, burst, attempts, lease, replaced, _, body = row
    found = _without_payload(body)
    is_open = old in ("waiting", "ready", "running")
    state = {"waiting": "blocked", "ready": "ready" if due <= accepted_at else "sleeping"}.get(
        old, old
    )
    not_before = due if state in ("blocked", "sleeping") and due > accepted_at else None
    if found["unsorted"] and state in ("ready", "sleeping"):
        state, not_before = "incoming", None
    details = {
        "key": found["key"],
        "session": found["session"],
        "unclassified": found["unsorted"] or None,
        "gathering_since": burst if not_before else None,
        "reason": not_before and ("retry" if burst is None else "debounce"),
        "stop" if is_open else "note": "replaced by a newer trigger" if replaced else None,
    }
    return (
        *(seq, _invocation_id(found), queue, state, key, session, ""),
        seq if is_open and (key is not None or session is not None) else None,
        accepted_at if state == "running" else due,
        *(seq, not_before, attempts, 1024 + len(body), found["rerunFailed"]),
        *((lease, due) if state == "running" else (None, None)),
        *(accepted_at, None if is_open else due),
        json.dumps({name: value for name, value in details.items() if value is not None}),
    )


def _without_payload(body: str) -> dict[str, Any]:
    """The fields on both sides of the payload, which may be large and slow to parse."""
    head, tail = body[: body.index(',"payload":')], body[body.rindex(',"receivedAt":') :]
    found: dict[str, Any] = json.loads(head + tail)
    return found


def _invocation_id(found: dict[str, Any]) -> str:
    """As version 1 derived it. The run's events and its session are stored under it."""
    received_at = datetime.fromisoformat(found["receivedAt"]).timestamp()
    identity = ascii((found["source"], found["id"], received_at))
    h = hashlib.blake2s(identity.encode(), digest_size=16).hexdigest()
    return f"e-{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:]}"


def _failures(page: list[Row]) -> list[Row]:
    found = [(row[0], json.loads(line)) for row in page for line in row[11].splitlines()]
    fields = ("attempt", "at", "error", "traceback")
    return [(seq, json.dumps([failure[name] for name in fields])) for seq, failure in found]


def _totals(counts: Counter[str], last_number: int) -> str:
    totals = {
        "bytes": counts.pop("bytes"),
        "counts": counts,
        "backlog": sum(counts[state] for state in ("incoming", "blocked", "sleeping", "ready")),
        "tickets": last_number,
        "next_timer": 0,  # zero makes the first worker work out the real time
        "ready_without_tenant": counts["ready"],
    }
    return json.dumps(totals)
