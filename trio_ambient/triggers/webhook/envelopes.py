"""Formats that wrap the payload, chosen by ``WebhookTrigger(..., envelope=NAME)``."""

from collections.abc import Callable, Mapping, Sequence

from .request import Delivery

Unwrap = Callable[[Mapping[str, str], bytes], Sequence[Delivery]]
"""From lower-case headers and the inflated body to deliveries. ``ValueError`` gives 400."""

ENVELOPES: dict[str, Unwrap] = {}
