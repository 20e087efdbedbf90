"""From version 2 to 3. New tables and indexes need nothing here: see ``tables.py``.

It calls none of the queue's code, because that changes with each release and this must not.
"""

import hashlib
import json
from collections import Counter
from typing import Any

from ..drivers.driver import Transaction
from .tenants_sessions import divide_among_tenants

# Release 0.2 left these in a store that it had migrated, to make processes of 0.1 fail.
_DROP_ON_POSTGRES = """
DROP VIEW IF EXISTS ambient_triggers;
DROP FUNCTION IF EXISTS ambient_was_upgraded;
DROP TABLE IF EXISTS ambient_triggers_1, ambient_starts
"""
_DROP_ON_SQLITE = """
DROP TRIGGER IF EXISTS ambient_upgraded_queue;
DROP TABLE IF EXISTS ambient_triggers;
DROP TABLE IF EXISTS ambient_starts
"""


_VERSION_3_CHANGES = """
ALTER TABLE ambient_runs ADD COLUMN parent_id $name;
ALTER TABLE ambient_runs ADD COLUMN signals_since DOUBLE PRECISION;
CREATE TABLE ambient_journal (
    run BIGINT NOT NULL, entry_key $name NOT NULL, revision BIGINT NOT NULL, body TEXT NOT NULL,
    PRIMARY KEY (run, entry_key)
)
"""
# A dead letter is among them, since it may be retried.
_BEGUN_OR_DETAILED = """
SELECT number, id, details, started_at IS NOT NULL AND (finished_at IS NULL OR state = 'dead')
FROM ambient_runs WHERE number > ? AND (details IS NOT NULL OR started_at IS NOT NULL)
ORDER BY number LIMIT 1000
"""
_FOLLOW_UPS = """
SELECT id, queue, body, (SELECT id FROM ambient_runs WHERE number = run)
FROM ambient_run_triggers WHERE id > ? AND id < ? AND source = 'submit'
"""
_ITS_EVENTS = "SELECT body FROM ambient_events WHERE invocation = ?"
_EVENTS_OF_ITS_SESSIONS = """
SELECT body FROM ambient_events
WHERE ref IN (SELECT ref FROM ambient_sessions WHERE trigger_seq = ?)
"""


def upgrade(tx: Transaction) -> None:
    tx.script(_DROP_ON_POSTGRES if tx.is_postgres else _DROP_ON_SQLITE)
    tx.script(_VERSION_3_CHANGES)
    divide_among_tenants(tx)
    for queue, text in tx.all("SELECT name, totals FROM ambient_queues"):
        totals = json.loads(text)
        totals["budget_waits"] = {"unknown": totals.get("tickets", 0)}
        tx.run("UPDATE ambient_queues SET totals = ? WHERE name = ?", json.dumps(totals), queue)
    after = 0
    while page := tx.all(_BEGUN_OR_DETAILED, after):
        after, changed = page[-1][0], []
        for number, run_id, text, may_run_again in page:
            old = json.loads(text or "{}")
            details = _renamed(old)
            if old.get("reason") == "budget":
                details["awaits_budget"] = True
            if may_run_again and _record_follow_ups(tx, number, run_id):
                details["has_journal"] = True
            if may_run_again and old.get("asked"):
                _place_questions_by_content(tx, number, run_id)
            if details != old:
                changed.append((json.dumps(details), number))
        tx.run_each("UPDATE ambient_runs SET details = ? WHERE number = ?", changed)


def _renamed(details: dict[str, Any]) -> dict[str, Any]:
    return {
        "attempts_lost_to_crashes" if field == "excused" else field: value
        for field, value in details.items()
        if field not in ("deferrals", "follow_ups", "answered")
    }


def _record_follow_ups(tx: Transaction, number: int, run_id: str) -> bool:
    """Version 2 named a handler's follow-ups by position: ``run/digest/count/round``."""
    found = [
        (row[0].split("/"), *row[1:]) for row in tx.all(_FOLLOW_UPS, f"{run_id}/", f"{run_id}0")
    ]
    by_position = [
        (int(parts[3]), int(parts[2]), parts[1], queue, body, its_id)
        for parts, queue, body, its_id in found
        if len(parts) == 4 and parts[2].isdecimal() and parts[3].isdecimal()
    ]
    counts: Counter[tuple[int, str]] = Counter()
    entries: dict[str, str] = {}
    for its_round, _, place, queue, body, its_id in sorted(by_position):
        target = _with_member(tx, number, run_id, json.loads(f'"{queue}"'), place)
        digest = _digest(target, json.loads(body)["payload"])
        counts[its_round, digest] += 1
        key = f"{digest}/{counts[its_round, digest]}"
        entry = {"key": key, "kind": "follow-up", "status": "completed", "run_id": its_id}
        entries.setdefault(key, json.dumps(entry))
    rows = [(number, key, 0, body) for key, body in entries.items()]
    tx.insert("ambient_journal", ("run", "entry_key", "revision", "body"), rows)
    return bool(rows)


def _place_questions_by_content(tx: Transaction, number: int, run_id: str) -> None:
    """It named a handler's questions in the same way."""
    counts: Counter[str] = Counter()
    select = "SELECT ticket, id, body FROM ambient_approvals WHERE run = ?"
    for _, approval_id, body in sorted(tx.all(select, number)):
        approval = json.loads(body)
        is_by_position = approval["tool"] is None and approval["place"].count("/") == 3
        if is_by_position and approval["status"] != "withdrawn" and approval["subject"]:
            target = _with_member(tx, number, run_id, "?", approval["place"].split("/")[1])
            digest = _digest(target, json.loads(approval["question"] or "null"))
            counts[digest] += 1
            approval["place"] = f"{run_id}/{digest}/{counts[digest]}"
            update = "UPDATE ambient_approvals SET body = ? WHERE id = ?"
            tx.run(update, json.dumps(approval), approval_id)


def _with_member(tx: Transaction, number: int, run_id: str, queue: str, place: str) -> str:
    """``queue``, followed by the path of the team's member that made the call, if one did.

    ``place`` has only a digest of that, so the paths in the run's events are tried.
    """
    if _hash(queue, "") != place:
        for (body,) in (*tx.all(_ITS_EVENTS, run_id), *tx.all(_EVENTS_OF_ITS_SESSIONS, number)):
            steps = json.loads(body).get("nodeInfo", {}).get("path", "").split("/")
            target = queue
            for depth in range(2, len(steps) + 1):
                target += ">" + "/".join(steps[:depth])
                if _hash(target, "") == place:
                    return target
    return queue


def _digest(queue: str, content: object) -> str:
    return _hash(queue, json.dumps(content, sort_keys=True))


def _hash(queue: str, text: str) -> str:
    spelled = ascii((queue, text))
    return hashlib.blake2s(spelled.encode(), digest_size=8).hexdigest()
