"""``Agent`` and the ``Context`` that it runs in. Each refers to the other, so they share a file."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, MutableMapping
from contextvars import ContextVar
from typing import Any

import attrs
import trio

from .._context import Setting
from .._nursery import leaves
from ..errors import Defer
from ..events import Content, Event, NodeInfo, TriggerEvent
from ..events.event import as_event
from ..run.parts import run_under_way
from ..run.run import Run
from ..sessions import Session
from .driver import Emitting, drive
from .state_replay import ReplayedState
from .turn import Turn, current_batch


@attrs.frozen(slots=False)
class Context:
    """One agent's view of a turn. A ``Runner`` makes it.

    For an agent that another one runs, ``path`` names this step, such as ``review@1/critic@2``,
    and ``input`` is the output of the step before.
    """

    _turn: Turn = attrs.field(repr=False)
    agent: "Agent"
    branch: str | None = None
    path: str | None = None
    input: Any = attrs.field(default=None, repr=False)

    @property
    def invocation_id(self) -> str:
        return self._turn.invocation_id

    @property
    def user_content(self) -> Content:
        return self._turn.user_content

    @property
    def trigger(self) -> TriggerEvent | None:
        return self._turn.trigger

    @property
    def triggers(self) -> tuple[TriggerEvent, ...]:
        """All the triggers of a batch, in order of arrival. ``trigger`` is the newest."""
        trigger, batch = self._turn.trigger, current_batch.get()
        if trigger is None:
            return ()
        return batch if batch and batch[-1] is trigger else (trigger,)

    @property
    def session(self) -> Session:
        return self._turn.session

    @property
    def state(self) -> MutableMapping[str, Any]:
        """Assignments and deletions are stored with the next event, or with a closing one."""
        return self._turn.replayed_state if self.agent._starts_from_the_top else self._turn.state

    async def emit(self, item: Event | str) -> None:
        """Stamp an event, store it, apply its state change, and pass it on.

        If cancelled, the event is stored whole or not at all, and may not have been passed on.
        """
        run, turn = run_under_way(), self._turn
        if run is not None and run._is_repeating() and self._is_replayed(run):
            await trio.lowlevel.checkpoint()
            await turn.pass_on(self._stamped(item))
        else:
            await turn.publish(self._stamped(item))

    def _is_replayed(self, run: Run) -> bool:
        is_same_turn = self.agent._starts_from_the_top and self.invocation_id == run.id
        return is_same_turn or run._search is not None

    def _stamped(self, item: Event | str) -> Event:
        event = as_event(item, self.agent.name, self._turn.invocation_id, self.branch)
        if self.path is not None and event.node_info is None:
            event = attrs.evolve(event, node_info=NodeInfo(self.path))
        return event


current_context: ContextVar[Context | None] = ContextVar("current_context", default=None)
"""The running agent's context, for code that is not passed one, such as ``Run.ask``."""


def inside_agent(ctx: Context) -> Setting[Context | None]:
    return Setting(current_context, ctx)


async def run_agent(ctx: Context) -> None:
    """A ``Defer`` from the agent's own code starts a new round, which reads the state afresh."""
    try:
        await ctx.agent.run(ctx)
    except Exception as error:
        is_own = any(isinstance(each, Defer) and each._origin is None for each in leaves(error))
        if (
            is_own
            and isinstance(state := ctx.state, ReplayedState)
            and (note := state.start_over())
        ):
            await ctx._turn.publish(ctx._stamped(note))
        raise


class Agent(ABC):
    """Subclass this and implement ``run``.

    Args:
        name: The author of its events. It cannot be empty, or ``"user"``.
        description: Tells a model when to transfer to this agent.
        sub_agents: The agents that this one may run.
    """

    _starts_from_the_top = True  # in a replay. A model or a team goes on from its session

    def __init__(
        self, name: str, *, description: str = "", sub_agents: Iterable["Agent"] = ()
    ) -> None:
        if not isinstance(name, str) or not name or name == "user":
            raise ValueError(f"an agent needs a name other than '' and 'user', not {name!r}")
        self.name = name
        self.description = description
        self.sub_agents = tuple(sub_agents)

    @abstractmethod
    async def run(self, ctx: Context) -> None:
        """Take one turn, speaking through ``ctx.emit``. Cancellation ends the turn."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


class FunctionAgent(Agent):
    """Runs ``fn(ctx)``, an async function or generator, and emits what it returns or yields.

    Args:
        name: The author of its events. It cannot be empty, or ``"user"``.
        fn: It may return or yield an ``Event`` or a text.
        description: Tells a model when to transfer to this agent.
    """

    def __init__(
        self, name: str, fn: Callable[[Context], Emitting], *, description: str = ""
    ) -> None:
        super().__init__(name, description=description)
        self._fn = fn

    async def run(self, ctx: Context) -> None:
        await drive(self._fn(ctx), ctx.emit)
