"""What model requests cost, and the limit that a user puts on it."""

import importlib.util
import math
from collections.abc import Mapping, Sequence

import attrs
from attrs.validators import gt, optional

from .errors import missing_extra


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


@attrs.frozen
class Budget:
    """At most ``tokens``, or ``usd`` dollars, in any ``per`` seconds. A run that meets it waits.

    ``prices`` gives a model's name its dollars for a million input and a million output tokens.
    Other models' prices come from the ``prices`` extra. At an address that it does not know, the
    model's name decides, so give one that you host yourself a price, such as ``(0, 0)``.
    """

    per: float = attrs.field(validator=gt(0))
    tokens: int | None = attrs.field(default=None, validator=optional(gt(0)), kw_only=True)
    usd: float | None = attrs.field(default=None, validator=optional(gt(0)), kw_only=True)
    prices: Mapping[str, tuple[float, float]] | None = attrs.field(
        default=None, kw_only=True, hash=False
    )

    def __attrs_post_init__(self) -> None:
        if self.tokens is None and self.usd is None:
            raise ValueError("a Budget needs a limit: tokens=, usd=, or both")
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
