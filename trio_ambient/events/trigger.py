"""What wakes an ambient agent."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import attrs

from .ids import time_first_id

if TYPE_CHECKING:  # `typing` has no defaults before Python 3.13
    import typing_extensions

    Payload_co = typing_extensions.TypeVar("Payload_co", default=Any, covariant=True)
else:
    Payload_co = TypeVar("Payload_co", covariant=True)


@attrs.frozen(slots=False)  # frozen classes are built faster without slots
class TriggerEvent(Generic[Payload_co]):
    """One occurrence at a source. Triggers with the same ``source`` and ``id`` are duplicates.

    Args:
        source: The name of the source.
        payload: What happened. A store needs a value. With ``payload=``, it is of that class.
        principal: Who a verifier says sent it, or ``None`` if nobody vouched for it.
        id: Unique by default. Give the sender's own id, and a repeat is recognized.
        headers: What came with the payload, such as a request's or a mail's headers.
        received_at: When the source saw it. The default is now, in UTC.
    """

    source: str
    payload: Payload_co
    principal: str | None = None
    id: str = attrs.field(factory=time_first_id, kw_only=True)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    received_at: datetime = attrs.field(factory=partial(datetime.now, UTC), kw_only=True)
