"""Drains ambient agents that hand work to one another."""

from collections.abc import Iterable

import trio

from ..worker.lifetime import Lifetime
from .agent import AmbientAgent

_POLL_SECONDS = 0.02


async def drain_all(ambients: Iterable[AmbientAgent], timeout: float = 30.0) -> None:
    """Drain several ambient agents, and wait for them.

    Each shuts the outside world out at once, but goes on taking what the others' runs hand it, by
    ``submit`` or through a ``ChannelSource``, until they have finished. Cancelling stops only the
    wait: each then drains alone.
    """
    agents = list(ambients)
    lifetimes = [agent._lifetime for agent in agents if agent._lifetime is not None]
    began = trio.current_time()
    try:
        if len(lifetimes) > 1 and timeout >= 0:
            for agent in agents:
                agent._begin_drain(began + timeout)
            with trio.move_on_at(began + timeout):
                await _until_hand_overs_end(lifetimes, began + timeout / 2)
    finally:
        left = timeout - (trio.current_time() - began)
        for agent in agents:
            agent.request_drain(min(timeout, max(left, 0)))
    for agent in agents:
        await agent.drain(timeout)


async def _until_hand_overs_end(lifetimes: list[Lifetime], halfway: float) -> None:
    idle_checks = 0
    while idle_checks < 2:  # twice, since an item may be on its way through a channel
        await trio.sleep(_POLL_SECONDS)
        busy = [each for each in lifetimes if each.backlog.has_work_in_hand()]
        idle_checks = 0 if busy else idle_checks + 1
        if len(busy) == 1 and trio.current_time() >= halfway:
            # All others are idle, so none can hand this one more work. Close its intake, or a
            # channel that never runs dry would keep it busy until the deadline.
            busy[0].close()
