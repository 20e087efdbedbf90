"""Replies that are held for a run's result, because the sender asked with ``Prefer: wait``."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import trio

from ...errors import AmbientError
from ...run.handle import RunHandle

MAX_WAIT_SECONDS = 30

_WAIT = re.compile(r'(?:^|,)\s*wait\s*=\s*"?(\d{1,100})"?\s*(?:[,;]|$)', re.ASCII | re.IGNORECASE)


def preferred_wait(headers: Mapping[str, str]) -> int:
    """Seconds. RFC 7240 has a server ignore a preference that it cannot read."""
    found = _WAIT.search(headers.get("prefer", ""))
    return min(int(found[1]), MAX_WAIT_SECONDS) if found else 0


class Waits:
    """The held replies of one server. They may take half of its connections."""

    def __init__(self, max_connections: int) -> None:
        self._limit = max_connections // 2
        self._scopes: set[trio.CancelScope] = set()
        self._releases = 0

    async def until_end(self, handle: RunHandle, seconds: float) -> None:
        """Return when the run ends or time is up, or at once if no more replies may be held.

        Cancelling leaves the run alone.
        """
        if self._releases or len(self._scopes) >= self._limit:
            return
        self._scopes.add(scope := trio.move_on_after(seconds))
        try:
            with scope, suppress(AmbientError):  # the run's record says how it ended
                await handle.result()
        finally:
            self._scopes.remove(scope)

    def release_all(self) -> None:
        for scope in self._scopes:
            scope.cancel("the webhook is stopping")

    @contextmanager
    def released(self) -> Iterator[None]:
        """Release the held replies, and hold no others within the block."""
        self.release_all()
        self._releases += 1
        try:
            yield
        finally:
            self._releases -= 1
