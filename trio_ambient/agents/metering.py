"""Counts a model request's tokens, prices them, and charges them to the run that made it."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Protocol

import attrs
import trio

from ..errors import AmbientError, advise_retry
from ..events import Event
from ..usage import Budget, Usage

logger = logging.getLogger("trio_ambient.usage")

Api = Literal["chat", "responses", "anthropic", "gemini"]

# The provider in genai-prices that defines each API, and its name for that API's usage format.
_USAGE_FORMATS = {
    "chat": ("openai", "chat"),
    "responses": ("openai", "responses"),
    "anthropic": ("anthropic", "default"),
    "gemini": ("google", "default"),
}
_VERTEX_TIERS = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}
# genai-prices refuses to guess these, and providers leave them out when they are zero.
_CACHED_MEDIA = {f"cache_{kind}_read_tokens": 0 for kind in ("audio", "image", "video")}
_MAX_CACHED_PRICES = 1024


@attrs.frozen
class Tokens:
    """What one request used. The counts have the names that genai-prices gives them.

    Input includes the cache's reads and writes, and output includes thinking. ``reported`` is the
    usage as the provider sent it, in which genai-prices finds the finer counts, such as audio.
    ``tier`` has what else changes the price, such as ``service_tier``.
    """

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    web_searches: int = 0
    storage_searches: int = 0
    reported: tuple[Api, Mapping[str, Any]] | None = attrs.field(default=None, kw_only=True)
    tier: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)

    @staticmethod
    def of(reply: Event) -> "Tokens | None":
        """From an event, which has its usage in Gemini's form."""
        if (usage := reply.usage_metadata) is None:
            return None
        read = (usage.prompt_token_count or 0) + (usage.tool_use_prompt_token_count or 0)
        written, thoughts = usage.candidates_token_count or 0, usage.thoughts_token_count or 0
        # Some providers count thinking as part of the answer, and some apart. The total has both.
        total = usage.total_token_count
        written = max(written, total - read) if total else written + thoughts
        searches = (
            len(reply.grounding_metadata.web_search_queries) if reply.grounding_metadata else 0
        )
        if "gemini-2" in (reply.model_version or ""):  # billed by the request, not by the query
            searches = min(searches, 1)
        details = {
            **usage.extra,
            "thoughtsTokenCount": min(thoughts, written),
            "toolUsePromptTokenCount": usage.tool_use_prompt_token_count,
        }
        tier = usage.extra.get("serviceTier") or _VERTEX_TIERS.get(
            usage.extra.get("trafficType", "")
        )
        return Tokens(
            read,
            written,
            min(read, usage.cached_content_token_count or 0),
            min(read, reply.extra.get("cacheCreationTokenCount") or 0),
            searches,
            reported=("gemini", {"usageMetadata": details}),
            tier={"service_tier": tier},
        )

    def counts(self) -> dict[str, int]:
        fields = attrs.asdict(self, recurse=False)
        return {name: count for name, count in fields.items() if isinstance(count, int)}


class Meter(Protocol):
    """A run's account. It is asked before each request, and told after."""

    @property
    def budgets(self) -> Sequence[Budget]:
        """Those that the run spends from: its ambient agent's and its tenant's."""

    async def check(self, *, can_resume: bool = True) -> None:
        """Wait until the budgets allow a request, and count it. It may raise ``Defer``.

        A turn that cannot resume is never stopped, and is held back only by ``requests``.
        """

    def record(self, usage: Usage) -> None:
        """Count one request. Not async, so that a cancelled request is counted too."""


current_meter: ContextVar[Meter | None] = ContextVar("current_meter", default=None)

runtime_retries: ContextVar[bool] = ContextVar("runtime_retries", default=False)
"""True where the caller tries again, as ``Retry`` does. A model then does not, or they multiply."""


@attrs.define
class Charge:
    """Charges one reply to ``meter``, which is ``None`` outside a run.

    ``api_url`` is where a provider's model is served, which decides whose prices apply.
    """

    _meter: Meter | None = None
    _model: str = ""
    _api_url: str | None = None
    _price: "Price | None" = attrs.field(default=None, init=False)
    tokens: Tokens | None = attrs.field(default=None, init=False)  # the last that were recorded

    async def prepare(self) -> None:
        """Call it before the first request. Cancellation ends it, and nothing is charged."""
        if self._meter is None:
            return
        limits_money = any(budget.usd is not None for budget in self._meter.budgets)
        # The price list is slow to load. Unless a budget needs it now, only a provider's model,
        # which is sure to report usage, waits for it before the request.
        if limits_money or self._api_url:
            await self._find_price(self._meter)
        if limits_money and self._price is None:
            error = AmbientError(
                "model.unknown_price",
                f"a budget limits dollars, but model {self._model!r} has no known price: give it "
                f"one with Budget(prices={{{self._model!r}: (input, output)}}), in dollars for a "
                "million tokens, or install or upgrade the 'prices' extra",
            )
            raise advise_retry(error, permanent=True)

    async def check_budgets(self) -> None:
        """Call it before each request, retries included. It waits while a budget is spent."""
        if self._meter is not None:
            await self._meter.check()

    def record(self, tokens: Tokens) -> None:
        self.tokens = tokens
        if self._meter is not None:
            usd = self._price(tokens) if self._price else None
            self._meter.record(Usage(tokens.input_tokens, tokens.output_tokens, usd))

    async def settle(self, reply: Event) -> None:
        """Charge for a reply, unless its model has. If cancelled, its tokens still count."""
        if self.tokens is not None:
            return
        if (tokens := Tokens.of(reply)) is None:
            if self._meter and any(each.tokens or each.usd for each in self._meter.budgets):
                logger.warning("model %r reported no usage, so no budget counts it", self._model)
            return
        try:
            if self._meter is not None:
                await self._find_price(self._meter)
        finally:
            self.record(tokens)

    async def _find_price(self, meter: Meter) -> None:
        self._price = await find_price(self._model, self._api_url, meter.budgets)


Price = Callable[[Tokens], float]
"""Gives dollars. It is only arithmetic, so a request that is being cancelled can use it."""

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
                if len(_listed) >= _MAX_CACHED_PRICES:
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

    def finer_counts(api: Api, reported: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        owner, flavor = _USAGE_FORMATS[api]
        readers = [(get_snapshot().find_provider(None, owner, None), flavor)]
        if owner == "openai":  # compatible providers add counts of their own
            flavors = [each.api_flavor for each in found.provider.extractors or ()]
            readers.append((found.provider, flavor if flavor in flavors else "default"))
        for reader, flavor in readers:
            with suppress(ValueError):
                yield from vars(reader.extract_usage(reported, api_flavor=flavor)[1]).items()

    def cost(counts: Mapping[str, Any], tier: Mapping[str, Any]) -> float:
        usage = genai_prices.Usage(**counts)
        return float(found.model.calc_price(usage, found.provider, price_context=tier).total_price)

    def price(tokens: Tokens) -> float:
        counts = _CACHED_MEDIA | tokens.counts()
        for name, count in finer_counts(*tokens.reported) if tokens.reported else ():
            counts[name] = max(count, counts.get(name, 0))
        # Counts that contradict each other are refused. Coarser ones are then better than none.
        for detailed in (counts, tokens.counts()):
            with suppress(ValueError):
                return cost(detailed, tokens.tier)
        return cost(Tokens(tokens.input_tokens, tokens.output_tokens).counts(), tokens.tier)

    return price
