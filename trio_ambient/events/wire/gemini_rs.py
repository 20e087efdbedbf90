"""The dialect of gemini-rs: six snake_case fields, whole seconds, and text as the only content."""

from typing import Any

import attrs

from ..content import Content, Part, Value, default_of
from ..event import Event
from . import leaves
from .fields import Tree, modelled_fields
from .leaves import FieldError
from .native import Codec

_EVENT_FIELDS = {"id", "invocation_id", "author", "content", "actions", "timestamp"}
_ACTION_FIELDS = ("escalate", "skip_summarization", "transfer_to_agent", "state_delta")
_EXACT_INTEGERS = range(-(2**63), 2**64)  # serde_json reads any other as a float


class GeminiRs(Codec):
    def write(self, event: Event) -> Tree:
        native = super().write(event)  # checks every type and value
        _refuse_others(event, _EVENT_FIELDS)
        actions = event.actions
        tree = {
            "id": event.id,
            "invocation_id": event.invocation_id or "",
            "author": event.author,
            "content": _text(event.content),
            "actions": {
                **{name: getattr(actions, name) for name in _ACTION_FIELDS},
                **actions.extra,
            },
            "timestamp": native["timestamp"],
            **event.extra,
        }
        leaves.refuse_surrogates(tree)
        for leaf, path in leaves.walk(tree):
            if isinstance(leaf, int) and int(leaf) not in _EXACT_INTEGERS:
                raise FieldError("does not fit in 64 bits", *path)
        return tree

    def read(self, tree: Any) -> Event:
        if not isinstance(tree, dict):
            raise leaves.wrong_type(tree, "an object")
        event = super().read(tree | {"content": None})
        text, content = tree.get("content"), None
        if isinstance(text, str):
            content = Content.from_text(text, "user" if event.author == "user" else "model")
        elif text is not None:
            raise leaves.wrong_type(text, "a string").under("content")
        return attrs.evolve(event, content=content, invocation_id=event.invocation_id or None)

    def write_time(self, value: Any) -> int:
        if leaves.millis(leaves.integer(value)) < 0:
            raise FieldError("is before 1970, and gemini-rs has unsigned seconds")
        return int(value // 1000)

    def read_time(self, value: Any, _: Any) -> int:
        return leaves.millis(value, 1000)


def _text(content: Content | None) -> str | None:
    if content is None:
        return None
    _refuse_extra(content, "content")
    for index, part in enumerate(content.parts):
        _refuse_others(part, {"text"}, "content", "parts", index)
        _refuse_extra(part, "content", "parts", index)
    return content.text() if content.parts else None


def _refuse_others(value: Value, allowed: set[str], *path: str | int) -> None:
    for field in modelled_fields(type(value)):
        if field.name not in allowed and getattr(value, field.name) != default_of(field):
            raise FieldError("has no place in gemini-rs", *path, field.name)


def _refuse_extra(value: Content | Part, *path: str | int) -> None:
    if value.extra:
        raise FieldError("has no place in gemini-rs", *path, "extra", min(value.extra))
