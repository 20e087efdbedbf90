"""``Fallback``: a model that stands for several, and asks the first that is available."""

import logging
import math
from collections.abc import Awaitable, Callable

import trio

from ..._context import Setting
from ...errors import AmbientError, describe_error, retry_advice
from ...events import Event
from ..metering import runtime_retries
from .model import EmitPart, Model, ModelRequest, QuotaSpent, check_model

logger = logging.getLogger("trio_ambient.models")

_OUTAGES = {"model.unavailable", "model.stream_cut", "model.rate_limited"}
_SHORTEST_REST, _LONGEST_REST = 60.0, 3600.0


class Fallback:
    """Asks ``model``, and on an outage, a rate limit or a spent quota, each of ``others`` in turn.

    A model that failed is passed over for a minute, or for as long as its provider asked, up to an
    hour. It is still asked if all the rest fail. Only the last model to be asked retries by itself.
    Each model has its own context window, price and span. If a failed reply had begun to stream, a
    partial event with ``interrupted`` says that the text starts again.
    """

    def __init__(self, model: Model, *others: Model) -> None:
        self.models: tuple[Model, ...] = ()
        for each in (model, *others):
            check_model(each, "each argument of Fallback")
            self.models += each.models if isinstance(each, Fallback) else (each,)
        self.name = model.name
        self._passed_over_until: dict[int, float] = {}  # by the model's place

    async def generate(self, request: ModelRequest, emit: EmitPart) -> Event:
        """The first reply that a model gives. Cancellation ends the request, and asks no other."""

        async def ask(model: Model) -> Event:
            await request._start_over()
            return await model.generate(request, emit)

        return await self._first_reply(ask)

    async def _first_reply(self, ask: Callable[[Model], Awaitable[Event]]) -> Event:
        order = sorted(range(len(self.models)), key=self._is_passed_over)
        errors: list[Exception] = []
        for place in order:
            model = self.models[place]
            try:
                with Setting(runtime_retries, runtime_retries.get() or place != order[-1]):
                    reply = await ask(model)
            except (AmbientError, ConnectionError, TimeoutError) as error:
                if _is_outage(error):
                    rest = min(max(retry_advice(error).after, _SHORTEST_REST), _LONGEST_REST)
                    self._passed_over_until[place] = trio.current_time() + rest
                    logger.warning("passing over model %r: %s", model.name, describe_error(error))
                elif getattr(error, "code", None) != "model.unsupported_content":
                    raise
                errors.append(error)
            else:
                self._passed_over_until.pop(place, None)
                return reply
        # The run's `Retry` should hear of the model that will be back soonest.
        raise min(errors, key=retry_advice)

    def _is_passed_over(self, place: int) -> bool:
        # The upper bound drops a time from an earlier `trio.run`, whose clock was another.
        left = self._passed_over_until.get(place, -math.inf) - trio.current_time()
        return 0 < left <= _LONGEST_REST

    def __repr__(self) -> str:
        return f"Fallback({', '.join(map(repr, self.models))})"


def _is_outage(error: Exception) -> bool:
    return (
        not isinstance(error, AmbientError)
        or isinstance(error, QuotaSpent)
        or error.code in _OUTAGES
    )
