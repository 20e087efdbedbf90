"""A function's parameters as a JSON Schema and a validator. It needs the ``tools`` extra."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Annotated, Any, get_args

import attrs
import docstring_parser
import pydantic
from pydantic.json_schema import GenerateJsonSchema

from ..context import Context
from .tools import ToolContext, ToolError

_to_json = pydantic.TypeAdapter[Any](Any, config=pydantic.ConfigDict(ser_json_bytes="base64"))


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
            self.schema = self._model.model_json_schema(schema_generator=_WithoutTitles)
        except pydantic.PydanticUserError as error:
            raise TypeError(f"tool {self.name!r} has a parameter with no JSON form") from error
        del self.schema["title"]

    def bind(self, args: Mapping[str, Any], ctx: ToolContext) -> dict[str, Any]:
        """The function's keyword arguments, or a ``ToolError`` that names each bad one."""
        try:
            # A copy, because the stored event holds the original.
            valid = self._model.model_validate(deepcopy(dict(args)))
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ToolError(f"bad arguments: {'; '.join(faults)}") from None
        values = {field.removeprefix("arg_"): value for field, value in valid}
        return values | dict.fromkeys(self._context_names, ctx)

    @staticmethod
    def as_response(result: Any) -> dict[str, Any]:
        """A JSON object, which is what providers and stores take."""
        value = _to_json.dump_python(result, mode="json", fallback=_attrs_as_dict)
        return value if isinstance(value, dict) else {"result": value}


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # a title repeats the name, and costs tokens in every request


def _is_context(annotation: Any) -> bool:
    return any(each in (Context, ToolContext) for each in (annotation, *get_args(annotation)))


def _field(parameter: inspect.Parameter, description: str | None) -> tuple[Any, Any]:
    annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
    default = ... if parameter.default is parameter.empty else parameter.default
    described: dict[str, Any] = {"description": description} if description else {}
    return Annotated[annotation, pydantic.Field(alias=parameter.name, **described)], default


def _attrs_as_dict(value: Any) -> dict[str, Any]:
    if not attrs.has(type(value)):
        raise TypeError(f"the result holds a {type(value).__name__}, which has no JSON form")
    return attrs.asdict(value, recurse=False)
