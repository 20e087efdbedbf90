"""What all the agents of one turn share, and how their events are stored and passed on."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar

import attrs
import trio

from ..events import Content, Event, TriggerEvent
from ..run.events import offer, without_state_records
from ..run.run import Run
from ..sessions import Session, SessionService
from ..sessions.state import State
from .index import SessionIndex
from .progress import Progress
from .state_replay import ReplayedState

Emit = Callable[[Event], Awaitable[object]]

current_batch: ContextVar[tuple[TriggerEvent, ...]] = ContextVar("current_batch", default=())
"""Set by the runtime, since ``AgentInvoker.invoke`` has room for only one trigger."""


@attrs.define
class Turn:
    """What all the agents of one invocation share."""

    invocation_id: str
    user_content: Content
    trigger: TriggerEvent | None
    session: Session
    sessions: SessionService
    state: State
    pass_on: Emit
    index: SessionIndex
    can_resume: bool  # whether its caller gave it an id, by which a later attempt can find it
    run: Run | None  # the one whose later attempts come to this turn again
    _replayed_state: ReplayedState | None = attrs.field(default=None, init=False)
    _progress: Progress | None = attrs.field(default=None, init=False)
    # Parallel agents emit one at a time, so that events are stored and passed on in one order.
    _emit_lock: trio.StrictFIFOLock = attrs.field(factory=trio.StrictFIFOLock, init=False)

    @property
    def progress(self) -> Progress:
        """Made on first use, since only teams and model agents need it."""
        if self._progress is None:
            self._progress = Progress(self.index, self.session.events, self.invocation_id)
        return self._progress

    @property
    def replayed_state(self) -> State | ReplayedState:
        """The state, for code that a replay runs again."""
        if self._replayed_state is None and self.run is not None:
            positions = self.index.positions(self.index.work_of(self.invocation_id))
            events = map(self.session.events.__getitem__, positions)
            self._replayed_state = ReplayedState(self.state, self.run, events)
        return self.state if self._replayed_state is None else self._replayed_state

    async def publish(self, event: Event) -> None:
        if event.partial or self._emit_lock.locked():
            await self._emit_lock.acquire()
        else:  # with no turn for other tasks, since storing the event gives one
            await trio.lowlevel.checkpoint_if_cancelled()
            self._emit_lock.acquire_nowait()
        try:
            follows = self.session.events[-1].id if self.session.events else None
            if not event.partial:
                event = await self.sessions.append(self.session, self.state.load_onto(event))
                self.state.mark_saved()
            if (shown := without_state_records(event)) is not None:
                offer(self.invocation_id, shown, follows)
                await self.pass_on(shown)
        finally:
            self._emit_lock.release()

    async def store(self, event: Event) -> None:
        """Store a note for later turns, which carries no state and is not passed on."""
        async with self._emit_lock:
            await self.sessions.append(self.session, event)
