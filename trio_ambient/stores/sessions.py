"""``store.sessions``: the half on Trio's thread. ``session_rows`` has its SQL."""

import builtins
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

import trio

from ..errors import AmbientError
from ..events import Event, wire
from ..queue.records import PER_TRIGGER_PREFIX, session_id_of
from ..run.parts import active_run
from ..sessions.session import Owner, Session, record, storable
from . import session_rows
from .database import Database, DatabaseRequest, alone
from .queue.leases import Claim
from .retention import prune_sessions
from .session_rows import Append, Fence, LoadedSession, Read, Target
from .text import decode_all, number

_CACHED_SESSIONS = 128
_CREATES_PER_PRUNE = 100
_HELD_RETRY_SECONDS = 0.05


class _CachedEvents(NamedTuple):
    """The start of a session's events. ``ref`` tells it from a later session of the same id."""

    ref: int | None
    events: list[Event]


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
        self._cached: OrderedDict[Owner, _CachedEvents] = OrderedDict()

    async def create(self, app_name: str, user_id: str, session_id: str) -> Session:
        target = Target((app_name, user_id, session_id), self._fence())
        if target.fence is None and session_id.startswith(PER_TRIGGER_PREFIX):
            # A store's queue prunes expired sessions, but these sessions may be used without one.
            if self._creates % _CREATES_PER_PRUNE == 0:
                prune = partial(prune_sessions, retention=self._retention)
                self._database.submit(DatabaseRequest(alone(prune), None))
            self._creates += 1
        created: LoadedSession = await self._database.ask(
            DatabaseRequest(session_rows.create_all, target)
        )
        return created.session

    async def get(self, app_name: str, user_id: str, session_id: str) -> Session | None:
        address = (app_name, user_id, session_id)
        known = self._cached.get(address) or _CachedEvents(None, [])
        if (loaded := await self._read_when_free(address, known)) is None:
            return None
        events = known.events.copy() if known.ref == loaded.ref else []
        events += await decode_all(wire.loads, loaded.page)
        while len(events) < loaded.length:
            rest = partial(
                session_rows.page, ref=loaded.ref, after=len(events), length=loaded.length
            )
            if not (page := await self._database.read(rest)):
                return None  # it was deleted meanwhile
            events += await decode_all(wire.loads, page)
        self._cached[address] = _CachedEvents(loaded.ref, events)
        self._cached.move_to_end(address)
        if len(self._cached) > _CACHED_SESSIONS:
            self._cached.popitem(last=False)
        loaded.session.events = events.copy()
        return loaded.session

    async def append(self, session: Session, event: Event) -> Event:
        if event.partial:
            await trio.lowlevel.checkpoint()
            return event
        stored = storable(event)
        append = Append(session, stored, self._fence())
        lock = number("state", session.app_name) if append.is_shared else None
        await self._database.ask(
            DatabaseRequest(session_rows.append_all, append, lock, True, len(append.body))
        )
        record(session, stored)
        return stored

    async def list(self, app_name: str, user_id: str) -> builtins.list[Session]:
        addresses = await self._database.read(
            lambda tx: session_rows.addresses_of_user(tx, app_name, user_id)
        )
        return [session for address in addresses if (session := await self.get(*address))]

    async def delete(self, app_name: str, user_id: str, session_id: str) -> None:
        target = Target((app_name, user_id, session_id), self._fence())
        await self._database.ask(DatabaseRequest(session_rows.delete_all, target))

    async def _begin_own_session(self, address: Owner, message: Event) -> Session | None:
        """For ``Runner``: ``create`` and ``append`` as one, if this is a run's new own session."""
        if (fence := self._fence()) is None or fence.own_session != address[2]:
            return None
        first = Append(Session(address[0], address[1], address[2]), message, fence)
        try:
            request = DatabaseRequest(session_rows.create_all, first, bytes=len(first.body))
            created: LoadedSession = await self._database.ask(request)
        except AmbientError as error:
            if error.code != "session.exists":
                raise
            return None  # an earlier attempt made it
        created.session.events.append(message)
        return created.session

    async def _read_when_free(self, address: Owner, known: _CachedEvents) -> LoadedSession | None:
        # A queue orders its own runs on a session, but another queue's may be using it.
        run = active_run.get()
        is_its_session = run is not None and run._attempt.run.session == address[2]
        taker = self._fence() if is_its_session else None
        read = Read(address, taker, known.ref, len(known.events))
        while True:
            try:
                request = DatabaseRequest(session_rows.read_all, read, writes=taker is not None)
                loaded: LoadedSession | None = await self._database.ask(request)
                return loaded
            except AmbientError as error:
                if error.code != "session.held":
                    raise
            # This polls because the holder may be in any queue and any process. To wake us, every
            # attempt's end would need a broadcast, which all runs would pay for this rare case.
            await trio.sleep(_HELD_RETRY_SECONDS)

    def _fence(self) -> Fence | None:
        claim = run._attempt if (run := active_run.get()) else None
        if not isinstance(claim, Claim) or claim.database is not self._database:
            return None
        own_session = session_id_of(claim.run) if claim.run.session is None else None
        return Fence(claim.run.number, claim.run.lease, own_session)
