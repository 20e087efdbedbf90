"""Reads the JSON that a model wrote. What has one clear meaning is accepted, and nothing else."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from .tools import UNPARSED

_fenced = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE).fullmatch
_end_of_thinking = re.compile(r"</(?:think|thinking|thought|reasoning)>|\[/THINK\]").search
_spaces = re.compile(r"\s*").match


def parse_json(text: str) -> Any:
    """The one value in ``text``, or a ``ValueError`` that a model can act on."""
    values = list(_values(text))
    if len(values) != 1:
        raise ValueError(f"expected one JSON value, found {len(values)}")
    return values[0]


def parse_answer(text: str) -> Any:
    """Like ``parse_json``, after any thinking that the model wrote before its answer."""
    try:
        return parse_json(text)
    except ValueError:
        # The opening tag is not needed: some chat templates put it in the prompt.
        if (end := _end_of_thinking(text)) is None:
            raise
        return parse_json(text[end.end() :])


def parse_arguments(text: str) -> Mapping[str, Any]:
    """A call's arguments. What is not a JSON object is kept, so the model can be told of it."""
    try:
        # Servers encode arguments twice, send them twice, and put `{}` or `null` around them.
        values = [parse_json(v) if v and isinstance(v, str) else v for v in _values(text)]
    except ValueError:
        return {UNPARSED: text}
    first, *others = [value for value in values if value not in ({}, None, "")] or [{}]
    is_clear = isinstance(first, dict) and all(other == first for other in others)
    return first if is_clear else {UNPARSED: text}


def _values(text: str) -> Iterator[Any]:
    text = text.strip()
    if fence := _fenced(text):
        text = fence[1].strip()
    position = 0
    while position < len(text):
        try:
            value, end = _decoder.raw_decode(text, position)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        yield value
        position = space.end() if (space := _spaces(text, end)) else end


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    for key, value in pairs:
        if found[key] is not value and found[key] != value:
            raise ValueError(f"{key!r} has two different values")
    return found


# Not strict, so that a line break may stand in a string as it is.
_decoder = json.JSONDecoder(
    strict=False, parse_constant=_finite, parse_float=_finite, object_pairs_hook=_object
)
