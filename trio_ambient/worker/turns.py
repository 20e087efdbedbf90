"""How a trigger becomes a turn: whose, in which session, saying what."""

import json
from collections.abc import Callable, Hashable
from typing import Any

import attrs

from ..events import Content, TriggerEvent

KeyFunction = Callable[[TriggerEvent], Hashable]
Prompt = str | Callable[[Any], str | Content]

_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)


@attrs.frozen
class TriggerSessionPolicy:
    """Which session a trigger's turn runs in. Make one with a class method.

    Args:
        session_of: Gives a trigger's session. Without it, each run has one of its own.
        keep: How many of those are kept in memory.
    """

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


def source_and_payload(trigger: TriggerEvent | tuple[TriggerEvent, ...]) -> str:
    if isinstance(trigger, tuple):
        return "\n\n".join(map(source_and_payload, trigger))
    payload = _ENCODER.encode(trigger.payload)
    # A lone surrogate stays a JSON escape, since no model API could be sent it otherwise.
    return f"Trigger from {trigger.source}:\n{payload}".encode(errors="backslashreplace").decode()


@attrs.frozen
class RunnerTriggerConfig:
    """How a trigger becomes an agent's turn.

    Args:
        user_id: The user who owns the sessions.
        session_policy: Which session each trigger's turn runs in.
        prompt: The user's message: a text, or a function of the trigger (with a ``Batch``, of the
            tuple of them).
    """

    user_id: str
    session_policy: TriggerSessionPolicy = attrs.field(
        default=TriggerSessionPolicy.per_trigger(), kw_only=True
    )
    prompt: Prompt = attrs.field(default=source_and_payload, kw_only=True)

    def content_for(self, trigger: TriggerEvent | tuple[TriggerEvent, ...]) -> Content:
        prompt = self.prompt if isinstance(self.prompt, str) else self.prompt(trigger)
        if not isinstance(prompt, str | Content):
            raise TypeError(f"prompt must give a str or Content, not {type(prompt).__name__}")
        return Content.from_text(prompt) if isinstance(prompt, str) else prompt

    def has_unused_parts(self) -> bool:
        """Whether anything but the session's function was set, which is all that a handler uses."""
        default = RunnerTriggerConfig("system")
        if self.session_policy.session_of is None:
            return self != default
        return self.prompt is not default.prompt

    def answer_test(self, batched: bool) -> Callable[[TriggerEvent], bool] | None:
        """Tells whether a trigger answers a long-running call. Only a custom prompt makes one."""
        if isinstance(self.prompt, str) or self.prompt is source_and_payload:
            return None

        def is_answer(trigger: TriggerEvent) -> bool:
            try:
                content = self.content_for((trigger,) if batched else trigger)
            except Exception:
                return False  # its run will raise this again
            return any(part.function_response for part in content.parts)

        return is_answer
