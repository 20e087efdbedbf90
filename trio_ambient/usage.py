"""What model requests cost, and the limit that a user puts on it."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from datetime import timedelta

import attrs
from attrs.validators import gt, instance_of, optional

from .errors import missing_extra
from .values import seconds


@attrs.frozen
class Usage:
    """Tokens and money spent.

    Args:
        input_tokens: What models were sent.
        output_tokens: What they wrote, thinking included.
        usd: The cost in US dollars, or ``None`` without a price.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None

    def __add__(self, other: "Usage") -> "Usage":
        prices = [usd for usd in (self.usd, other.usd) if usd is not None]
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            sum(prices) if prices else None,
        )


def _in_seconds(per: float | timedelta) -> float:
    return seconds(per, "per")


@attrs.frozen
class Budget:
    """At most ``tokens``, ``usd`` dollars or ``requests`` in any ``per`` seconds.

    A run that meets it waits. Budgets with the same ``name`` are one, across the ambient agents of
    a process and the queues of a store. With ``requests``, that is a provider's rate limit.

    ``prices`` gives a model's name its dollars for a million input and a million output tokens.
    Other models' prices come from the ``prices`` extra. At an address that it does not know, the
    model's name decides, so give one that you host yourself a price, such as ``(0, 0)``.
    """

    per: float = attrs.field(converter=_in_seconds, validator=gt(0))
    tokens: int | None = attrs.field(default=None, validator=optional(gt(0)), kw_only=True)
    usd: float | None = attrs.field(default=None, validator=optional(gt(0)), kw_only=True)
    requests: int | None = attrs.field(
        default=None, validator=optional([instance_of(int), gt(0)]), kw_only=True
    )
    prices: Mapping[str, tuple[float, float]] | None = attrs.field(
        default=None, kw_only=True, hash=False
    )
    name: str | None = attrs.field(default=None, validator=optional(instance_of(str)), kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.tokens is None and self.usd is None and self.requests is None:
            raise ValueError("a Budget needs a limit: tokens=, usd= or requests=")
        for model, rates in (self.prices or {}).items():
            if not _are_rates(rates):
                raise ValueError(
                    f"the price of {model!r} is a pair, the dollars for a million input and for "
                    f"a million output tokens, not {rates!r}"
                )
        if self.usd and not self.prices and not importlib.util.find_spec("genai_prices"):
            raise missing_extra("prices", "Budget(usd=...) without prices=")


def _are_rates(rates: object) -> bool:
    return (
        isinstance(rates, Sequence)
        and len(rates) == 2
        and all(isinstance(rate, int | float) and 0 <= rate < math.inf for rate in rates)
    )
