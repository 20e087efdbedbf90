"""Where sources keep their positions, and what they have already reported."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Protocol


class TickWatermark(Protocol):
    """Stores the time up to which a ``CronTrigger`` has dealt with its ticks."""

    async def read(self) -> datetime | None:
        """The latest cursor, with its offset, or ``None`` if there is none yet."""

    async def write(self, cursor: datetime) -> None:
        """Record that every tick up to ``cursor`` is accounted for.

        If cancelled, it must leave the old cursor or the new one.
        """


class Cursor(Protocol):
    """One JSON value that outlives the process, such as ``store.cursor(name)``.

    A cursor that replicas share also has ``hold()``, an async context manager. Entering it waits
    until no other process holds the cursor. If the hold is lost, the block is cancelled and ends.
    """

    async def read(self) -> Any:
        """The latest value, or ``None`` if there is none. Cancelling changes nothing."""

    async def write(self, value: Any) -> None:
        """Replace the value. If cancelled, it must leave the old value or the new one."""

    async def delete(self) -> None:
        """Forget the value. If cancelled, it must leave the old value or none."""


class SeenItems(Protocol):
    """What a source has already reported: many JSON values by key, each written by itself."""

    async def read_all(self) -> dict[str, Any]:
        """Cancelling changes nothing."""

    async def update(self, entries: Mapping[str, Any]) -> None:
        """Write these, and delete those that are ``None``.

        If cancelled, a long update may have been made in part, from its start.
        """

    async def forgotten_before(self) -> datetime | None:
        """If the source has runs already: the time before which its triggers' ids may have expired.

        Cancelling changes nothing.
        """


class SourceStorage(Protocol):
    """What an ambient agent's store offers to its sources, through ``use_store``."""

    @property
    def files(self) -> Sequence[Path]:
        """The store's own files, if it has any."""

    @property
    def source_names(self) -> Sequence[str]:
        """Of all the ambient agent's sources."""

    def seen(self, name: str) -> SeenItems:
        """The items with this name, which are the same ones in every replica."""

    def cursor(self, name: str) -> Cursor:
        """The cursor with this name, which is the same one in every replica."""

    def watermark(self, name: str) -> TickWatermark:
        """The watermark with this name, which is the same one in every replica."""
