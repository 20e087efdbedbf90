"""``store.sessions``."""

import builtins
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import trio

from ..errors import AmbientError
from ..events import Event
from ..runtime.run import current_job
from ..sessions.scopes import Owner, record, storable
from ..sessions.session import PER_TRIGGER_PREFIX, Session
from . import session_rows
from .database import Database, alone
from .drivers.driver import Transaction
from .queue.claims import is_held
from .queue.rows import Claim
from .retention import prune_sessions
from .session_rows import Append, History
from .text import number

T = TypeVar("T")

_CACHED_SESSIONS = 128
_CREATES_PER_PRUNE = 100


class StoreSessions:
    """A ``SessionService`` in the store. A cancelled call returns at once, whole or undone.

    A write from within a run is refused once that run's lease has gone.
    """

    expires_per_trigger_sessions = True

    def __init__(self, database: Database, retention: float) -> None:
        self._database = database
        self._retention = retention
        self._creates = 0
        # Without these, every turn would fetch and decode its session's whole past.
        self._histories: OrderedDict[Owner, History] = OrderedDict()

    async def create(self, app_name: str, user_id: str, session_id: str) -> Session:
        if session_id.startswith(PER_TRIGGER_PREFIX):
            if self._creates % _CREATES_PER_PRUNE == 0:  # there may be no durable queue to do it
                prune = partial(prune_sessions, retention=self._retention)
                self._database.submit(alone(prune), None)
            self._creates += 1
        address, claim = (app_name, user_id, session_id), self._claim()
        seq = None if claim is None else claim.seq
        return await self._write(partial(session_rows.create, address=address, trigger_seq=seq))

    async def get(self, app_name: str, user_id: str, session_id: str) -> Session | None:
        address = (app_name, user_id, session_id)
        known = self._histories.pop(address, History())
        found = await self._database.run(partial(session_rows.read, address=address, known=known))
        if found is None:
            return None
        session, ref = found
        self._histories[address] = History(ref, tuple(session.events))
        if len(self._histories) > _CACHED_SESSIONS:
            self._histories.popitem(last=False)
        return session

    async def append(self, session: Session, event: Event) -> Event:
        if event.partial:
            await trio.lowlevel.checkpoint()
            return event
        stored = storable(event)
        append = Append(session, stored)
        lock = number("state", session.app_name) if append.is_shared else None
        await self._write(append.write, lock)
        record(session, stored)
        return stored

    async def list(self, app_name: str, user_id: str) -> builtins.list[Session]:
        user = {"app_name": app_name, "user_id": user_id}
        addresses = await self._database.run(partial(session_rows.addresses, column_values=user))
        return [session for address in addresses if (session := await self.get(*address))]

    async def delete(self, app_name: str, user_id: str, session_id: str) -> None:
        await self._write(partial(session_rows.delete, address=(app_name, user_id, session_id)))

    def _claim(self) -> Claim | None:
        job = current_job()
        return job if isinstance(job, Claim) and job.database is self._database else None

    async def _write(self, fn: Callable[[Transaction], T], lock: int | None = None) -> T:
        claim = self._claim()

        def fenced(tx: Transaction) -> T:
            if claim is not None and not is_held(tx, claim):
                raise AmbientError(
                    "store.lease_lost", "this run no longer holds its trigger, so it cannot write"
                )
            return fn(tx)

        return await self._database.run(fenced, lock=lock)
