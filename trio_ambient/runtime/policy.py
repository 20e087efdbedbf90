"""How a trigger becomes a turn: whose, in which session, saying what."""

import json
from collections.abc import Callable, Hashable

import attrs

from ..events import Content, TriggerEvent

KeyFunction = Callable[[TriggerEvent], Hashable]

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


@attrs.frozen
class TriggerSessionPolicy:
    """Which session a trigger's turn runs in. Make one with a class method."""

    session_of: KeyFunction | None
    keep: int = attrs.field(default=1000, validator=attrs.validators.ge(1))

    @classmethod
    def per_trigger(cls, *, keep: int = 1000) -> "TriggerSessionPolicy":
        """A new session each time, so no history grows. Only the latest ``keep`` are kept."""
        return cls(None, keep)

    @classmethod
    def shared(cls, session_id: str) -> "TriggerSessionPolicy":
        """One session for all triggers, which therefore run one at a time."""
        return cls(lambda trigger: session_id)

    @classmethod
    def keyed(cls, fn: KeyFunction) -> "TriggerSessionPolicy":
        """The session ``str(fn(trigger))``, or a per-trigger one where ``fn`` gives ``None``."""
        return cls(fn)


def source_and_payload(trigger: TriggerEvent) -> str:
    payload = _ENCODER.encode(trigger.payload)
    # A lone surrogate stays a JSON escape, since no model API could be sent it otherwise.
    return f"Trigger from {trigger.source}:\n{payload}".encode(errors="backslashreplace").decode()


@attrs.frozen
class RunnerTriggerConfig:
    user_id: str
    session_policy: TriggerSessionPolicy = attrs.field(
        default=TriggerSessionPolicy.per_trigger(), kw_only=True
    )
    prompt: str | Callable[[TriggerEvent], str | Content] = attrs.field(
        default=source_and_payload, kw_only=True
    )

    def content_for(self, trigger: TriggerEvent) -> Content:
        prompt = self.prompt if isinstance(self.prompt, str) else self.prompt(trigger)
        if not isinstance(prompt, str | Content):
            raise TypeError(f"prompt must give a str or Content, not {type(prompt).__name__}")
        return Content.from_text(prompt) if isinstance(prompt, str) else prompt
