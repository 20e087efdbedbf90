"""What an event says, as a role and its parts, and the base class of all an event's values."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import attrs


@attrs.frozen(slots=False, repr=False)  # frozen classes are built faster without slots
class Value:
    """The base of an event and its parts."""

    extra: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)
    """The JSON fields that the class does not model, kept so that they are written back."""

    def __repr__(self) -> str:
        """Leave out the fields that have their defaults, which is usually most of them."""
        shown = (
            f"{field.name}={value!r}"
            for field in sorted(attrs.fields(type(self)), key=lambda field: field.inherited)
            if (value := getattr(self, field.name)) != default_of(field)
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def default_of(field: "attrs.Attribute[Any]") -> Any:
    """A field's default, or ``attrs.NOTHING`` if it is required or generated, like an id."""
    if field.metadata.get("generated"):
        return attrs.NOTHING
    factory = getattr(field.default, "factory", None)
    return factory() if factory else field.default


@attrs.frozen(slots=False, repr=False)
class FunctionCall(Value):
    """A model's request to run a tool.

    Args:
        name: The tool's.
        args: Its arguments, as a JSON object.
        id: The response carries the same one.
    """

    name: str = ""
    args: Mapping[str, Any] = attrs.field(factory=dict)
    id: str | None = None


@attrs.frozen(slots=False, repr=False)
class FunctionResponse(Value):
    """A tool's answer to a call.

    Args:
        name: The tool's.
        response: Its result, as a JSON object.
        id: That of the call.
    """

    name: str = ""
    response: Mapping[str, Any] = attrs.field(factory=dict)
    id: str | None = None


@attrs.frozen(slots=False, repr=False)
class Blob(Value):
    """Bytes carried in the event itself.

    Args:
        mime_type: Such as ``image/png``.
        data: The bytes themselves, not base64.
        display_name: A label for people, such as a file name.
    """

    mime_type: str | None = None
    data: bytes = b""
    display_name: str | None = None


@attrs.frozen(slots=False, repr=False)
class FileData(Value):
    """A reference to bytes kept elsewhere.

    Args:
        mime_type: Such as ``image/png``.
        file_uri: Where the bytes are.
        display_name: A label for people, such as a file name.
    """

    mime_type: str | None = None
    file_uri: str | None = None
    display_name: str | None = None


@attrs.frozen(slots=False, repr=False)
class ExecutableCode(Value):
    """Code that a model wrote in order to have it run.

    Args:
        code: The source text.
        language: Such as ``PYTHON``.
        id: Its result carries the same one.
    """

    code: str = ""
    language: str | None = None
    id: str | None = None


@attrs.frozen(slots=False, repr=False)
class CodeExecutionResult(Value):
    """What came of running an ``ExecutableCode``.

    Args:
        outcome: Such as ``OUTCOME_OK``.
        output: What it printed, or its error.
        id: That of the code.
    """

    outcome: str | None = None
    output: str | None = None
    id: str | None = None


@attrs.frozen(slots=False, repr=False, kw_only=True)
class Part(Value):
    """One piece of a message. Usually one payload is set, but several or none may be.

    Args:
        text: Plain text.
        thought: The text is the model's reasoning, not its answer.
        thought_signature: Opaque bytes that the provider wants back with this part.
        function_call: A request to run a tool.
        function_response: A tool's answer.
        inline_data: Bytes, such as an image.
        file_data: A reference to bytes kept elsewhere.
        executable_code: Code that the model wants run.
        code_execution_result: What came of running it.
    """

    text: str | None = None
    thought: bool = False
    thought_signature: bytes | None = None
    function_call: FunctionCall | None = None
    function_response: FunctionResponse | None = None
    inline_data: Blob | None = None
    file_data: FileData | None = None
    executable_code: ExecutableCode | None = None
    code_execution_result: CodeExecutionResult | None = None


def _parts(parts: Iterable[Part]) -> tuple[Part, ...]:
    if isinstance(parts, str):
        raise TypeError("parts is a sequence of Part; for a string, use Content.from_text()")
    return tuple(parts)


@attrs.frozen(slots=False, repr=False)
class Content(Value):
    """A message.

    Args:
        role: ``"user"`` or ``"model"``.
        parts: What it says, in order.
    """

    role: str | None = None
    parts: tuple[Part, ...] = attrs.field(default=(), converter=_parts)

    @classmethod
    def from_text(cls, text: str, role: str = "user") -> Self:
        """A message of one text part."""
        return cls(role, (Part(text=text),))

    def text(self, separator: str = "", include_thoughts: bool = False) -> str:
        """The text parts, joined. A model's thoughts are left out unless asked for."""
        return separator.join(
            part.text
            for part in self.parts
            if part.text is not None and (include_thoughts or not part.thought)
        )
