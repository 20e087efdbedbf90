"""What a model loop stores so that the next attempt can go on where this one stops."""

from typing import Any, NotRequired, TypedDict

import attrs

from ..events import Event

_KEY = "trio_ambient_checkpoint"


class GatedCall(TypedDict):
    place: str  # the key under which the queue keeps this call's approval
    args: dict[str, Any]  # as the person is shown them
    refused_edits: NotRequired[list[str]]  # why the tool refused each earlier edit


@attrs.define
class Checkpoint:
    """It holds until its step's next checkpoint, model reply or tool response.

    The counts are here so that a deferral, which costs no attempt, cannot reset a limit.
    """

    model_calls: int = 0
    reasks: int = 0
    # The ids of the calls in the model's last reply that are still to run.
    open_calls: list[str] = attrs.field(factory=list)
    journaled: list[str] = attrs.field(factory=list)  # those that stay open, as they have entries
    gated: dict[str, GatedCall] = attrs.field(factory=dict)  # those of them that need approval
    # What that reply's finished calls asked for. It takes effect once no call is open.
    escalate: bool = False
    skip_summarization: bool = False
    output: Any = None
    transfer_to: str | None = None

    def stored_on(self, event: Event) -> Event:
        fields = attrs.asdict(
            self, filter=lambda field, value: field.name != "journaled" or bool(value)
        )
        return attrs.evolve(event, custom_metadata={_KEY: fields})

    @staticmethod
    def read(event: Event) -> "Checkpoint | None":
        stored = (event.custom_metadata or {}).get(_KEY)
        return None if stored is None else Checkpoint(**stored)
