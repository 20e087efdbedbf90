"""One turn at a time on each session."""

from collections.abc import Hashable

import trio

# Only sessions in use have an entry. It is shared so that two runners on one service take turns.
_waiting: dict[Hashable, trio.lowlevel.ParkingLot] = {}


class SessionTurn:
    """An async context manager that holds a session. If cancelled on entry, it holds nothing."""

    def __init__(self, session: Hashable) -> None:
        self._session = session

    async def __aenter__(self) -> None:
        # Joining the line comes before any checkpoint, where Trio could reorder the arrivals.
        if self._session in _waiting:
            await _waiting[self._session].park()
        else:
            _waiting[self._session] = trio.lowlevel.ParkingLot()

    async def __aexit__(self, *exc_info: object) -> None:
        if not _waiting[self._session].unpark():
            del _waiting[self._session]
