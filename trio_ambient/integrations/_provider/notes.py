"""What a provider needs back with a part, stored on that part.

It goes in ``partMetadata``, which ADK's own parts allow, so an exported session still reads there.
"""

from collections.abc import Mapping
from typing import Any

import attrs

from ...events import Part

_FIELD, _KEY = "partMetadata", "trio_ambient"


def with_notes(part: Part, **notes: Any) -> Part:
    """``part`` with those of ``notes`` that are not empty."""
    kept = {**notes_of(part), **{name: note for name, note in notes.items() if note}}
    return attrs.evolve(part, extra={**part.extra, _FIELD: {_KEY: kept}}) if kept else part


def notes_of(part: Part) -> Mapping[str, Any]:
    notes: Mapping[str, Any] = (part.extra.get(_FIELD) or {}).get(_KEY, {})
    return notes


def without_notes(part: Part) -> Part:
    if not notes_of(part):
        return part
    return attrs.evolve(part, extra={k: v for k, v in part.extra.items() if k != _FIELD})
