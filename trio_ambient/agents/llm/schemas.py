"""JSON Schemas and validation, for a function's parameters and for a typed answer.

It needs the ``tools`` extra.
"""

import dataclasses
import inspect
import json
import types
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, Union, get_args, get_origin

import attrs
import docstring_parser
import pydantic
import typing_extensions
from pydantic.json_schema import GenerateJsonSchema

from ...run.defaults import generates_defaults, keep_defaults
from ...run.follow_ups import default_id
from ...run.parts import run_under_way
from ..agent import Context
from .json_text import parse_answer, parse_json
from .tools import ToolContext, ToolError

_any = pydantic.TypeAdapter[Any](Any, config=pydantic.ConfigDict(ser_json_bytes="base64"))


class WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # a title repeats the name, and costs tokens in every request


class _ForParameters(WithoutTitles):
    """Adds rules that pydantic leaves out, since a person's edit is checked by the schema alone."""

    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        described = super().decimal_schema(schema)
        for option in described.get("anyOf", [described]):
            if option.get("type") == "string":
                option["format"] = "decimal"
                if "max_digits" not in schema and "decimal_places" not in schema:
                    option.pop("pattern", None)  # it says the same, with a worse error
        return described

    def url_schema(self, schema: Any) -> dict[str, Any]:
        described = super().url_schema(schema)
        if schemes := schema.get("allowed_schemes"):
            described["pattern"] = f"^({'|'.join(schemes).replace('+', '[+]')}):"
        return described


def describe_faults(error: pydantic.ValidationError) -> str:
    """Each bad field and what is wrong with it, without the values."""
    faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
    return "; ".join(fault.removeprefix(": ") for fault in faults)


def as_json_value(value: Any, *, by_alias: bool | None = None) -> Any:
    return _any.dump_python(value, mode="json", by_alias=by_alias, fallback=_attrs_as_dict)


def _attrs_as_dict(value: Any) -> dict[str, Any]:
    if not attrs.has(type(value)):
        raise TypeError(f"the result holds a {type(value).__name__}, which has no JSON form")
    return attrs.asdict(value, recurse=False)


# pydantic's names for "a container was expected".
_NOT_A_CONTAINER = {
    f"{kind}_type" for kind in ("list", "tuple", "set", "frozen_set", "dict", "model", "dataclass")
}


class Signature:
    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise TypeError(f"a tool is a function or a Tool, not {type(fn).__name__}")
        # What a partial has bound may be a secret, and is not the model's to see or change.
        inner, hidden = (fn.func, fn.keywords) if isinstance(fn, partial) else (fn, {})
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(f"tool {self.name!r} is a generator: return its result instead")
        doc = docstring_parser.parse(inspect.getdoc(inner) or "")
        self.description = (doc.description or "").strip()
        described = {parameter.arg_name: parameter.description for parameter in doc.params}

        self._context_names: list[str] = []
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(fn, eval_str=True).parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"tool {self.name!r}: a model cannot pass {parameter} by name")
            if _is_context(parameter.annotation):
                self._context_names.append(name)
            elif name not in hidden:
                # The prefix keeps names like `json` and `_id` clear of pydantic's own.
                fields[f"arg_{name}"] = _field(parameter, described.get(name))
        try:
            self._model = pydantic.create_model(self.name, __config__={"extra": "forbid"}, **fields)
            self.schema = self._model.model_json_schema(schema_generator=_ForParameters)
        except pydantic.PydanticUserError as error:
            raise TypeError(f"tool {self.name!r} has a parameter with no JSON form") from error
        del self.schema["title"]

    def bind(self, args: Mapping[str, Any], ctx: ToolContext) -> dict[str, Any]:
        """The function's keyword arguments, or a ``ToolError`` that names each bad one."""
        values, run = self._values(args), run_under_way()
        if run is not None and generates_defaults(self._model):
            name = default_id(run, f"arguments of {self.name}", args)  # a part may bind several
            keep_defaults(run._journal, name, values, self._values(args))
        return values | dict.fromkeys(self._context_names, ctx)

    def spelled_out(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """The values that ``bind`` would give, defaults included, as arguments in JSON.

        One whose JSON would not be read back as the same value, such as a ``SecretStr``, is left
        as it was given.
        """
        spelled = dict(args)
        for name, value in self._values(args).items():
            with suppress(ToolError, TypeError, ValueError):
                candidate = spelled | {name: as_json_value(value, by_alias=True)}
                json.dumps(candidate[name], allow_nan=False)
                if self._values(candidate)[name] == value:
                    spelled = candidate
        return spelled

    def _values(self, args: Mapping[str, Any]) -> dict[str, Any]:
        try:
            valid = self._validate(args)
        except pydantic.ValidationError as error:
            raise ToolError(f"bad arguments: {describe_faults(error)}") from None
        return {field.removeprefix("arg_"): value for field, value in valid}

    def _validate(self, args: Mapping[str, Any]) -> Any:
        try:
            # A copy, because the stored event holds the original.
            return self._model.model_validate(deepcopy(dict(args)))
        except pydantic.ValidationError as error:
            faults = [fault for fault in error.errors() if len(fault["loc"]) == 1]
        meant = deepcopy(dict(args))
        for fault in faults:
            if (name := str(fault["loc"][0])) in meant:
                meant[name] = _as_meant(meant[name], fault["type"])
        return self._model.model_validate(meant)

    @staticmethod
    def as_response(result: Any) -> dict[str, Any]:
        """A JSON object, which is what providers and stores take."""
        value = as_json_value(result)
        return value if isinstance(value, dict) else {"result": value}


def _as_meant(value: Any, fault: str) -> Any:
    """Servers that parse calls out of a model's text have to guess each argument's type."""
    if fault == "string_type" and type(value) is int:
        return str(value)
    if fault in _NOT_A_CONTAINER and isinstance(value, str):
        with suppress(ValueError):
            if isinstance(parsed := parse_json(value), list | dict):
                return parsed
    return value


def _is_context(annotation: Any) -> bool:
    return any(each in (Context, ToolContext) for each in (annotation, *get_args(annotation)))


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    default = ... if parameter.default is parameter.empty else parameter.default
    described: dict[str, Any] = {"description": description} if description else {}
    return Annotated[annotation, pydantic.Field(alias=parameter.name, **described)], default


class OutputType:
    def __init__(self, cls: type) -> None:
        if not (_is_record(cls) or (isinstance(cls, type) and issubclass(cls, pydantic.BaseModel))):
            raise TypeError(
                f"output_type is a dataclass, attrs class, pydantic model or TypedDict, not {cls!r}"
            )
        try:
            self._adapter = _adapter_for(cls)
            schema = self._adapter.json_schema(schema_generator=WithoutTitles)
        except (pydantic.PydanticUserError, NameError) as error:
            raise TypeError(f"output_type {cls.__name__} has a field with no JSON form") from error
        if "$ref" in schema:  # a class that contains itself; providers want an object at the root
            schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
        self.schema: dict[str, Any] = schema
        self.instruction = (
            "Give your final answer as one JSON value that fits this JSON Schema, and no other "
            f"text:\n{json.dumps(schema, ensure_ascii=False)}"
        )

    def parse(self, text: str) -> Any:
        """The answer as JSON, or a ``ValueError`` that tells the model what is wrong."""
        try:
            tree = parse_answer(text)
        except ValueError as error:
            raise ValueError(f"it is not JSON: {error}") from None
        try:
            # Validated as JSON: only then does a strict model accept a string for a date.
            value = self._adapter.validate_json(json.dumps(tree))
        except pydantic.ValidationError as error:
            raise ValueError(describe_faults(error)) from None
        return as_json_value(value, by_alias=True)


def _adapter_for(cls: type) -> pydantic.TypeAdapter[Any]:
    try:
        return pydantic.TypeAdapter(cls)
    except pydantic.PydanticUserError:
        # pydantic reads no attrs class, and before Python 3.12 no `typing.TypedDict`.
        return pydantic.TypeAdapter(_translated(cls, {}))


def _is_record(hint: Any) -> bool:
    return isinstance(hint, type) and (
        attrs.has(hint) or dataclasses.is_dataclass(hint) or typing_extensions.is_typeddict(hint)
    )


def _translated(hint: Any, done: dict[type, Any]) -> Any:
    """``hint``, with each record class in it replaced by a TypedDict that pydantic can read."""
    if _is_record(hint):
        return done[hint] if hint in done else _translated_record(hint, done)
    origin, args = get_origin(hint), get_args(hint)
    if origin is None or origin is Literal or not args:
        return hint
    args = tuple(_translated(arg, done) for arg in args)
    generic: Any = Union if origin is types.UnionType else origin
    return generic[args if len(args) > 1 else args[0]]


def _translated_record(cls: Any, done: dict[type, Any]) -> Any:
    hints = typing_extensions.get_type_hints(cls, include_extras=True)
    fields = _fields(cls)
    make: Any = typing_extensions.TypedDict
    record = make(
        cls.__name__, {key: Any if needed else NotRequired[Any] for _, key, needed in fields}
    )
    record.__doc__ = cls.__doc__
    done[cls] = Annotated[record, pydantic.AfterValidator(partial(_build, cls))]
    # Filled in last, since a field may be of this very class.
    record.__annotations__ = {
        key: _translated(hints.get(name, Any), done) for name, key, _ in fields
    }
    return done[cls]


def _fields(cls: Any) -> list[tuple[str, str, bool]]:
    """Each field's name, its keyword in the constructor, and whether it is required."""
    if attrs.has(cls):
        return [(f.name, f.alias, f.default is attrs.NOTHING) for f in attrs.fields(cls) if f.init]
    if dataclasses.is_dataclass(cls):
        return [
            (f.name, f.name, f.default is f.default_factory is dataclasses.MISSING)
            for f in dataclasses.fields(cls)
            if f.init
        ]
    return [(name, name, name in cls.__required_keys__) for name in cls.__annotations__]


def _build(cls: Any, values: dict[str, Any]) -> Any:
    """Calls the class, so that its defaults, converters and validators apply."""
    try:
        return cls(**values)
    except (TypeError, ValueError) as error:
        # The validators of attrs add the whole field after their message.
        raise ValueError(*error.args[:1]) from error
