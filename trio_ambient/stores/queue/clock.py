"""What a queue does about a database whose clock is wrong for a while.

While a clock is ahead, everything that the queue dates is in the future: the starts that a throttle
counts, the end of a retry's delay, a lease. Once the clock is right again, each is dated anew, as
if it had just happened. A time that is in the future because somebody asked for it is left alone.

What is deleted cannot be mended, so pruning does not follow a leap ahead at once.
"""

import logging
import math

from ...queue.states import OPEN
from ...queue.table import Totals
from ..drivers.driver import Transaction
from .redating import Redating
from .rows import QueueName, text_of
from .tenants import ALL_QUEUES

logger = logging.getLogger("trio_ambient.stores")

_TOLERANCE_SECONDS = 60.0
_DAY = 86_400
_LEAP_SECONDS = 3600.0
_LEAP_DOUBTED_SECONDS = 3600.0

_WINDOWS = """
UPDATE ambient_windows SET expires_at = expires_at - added_at + ?, added_at = ?
WHERE queue = ? AND added_at > ?
"""
_DATED = "coalesce(started_at, accepted_at)"
# A delayed run may have been submitted for a set time, which a small step must not bring forward.
_OPEN_RUNS = f"""
UPDATE ambient_runs SET
    not_before = CASE WHEN state = 'delayed' AND {_DATED} < ? THEN not_before
        ELSE not_before - {_DATED} + ? END,
    rank = rank - {_DATED} + ?,
    started_at = started_at * 0 + ?,
    accepted_at = CASE WHEN accepted_at > ? THEN ? ELSE accepted_at END
WHERE queue = ? AND state = ? AND {_DATED} > ?
"""
# A worker that is alive renews these at once.
_LEASES = """
UPDATE ambient_runs SET lease_until = ? WHERE queue = ? AND state = 'running' AND lease_until > ?
"""
_FINISHED_RUNS = """
UPDATE ambient_runs SET finished_at = ? WHERE queue = ? AND finished_at > ? AND state <> 'dead'
"""
_THROTTLED_TENANTS = """
UPDATE ambient_tenants SET throttled_until = ? WHERE queue = ? AND throttled_until > ?
"""


def mend_if_clock_went_back(tx: Transaction, queue: QueueName, totals: Totals) -> Redating | None:
    """If it did, the queue's rows must be read again, and what it gives applied to them."""
    now, stored = tx.now, queue.stored
    if now >= totals.latest_time - _TOLERANCE_SECONDS:
        if now > totals.latest_time + _TOLERANCE_SECONDS:  # or every transaction would write
            totals.latest_time = now
        return None
    logger.warning(
        "the clock has gone back by %.0f s: the waits of queue %r now count from the new time",
        *(totals.latest_time - now, queue.text),
    )
    redating = Redating(tx, queue)
    tx.run_each(_WINDOWS, [(now, now, owner, now) for owner in (stored, ALL_QUEUES)])
    tx.run_each(_OPEN_RUNS, [(now + _DAY, *[now] * 5, stored, state, now) for state in OPEN])
    tx.run(_LEASES, now + _TOLERANCE_SECONDS, stored, now + _TOLERANCE_SECONDS)
    tx.run(_FINISHED_RUNS, now, stored, now)
    tx.run(_THROTTLED_TENANTS, now, stored, now)
    totals.latest_time, totals.next_timer, totals.throttled_until = now, now, -math.inf
    tx.run("UPDATE ambient_queues SET totals = ? WHERE name = ?", text_of(totals), stored)
    tx.broadcasts.add(queue.topic)
    return redating


class LeapWatch:
    """Tells a worker how far the clock has leapt ahead, until it has stayed there for a while.

    The time since a queue last had a worker looks like a leap too, which only delays its pruning.
    """

    def __init__(self, queue: QueueName, retention: float) -> None:
        self._queue = queue
        self._doubted_for = min(retention, _LEAP_DOUBTED_SECONDS)
        self._offset: float | None = None  # of the clock that we trust, from Trio's
        self._trusted_at = 0.0

    def doubted_seconds(self, tx: Transaction, trio_time: float) -> float:
        if self._offset is None:
            select = "SELECT seen_at FROM ambient_queue_settings WHERE name = ?"
            seen_at = tx.value(select, self._queue.stored) or tx.now
            self._offset, self._trusted_at = seen_at - trio_time, trio_time
        leap = tx.now - (trio_time + self._offset)
        if leap > _LEAP_SECONDS and trio_time < self._trusted_at + self._doubted_for:
            return float(leap)
        self._offset, self._trusted_at = tx.now - trio_time, trio_time
        return 0.0
