"""What a queue's workers leave in the store for processes that do not have their options."""

import math
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import attrs

from ...errors import AmbientError
from ...queue.states import DEAD, OPEN
from ..database import Database
from ..drivers.driver import Statements, Transaction, overwrite
from ..text import name, readable
from .rows import QueueName, totals_of

# The default bounds of a store's queue.
MAX_BACKLOG = 100_000
MAX_BACKLOG_BYTES = 8 * 2**30

RECORDED_EVERY_SECONDS = 60.0


class QueueSettings(NamedTuple):
    retention: float  # for whoever prunes the queue once nobody runs it
    # For clients.
    max_pending: int = MAX_BACKLOG
    max_pending_bytes: int = MAX_BACKLOG_BYTES
    has_tenants: bool | None = None
    app_name: str | None = None  # of its agent's sessions, as a stored name: for erasures


def record(tx: Transaction, queue: QueueName, settings: QueueSettings) -> None:
    """``seen_at`` also shows that a worker is alive, so this is repeated."""
    columns = (*QueueSettings._fields, "seen_at")
    row = (queue.stored, *settings, tx.now)
    tx.insert(
        "ambient_queue_settings", ("name", *columns), [row], on_conflict=overwrite("name", columns)
    )


def has_tenants(tx: Statements, queue: str) -> bool | None:
    """``None`` until its first worker has started."""
    rows = tx.all("SELECT has_tenants FROM ambient_queue_settings WHERE name = ?", queue)
    return None if not rows or rows[0][0] is None else bool(rows[0][0])


@attrs.define(eq=False)
class Program:
    """Keeps a queue that is named after its handler from another program's handler of that name.

    The first to use the queue has it, until that has been gone for a while and left no runs.
    """

    handler: str  # its module and its qualified name
    _is_allowed: bool = False

    @classmethod
    def of(cls, handler: object) -> "Program":
        handler = getattr(handler, "func", handler)
        module = str(getattr(handler, "__module__", None))
        if module.startswith("__"):  # a script, such as `__main__`: every program has that name
            script = sys.modules.get(module)
            spec, file = (getattr(script, each, None) for each in ("__spec__", "__file__"))
            module = spec.name if spec and spec.name != module else Path(file or module).stem
        qualified = getattr(handler, "__qualname__", type(handler).__qualname__)
        return cls(f"{module}.{qualified.rpartition('<locals>.')[2]}")

    async def check(self, database: Database, queue: QueueName) -> None:
        """``take``, once, for a program that submits runs."""
        if not self._is_allowed:
            await self.take(database, queue)
            self._is_allowed = True

    async def take(self, database: Database, queue: QueueName) -> None:
        """Raises ``agent.ambient.queue_in_use`` if the queue is another program's."""
        if not await database.read(partial(self._check, queue), math.inf):
            await database.run(partial(self._take, queue), lock=queue.lock, patience=math.inf)

    def _check(self, queue: QueueName, tx: Transaction) -> bool:
        """Says whether the queue is this program's already."""
        owner = tx.value("SELECT program FROM ambient_queue_programs WHERE name = ?", queue.stored)
        if owner is None:
            return False
        # A module that is run as a script does not know its package.
        shorter, longer = sorted((f".{owner}", f".{name(self.handler)}"), key=len)
        if longer.endswith(shorter):
            return True
        if _is_in_use(tx, queue):
            raise AmbientError(
                "agent.ambient.queue_in_use",
                f"the queue {queue.text!r} is that of {readable(owner)}, whose runs {self.handler} "
                f"would take. Give it a `name` of its own or, if the handler has only moved, pass "
                f"name={queue.text!r}",
            )
        return False

    def _take(self, queue: QueueName, tx: Transaction) -> None:
        if not self._check(queue, tx):
            columns, row = ("name", "program"), (queue.stored, name(self.handler))
            replace = overwrite("name", ["program"])
            tx.insert("ambient_queue_programs", columns, [row], on_conflict=replace)


def has_worker(tx: Transaction, queue: QueueName, *, if_unknown: bool = False) -> bool:
    """Or has had one in the last few minutes."""
    seen_at = tx.value("SELECT seen_at FROM ambient_queue_settings WHERE name = ?", queue.stored)
    return if_unknown if seen_at is None else seen_at > tx.now - 3 * RECORDED_EVERY_SECONDS


def _is_in_use(tx: Transaction, queue: QueueName) -> bool:
    totals = totals_of(tx.value("SELECT totals FROM ambient_queues WHERE name = ?", queue.stored))
    has_runs = any(totals.counts[state] for state in (*OPEN, DEAD))
    return has_runs or has_worker(tx, queue, if_unknown=True)
