"""Where a schedule had got to, kept across restarts."""

import os
import secrets
from datetime import UTC, datetime
from pathlib import Path

import trio

from ...errors import AmbientError

_LONGEST_FILE = 256


class FileTickWatermark:
    """A file that holds one RFC 3339 time. Its folder is created if need be.

    Args:
        path: The file. Give each process its own, since the last writer wins.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    def __repr__(self) -> str:
        return f"FileTickWatermark({str(self.path)!r})"

    async def read(self) -> datetime | None:
        """``None`` if there is no file. Cancellation waits for a read that has begun."""
        try:
            return await trio.to_thread.run_sync(self._read)
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise AmbientError(
                "agent.ambient.watermark_unreadable",
                f"cannot read the watermark {str(self.path)!r}: {error}",
            ) from error

    async def write(self, cursor: datetime) -> None:
        """If cancelled, nothing was written: a write that has begun finishes, and returns."""
        if cursor.utcoffset() is None:
            raise ValueError(f"a cursor needs a time zone, got {cursor.isoformat()}")
        try:
            await trio.to_thread.run_sync(self._replace, cursor.astimezone(UTC).isoformat())
        except OSError as error:
            raise AmbientError(
                "agent.ambient.watermark_write_failed",
                f"cannot write the watermark {str(self.path)!r}: {error}",
            ) from error

    def _read(self) -> datetime:
        with self.path.open(encoding="utf-8-sig") as file:
            text = file.read(_LONGEST_FILE).strip()
        cursor = datetime.fromisoformat(text.upper())
        if cursor.utcoffset() is None:
            raise ValueError(f"{text!r} has no UTC offset")
        return cursor

    def _replace(self, text: str) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        sibling = self.path.with_name(f".{self.path.name}.{secrets.token_hex(8)}.tmp")
        try:
            with sibling.open("x", encoding="ascii") as file:
                file.write(text + "\n")
                file.flush()
                os.fsync(file.fileno())
            sibling.replace(self.path)
        finally:
            sibling.unlink(missing_ok=True)
        if os.name == "posix":  # the rename is durable only once its folder is
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
