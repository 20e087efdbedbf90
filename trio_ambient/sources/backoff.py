"""How a source carries on after a failure."""

import logging
import random
from collections.abc import Awaitable, Callable
from typing import NoReturn

import trio

from .._nursery import unwrap
from ..errors import IntakeClosed, describe_error

logger = logging.getLogger("trio_ambient.triggers")

_JITTER = 0.1  # so that sources which failed together do not all return together


class Backoff:
    """Waits that double from ``first`` to ``longest`` seconds, until something succeeds."""

    def __init__(self, source_name: str, first: float = 0.25, longest: float = 30.0) -> None:
        self._source_name = source_name
        self._first = self._delay = first
        self._longest = longest
        self._failing = False

    def reset(self) -> None:
        """Note a success, so that the next failure gets the shortest wait."""
        if self._failing:
            logger.info("%r works again", self._source_name)
        self._failing, self._delay = False, self._first

    async def keep_trying(self, work: Callable[[], Awaitable[object]]) -> NoReturn:
        """Call ``work`` over and over. Only cancellation and ``IntakeClosed`` end this."""
        while True:
            try:
                await work()
            except Exception as group:
                error = unwrap(group)
            else:
                continue
            if isinstance(error, IntakeClosed):
                raise error
            await self._wait_after(error)

    async def _wait_after(self, error: BaseException) -> None:
        delay = self._delay * (1 + random.uniform(0, _JITTER))
        logger.warning(
            "%r failed, and tries again in %.1f s: %s",
            *(self._source_name, delay, describe_error(error)),
            exc_info=None if self._failing else error,  # one traceback for each outage
        )
        self._failing, self._delay = True, min(2 * self._delay, self._longest)
        await trio.sleep(delay)
