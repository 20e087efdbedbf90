"""Erasing what a tenant's throttles and budgets have counted, which bears its name."""

import json

from ...queue.table import scope_of
from ..database import Database
from ..drivers.driver import Row
from ..text import MAX_NAME, name, readable
from .paging import scan

_SCOPES = "SELECT DISTINCT scope FROM ambient_windows WHERE queue = ? AND scope > ? ORDER BY scope"


async def delete_of_tenant(database: Database, queue: str, tenant: str | None) -> None:
    """``queue`` is a stored name, or ``ALL_QUEUES`` for the budgets that have names."""

    def is_its(row: Row) -> bool:
        [scope] = row
        if scope.startswith("["):
            return len(scope) <= MAX_NAME and json.loads(readable(scope))[-1] == tenant
        return bool(scope == name(scope_of(scope.partition(":")[0], tenant)))

    scopes = [(queue, scope) for (scope,) in await scan(database, is_its, _SCOPES, queue, "")]
    delete = "DELETE FROM ambient_windows WHERE queue = ? AND scope = ?"
    await database.run(lambda tx: tx.run_each(delete, scopes))
