"""``Runner``: gives an agent its turns, on sessions."""

import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Protocol

import trio

from .._context import Setting
from .._nursery import open_plain_nursery
from ..errors import AmbientError, Defer
from ..events import Content, Event, TriggerEvent
from ..run.asking import on_question
from ..run.journal import final_error
from ..run.parts import Moment, listening, run_under_way
from ..run.run import Run
from ..run.steering import steering_error
from ..sessions import InMemorySessionService, Session, SessionService
from ..sessions.session import session_not_found
from ..sessions.state import State
from .agent import Agent, Context, inside_agent, run_agent
from .index import IndexCache
from .locks import SessionTurn
from .questions import record_question
from .state_replay import ReplayedState
from .stream import EventStream
from .teams.steps import path_of
from .turn import Emit, Turn
from .undoing import note_undone_calls, note_what_was_undone


class AgentInvoker(Protocol):
    """Whatever an ambient agent can hand a turn to.

    It may also have ``agent``, which names it in logs, and ``async discard_session(user_id,
    session_id)``, which is how per-trigger sessions are kept to their bound.
    """

    async def invoke(
        self,
        user_id: str,
        session_id: str,
        content: Content,
        *,
        emit: Emit,
        trigger: TriggerEvent | None = None,
        invocation_id: str | None = None,
    ) -> None:
        """Take one turn, creating the session if need be, and ``await emit`` each event."""


class Runner:
    """Gives an agent its turns, and stores their events in sessions.

    Turns on one session run one at a time, in order of arrival. Others run alongside.

    Args:
        agent: Runs once for each turn.
        app_name: The app that its sessions belong to.
        sessions: Where they are kept. By default, in memory.
    """

    def __init__(
        self, agent: Agent, *, app_name: str, sessions: SessionService | None = None
    ) -> None:
        self.agent = agent
        self.app_name = app_name
        self.sessions: SessionService = InMemorySessionService() if sessions is None else sessions
        self._was_given_sessions = sessions is not None
        self._indexes = IndexCache()

    async def invoke(
        self,
        user_id: str,
        session_id: str,
        content: Content | str,
        *,
        emit: Emit,
        trigger: TriggerEvent | None = None,
        invocation_id: str | None = None,
    ) -> None:
        """Take one turn in the calling task, creating the session if it is missing.

        The user's message is stored once per ``invocation_id``, so a retry does not repeat it.
        If cancelled, the session keeps the whole events emitted so far, and is free again.
        """
        async with self._hold(user_id, session_id):
            session = await self._get_or_create(user_id, session_id, content, invocation_id)
            await self._take_turn(session, content, emit, trigger, invocation_id)

    @asynccontextmanager
    async def run(
        self, user_id: str, session_id: str, content: Content | str
    ) -> AsyncIterator[trio.abc.ReceiveChannel[Event]]:
        """Take one turn on an existing session, and read its events inside ``async with``.

        The turn's error, ``session.not_found`` included, is raised from the stream. Leaving the
        block early, or being cancelled, cancels the turn and waits for its clean-up.
        """
        stream = EventStream()
        async with open_plain_nursery() as nursery:
            nursery.start_soon(stream.feed, partial(self._resume, user_id, session_id, content))
            yield stream
            nursery.cancel_scope.cancel()

    async def discard_session(self, user_id: str, session_id: str) -> None:
        """Delete a per-trigger session, unless the service expires those itself."""
        await trio.lowlevel.checkpoint()
        await self._discard(user_id, session_id)

    async def _discard(self, user_id: str, session_id: str) -> None:
        if type(self.sessions) is InMemorySessionService:
            self.sessions._delete_nowait((self.app_name, user_id, session_id))
        elif not getattr(self.sessions, "expires_per_trigger_sessions", False):
            await self.sessions.delete(self.app_name, user_id, session_id)

    def _offer_sessions(self, sessions: SessionService) -> None:
        """An ambient agent's store keeps the sessions, unless they were given another place."""
        if not self._was_given_sessions:
            self.sessions = sessions

    def _hold(self, user_id: str, session_id: str) -> SessionTurn:
        return SessionTurn((id(self.sessions), self.app_name, user_id, session_id))

    async def _resume(
        self, user_id: str, session_id: str, content: Content | str, emit: Emit
    ) -> None:
        async with self._hold(user_id, session_id):
            session = await self.sessions.get(self.app_name, user_id, session_id)
            if session is None:
                raise session_not_found(self.app_name, user_id, session_id)
            await self._take_turn(session, content, emit, None, None)

    async def _get_or_create(
        self, user_id: str, session_id: str, content: Content | str, invocation_id: str | None
    ) -> Session:
        address = (self.app_name, user_id, session_id)
        # Our own services can make a new session and store its message in one call, not three.
        if invocation_id and (begin := getattr(self.sessions, "_begin_own_session", None)):
            begun: Session | None = await begin(address, _message(content, invocation_id))
            if begun is not None:
                return begun
        if session := await self.sessions.get(*address):
            return session
        try:
            return await self.sessions.create(*address)
        except AmbientError as error:
            # Another process may have created it in between.
            if error.code == "session.exists" and (session := await self.sessions.get(*address)):
                return session
            raise

    async def _take_turn(
        self,
        session: Session,
        content: Content | str,
        emit: Emit,
        trigger: TriggerEvent | None,
        invocation_id: str | None,
    ) -> None:
        if isinstance(content, str):
            content = Content.from_text(content)
        can_resume = bool(invocation_id)
        run = run_under_way() if can_resume else None
        invocation_id = invocation_id or f"e-{uuid.uuid4()}"
        with self._indexes.borrow(session) as index:
            if not index.has_turn(invocation_id):
                await self.sessions.append(session, _message(content, invocation_id))
            state = State(session)
            turn = Turn(
                invocation_id,
                content,
                trigger,
                session,
                self.sessions,
                state,
                emit,
                index,
                can_resume,
                run,
            )
            ctx = Context(turn, self.agent)
            if run is not None and run._attempt.run.has_entries:
                await note_what_was_undone(ctx, run)
            if run is not None and (run._attempt.run.has_entries or run._attempt.run.asked):
                _check_same_agent(ctx, run)
            if run is not None and run._search is not None:
                run._search.listeners.append(partial(note_undone_calls, ctx))
            try:
                with (
                    inside_agent(ctx),
                    Setting(on_question, record_question),
                    listening(partial(_record_state, ctx)),
                ):
                    await run_agent(ctx)
            except Exception as error:
                if state.has_unsaved and isinstance(steering_error([error]), Defer):
                    await ctx.emit(Event())
                raise
            if state.has_unsaved:
                await ctx.emit(Event())


def _check_same_agent(ctx: Context, run: Run) -> None:
    """Progress is kept under its agent's name, so under another all would be done again."""
    own_agent = getattr(run._host.owner, "agent", None)
    is_own_turn = ctx.invocation_id == run.id and ctx.agent is own_agent
    if not is_own_turn or ctx.agent._starts_from_the_top or run._search is not None:
        return
    paths = [path for path, step in ctx._turn.progress.steps().items() if step.open_calls]
    members = (each.scope[1:].partition(">")[0] for each in run._journal.entries.values())
    for path in (*paths, *(each for each in members if "@1/" in each)):
        if not f"{path}/".startswith(f"{path_of(ctx)}/"):
            began = path.partition("@1")[0]
            raise final_error(
                "run.step_changed",
                f"this run was begun by the agent {began!r}, so {ctx.agent.name!r} would repeat "
                "its work: give the agent its old name and retry this run",
            )


async def _record_state(ctx: Context, moment: Moment) -> None:
    if isinstance(state := ctx._turn.replayed_state, ReplayedState):
        await state.hear(moment, lambda event: ctx._turn.publish(ctx._stamped(event)))


def _message(content: Content | str, invocation_id: str) -> Event:
    said = Content.from_text(content) if isinstance(content, str) else content
    return Event(author="user", invocation_id=invocation_id, content=said)
