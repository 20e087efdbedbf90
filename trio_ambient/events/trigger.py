"""What wakes an ambient agent."""

import os
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any

import attrs


def _unique_id() -> str:
    # Time first, so that a database appends new ids to its index instead of scattering them.
    return (time.time_ns().to_bytes(8) + os.urandom(8)).hex()


@attrs.frozen(slots=False)  # frozen classes are built faster without slots
class TriggerEvent:
    """One occurrence at a source. Triggers with the same ``source`` and ``id`` are duplicates.

    ``principal`` is who a verifier says sent it, and ``None`` if nobody vouched for it.
    """

    source: str
    payload: Any
    principal: str | None = None
    id: str = attrs.field(factory=_unique_id, kw_only=True)
    headers: Mapping[str, str] = attrs.field(factory=dict, kw_only=True, repr=False)
    received_at: datetime = attrs.field(factory=partial(datetime.now, UTC), kw_only=True)
