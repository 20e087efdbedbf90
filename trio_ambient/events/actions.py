"""What an event does: control flow, and changes to the session's state."""

import re
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, ClassVar, Self

import attrs

from .content import Value

_ESCAPE = ":literal"
_is_reserved = re.compile(f"adk:(?:removed|format)(?:{_ESCAPE})*").fullmatch


@attrs.frozen(slots=False, repr=False, kw_only=True)
class EventActions(Value):
    """Control flow and a state delta.

    ``None`` is an ordinary value, so deletions have an entry of their own, ``REMOVED_KEYS``. It
    counts only in a delta marked with ``FORMAT``, where state keys that would collide with the
    two are escaped. In any other delta, every entry is a literal key.

    Args:
        escalate: Ask the enclosing loop of agents to stop.
        skip_summarization: End the turn with this tool response, without asking the model again.
        transfer_to_agent: The name of the agent that takes over the conversation.
        state_delta: The session's state keys to set. ``state_change`` builds one that also deletes.
    """

    REMOVED_KEYS: ClassVar[str] = "adk:removed"
    FORMAT: ClassVar[str] = "adk:format"
    FORMAT_VERSION: ClassVar[str] = "gemini-adk/state-delta/1"

    escalate: bool = False
    skip_summarization: bool = False
    transfer_to_agent: str | None = None
    state_delta: Mapping[str, Any] = attrs.field(factory=dict)

    @classmethod
    def transfer(cls, name: str) -> Self:
        """Hand the conversation to the agent with this name."""
        return cls(transfer_to_agent=name)

    @classmethod
    def state_change(cls, values: Mapping[str, Any], removed: Iterable[str] = ()) -> Self:
        """An encoded, marked delta that sets ``values`` and then deletes ``removed``."""
        if isinstance(removed, str):
            raise TypeError(f"removed keys are a collection of strings: write [{removed!r}]")
        delta = {cls.encode_key(key): value for key, value in values.items()}
        if removed := list(removed):
            delta[cls.REMOVED_KEYS] = removed
        delta[cls.FORMAT] = cls.FORMAT_VERSION
        return cls(state_delta=delta)

    @classmethod
    def state_removed(cls, keys: Iterable[str]) -> Self:
        """A marked delta that deletes ``keys``."""
        return cls.state_change({}, keys)

    def mark_format(self) -> Self:
        """A copy that declares its keys already encoded, and ``REMOVED_KEYS`` a removal list."""
        return attrs.evolve(
            self, state_delta={**self.state_delta, self.FORMAT: self.FORMAT_VERSION}
        )

    def is_format_marked(self) -> bool:
        """Whether the delta has the marker that this version knows. A newer one does not count."""
        return self.state_delta.get(self.FORMAT) == self.FORMAT_VERSION

    def removed_keys(self) -> list[str]:
        """The state keys that this delta deletes. An unmarked delta deletes none."""
        keys = self.state_delta.get(self.REMOVED_KEYS)
        if not (isinstance(keys, list | tuple) and self.is_format_marked()):
            return []
        return [key for key in keys if isinstance(key, str)]

    def state_changes(self) -> tuple[dict[str, Any], list[str]]:
        """The values to set, under their own keys, and the keys to delete. No key is in both."""
        if not self.is_format_marked():
            return dict(self.state_delta), []
        values = {
            self.decode_key(key): value
            for key, value in self.state_delta.items()
            if key != self.FORMAT and key != self.REMOVED_KEYS
        }
        removed = self.removed_keys()
        for key in removed:
            values.pop(key, None)
        return values, removed

    def apply_to(self, state: MutableMapping[str, Any]) -> None:
        """Replay this delta into ``state``, in place."""
        values, removed = self.state_changes()
        state.update(values)
        for key in removed:
            state.pop(key, None)

    @staticmethod
    def encode_key(key: str) -> str:
        """The entry that carries a state key: one that looks reserved gains a ``:literal``."""
        return key + _ESCAPE if _is_reserved(key) else key

    @staticmethod
    def decode_key(key: str) -> str:
        """The inverse of ``encode_key``. It is right only for the entries of a marked delta."""
        return key.removesuffix(_ESCAPE) if _is_reserved(key) else key
