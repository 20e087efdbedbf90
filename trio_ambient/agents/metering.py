"""Counts a model request's tokens, prices them, and charges them to the run that made it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import attrs
import trio

from ..errors import AmbientError, advise_retry
from ..events import UsageMetadata
from ..usage import Budget, Usage

logger = logging.getLogger("trio_ambient.usage")


@attrs.frozen
class Tokens:
    """One request's counts, in the detail that prices need, and named as genai-prices does.

    Input includes the cache's reads and writes, and writes include those kept for an hour.
    """

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    web_searches: int = 0

    @staticmethod
    def of(reported: UsageMetadata) -> "Tokens":
        """The same meaning for every provider."""
        read = (reported.prompt_token_count or 0) + (reported.tool_use_prompt_token_count or 0)
        written = reported.candidates_token_count or 0
        # Some providers count thinking as part of the answer, and some apart. The total has both.
        if reported.total_token_count:
            written = max(written, reported.total_token_count - read)
        else:
            written += reported.thoughts_token_count or 0
        return Tokens(read, written, min(read, reported.cached_content_token_count or 0))


class Meter(Protocol):
    """A run's account. The model loop asks it before each request, and tells it after."""

    @property
    def budgets(self) -> Sequence[Budget]:
        """Those that the run spends from: its ambient agent's and its tenant's."""

    async def check(self) -> None:
        """Raise ``Defer`` if a budget is spent."""

    def record(self, usage: Usage) -> None:
        """Count one request. Not async, so that a cancelled request is counted too."""


current_meter: ContextVar[Meter | None] = ContextVar("current_meter", default=None)

runtime_retries: ContextVar[bool] = ContextVar("runtime_retries", default=False)
"""True in a run that has a ``Retry``. A model then leaves retrying to it, or they multiply."""


Price = Callable[[Tokens], float]
"""Gives dollars. It is only arithmetic, so a request that is being cancelled can use it."""

_MAX_CACHED = 1024

_listed: dict[tuple[str, str | None], Price | None] = {}
# One look-up at a time, so that the runs that wait for the first do not hold a thread each.
_looking_up = trio.lowlevel.RunVar[trio.Lock | None]("price look-up", None)


async def find_price(model: str, api_url: str | None, budgets: Sequence[Budget]) -> Price | None:
    """If cancelled, the look-up's thread is left to finish, and its result is dropped."""
    for budget in budgets:
        if budget.prices and model in budget.prices:
            return partial(_at_flat_rates, *budget.prices[model])
    key = (model, api_url)
    if key not in _listed:
        if (lock := _looking_up.get()) is None:
            _looking_up.set(lock := trio.Lock())
        async with lock:
            if key not in _listed:
                price = await trio.to_thread.run_sync(_look_up, *key, abandon_on_cancel=True)
                if len(_listed) >= _MAX_CACHED:
                    del _listed[next(iter(_listed))]
                _listed[key] = price
    return _listed[key]


def _at_flat_rates(input_rate: float, output_rate: float, tokens: Tokens) -> float:
    return (tokens.input_tokens * input_rate + tokens.output_tokens * output_rate) / 1_000_000


def _look_up(model: str, api_url: str | None) -> Price | None:
    """This runs in a thread: the price list takes a second to load."""
    try:
        import genai_prices
        from genai_prices.data_snapshot import get_snapshot
    except ModuleNotFoundError:
        return None
    model = model.removeprefix("models/")  # Gemini takes a name with or without it
    # At an address that the list does not know, such as a proxy's, the model's name decides.
    provider: Any = "litellm" if "/" in model else None  # which reads "provider/model"
    if api_url:
        with suppress(LookupError):
            provider = get_snapshot().find_provider(None, None, api_url).id
    try:
        found = genai_prices.calc_price(
            genai_prices.Usage(input_tokens=1), model, provider_id=provider
        )
    except LookupError:
        return None

    def price(tokens: Tokens) -> float:
        counts = {name: count for name, count in attrs.asdict(tokens).items() if count}
        usage = genai_prices.Usage(**counts)
        return float(found.model.calc_price(usage, found.provider).total_price)

    return price


@attrs.define
class Charge:
    """``api_url`` is where a provider's model is served, which decides whose prices apply."""

    _meter: Meter
    _model: str
    _api_url: str | None = None
    _price: Price | None = attrs.field(default=None, init=False)
    _recorded: bool = attrs.field(default=False, init=False)

    async def prepare(self) -> None:
        """Call it before the request. Cancellation ends it, and nothing is charged."""
        limits_money = any(budget.usd is not None for budget in self._meter.budgets)
        # The price list is slow to load. Unless a budget needs it now, only a provider's model,
        # which is sure to report usage, waits for it before the request.
        if limits_money or self._api_url:
            await self._find_price()
        if limits_money and self._price is None:
            error = AmbientError(
                "model.unknown_price",
                f"a budget limits dollars, but model {self._model!r} has no known price: give it "
                f"one with Budget(prices={{{self._model!r}: (input, output)}}), in dollars for a "
                "million tokens, or install or upgrade the 'prices' extra",
            )
            raise advise_retry(error, permanent=True)

    def record(self, tokens: Tokens) -> None:
        self._recorded = True
        usd = self._price(tokens) if self._price else None
        self._meter.record(Usage(tokens.input_tokens, tokens.output_tokens, usd))

    async def settle(self, reported: UsageMetadata | None) -> None:
        """Charge for a reply, unless its model has. If cancelled, its tokens still count."""
        if self._recorded:
            return
        if reported is None:
            if self._meter.budgets:
                logger.warning("model %r reported no usage, so no budget counts it", self._model)
            return
        try:
            await self._find_price()
        finally:
            self.record(Tokens.of(reported))

    async def _find_price(self) -> None:
        self._price = await find_price(self._model, self._api_url, self._meter.budgets)
