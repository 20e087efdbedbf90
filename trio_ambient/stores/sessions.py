"""``store.sessions``."""

import builtins
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import trio

from ..errors import AmbientError
from ..events import Event, wire
from ..runtime.run import current_job
from ..sessions.scopes import Owner, record, storable
from ..sessions.session import PER_TRIGGER_PREFIX, Session
from . import session_rows
from .batch import Request, alone
from .database import Database
from .drivers.driver import Transaction
from .queue.claims import is_held
from .queue.rows import Claim
from .retention import prune_sessions
from .session_rows import Append, History, Reading
from .text import decode_all, number

T = TypeVar("T")

_CACHED_SESSIONS = 128
_CREATES_PER_PRUNE = 100
_HELD_RETRY_SECONDS = 0.05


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
                self._database.submit(Request(alone(prune), None, None))
            self._creates += 1
        address, claim = (app_name, user_id, session_id), self._claim()
        return await self._write(partial(session_rows.create, address=address, claim=claim))

    async def get(self, app_name: str, user_id: str, session_id: str) -> Session | None:
        address = (app_name, user_id, session_id)
        known = self._histories.get(address, History())
        if (reading := await self._read_in_turn(address, known)) is None:
            return None
        events, page = reading.session.events, reading.page
        events += known.events if known.ref == reading.ref else ()
        events += await decode_all(wire.loads, page)
        while len(events) < reading.length:
            rest = partial(
                session_rows.page, ref=reading.ref, after=len(events), length=reading.length
            )
            if not (page := await self._database.read(rest)):
                return None  # it was deleted meanwhile
            events += await decode_all(wire.loads, page)
        self._histories[address] = History(reading.ref, tuple(events))
        self._histories.move_to_end(address)
        if len(self._histories) > _CACHED_SESSIONS:
            self._histories.popitem(last=False)
        return reading.session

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
        addresses = await self._database.read(partial(session_rows.addresses, column_values=user))
        return [session for address in addresses if (session := await self.get(*address))]

    async def delete(self, app_name: str, user_id: str, session_id: str) -> None:
        await self._write(partial(session_rows.delete, address=(app_name, user_id, session_id)))

    async def _read_in_turn(self, address: Owner, known: History) -> Reading | None:
        # A queue orders its own triggers on a session, but another queue's may be using it.
        claim = self._claim()
        taker = claim if claim is not None and claim.session == address[2] else None
        read = partial(session_rows.read, address=address, known=known, taker=taker)
        while True:
            try:
                return await (self._write(read) if taker else self._database.read(read))
            except AmbientError as error:
                if error.code != "session.held":
                    raise
            await trio.sleep(_HELD_RETRY_SECONDS)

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
