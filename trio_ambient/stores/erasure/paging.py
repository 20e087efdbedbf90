"""An erasure works in small transactions, so that it holds up no worker."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from ..database import Database
from ..drivers.driver import Row, Transaction
from ..queue.changes import Operation
from ..queue.client import QueueClient
from ..queue.deleting import AT_ONCE
from ..queue.rows import QueueName

T = TypeVar("T")

_READ_AT_ONCE = 2000


def pages(items: Sequence[T], size: int = AT_ONCE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


async def scan(
    database: Database, is_wanted: Callable[[Row], bool], select: str, *parameters: object
) -> list[Row]:
    """``select`` is in order of its first column, and gives what is above its last parameter."""
    *fixed, after = parameters

    def read(after: object, tx: Transaction) -> tuple[list[Row], object]:
        page = tx.all(f"{select} LIMIT {_READ_AT_ONCE}", *fixed, after)
        return list(filter(is_wanted, page)), page[-1][0] if page else None

    found: list[Row] = []
    while after is not None:
        page, after = await database.read(partial(read, after))
        found += page
    return found


async def in_queue(
    database: Database, queue: QueueName, apply: Callable[..., Any], *arguments: object
) -> Any:
    """With a procedure of its own, so that no other operation has the rows that it deletes."""
    return await QueueClient(database, queue, None).ask(Operation(apply, arguments))
