"""``Agent``, and the simplest kind: a function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from .context import Context
from .driver import Emitting, drive


class Agent(ABC):
    """Subclass this and implement ``run``."""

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
    """Runs ``fn(ctx)``, an async function or generator, and emits what it returns or yields."""

    def __init__(
        self, name: str, fn: Callable[[Context], Emitting], *, description: str = ""
    ) -> None:
        super().__init__(name, description=description)
        self._fn = fn

    async def run(self, ctx: Context) -> None:
        await drive(self._fn(ctx), ctx.emit)
