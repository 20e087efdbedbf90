"""Puts tool calls together from a Chat Completions stream.

OpenAI numbers each call, and gives its id and name once. Compatible servers may number every call
0, or none, or every fragment; leave ids out, repeat one, or make a new one for each fragment;
repeat or split the name; and send arguments as an object, as growing prefixes, or twice.
"""

import json
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import attrs

from ...agents.llm.json_text import parse_arguments
from ...agents.llm.tools import UNPARSED
from ...events import FunctionCall, Part
from .._provider.notes import with_notes


@attrs.define
class _Call:
    index: int | None
    id: str | None
    name: str
    fragments: list[str]
    extra_content: Any

    @staticmethod
    def of(delta: Mapping[str, Any]) -> "_Call":
        function = delta.get("function") or {}
        arguments = function.get("arguments")
        if not isinstance(arguments, str | None):
            arguments = json.dumps(arguments)
        return _Call(
            delta.get("index"),
            None if delta.get("id") in (None, "", "null") else str(delta["id"]),
            function.get("name") or "",
            [arguments] if arguments else [],
            delta.get("extra_content"),
        )

    @property
    def args(self) -> Mapping[str, Any]:
        args = parse_arguments("".join(self.fragments))
        if UNPARSED in args and all(b.startswith(a) for a, b in pairwise(self.fragments)):
            return parse_arguments(self.fragments[-1])
        return args

    @property
    def is_complete(self) -> bool:
        # The first test spares parsing long arguments again at each of their fragments.
        ends_well = bool(self.fragments) and self.fragments[-1].rstrip().endswith(("}", '}"'))
        return ends_well and UNPARSED not in self.args

    def goes_on_with(self, piece: "_Call") -> bool:
        if not (piece.name and self.name):
            return True
        if piece.name != self.name:  # another call, unless it is the rest of the name
            return bool(self.id and not piece.id and not self.fragments)
        if not self.is_complete:
            return piece.id in (None, self.id) or bool(piece.fragments)
        # Some servers repeat a finished call whole, and some send `{}` before the real arguments.
        if self.id and piece.id in (None, self.id):
            return not piece.fragments or self.args in ({}, piece.args)
        return False

    def add(self, piece: "_Call") -> None:
        self.id = self.id or piece.id
        if piece.name != self.name:
            self.name = piece.name if piece.name.startswith(self.name) else self.name + piece.name
        self.fragments += piece.fragments
        self.extra_content = piece.extra_content or self.extra_content


class Calls:
    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def read(self, delta: Mapping[str, Any]) -> None:
        piece = _Call.of(delta)
        if (call := self._candidate_for(piece)) and call.goes_on_with(piece):
            call.add(piece)
        else:
            self._calls.append(piece)

    def _candidate_for(self, piece: _Call) -> _Call | None:
        calls = [call for call in self._calls if piece.index in (None, call.index)]
        # Some servers give each fragment of one call a new index.
        if not calls and not piece.name:
            calls = [call for call in self._calls if piece.id in (None, call.id)]
        calls = [call for call in calls if piece.id and call.id == piece.id] or calls
        if calls and not piece.name and piece.id not in (None, calls[-1].id):
            return None if calls[-1].is_complete and calls[-1].args else calls[-1]
        return calls[-1] if calls else None

    def parts(self) -> list[Part]:
        return [
            with_notes(
                Part(function_call=FunctionCall(call.name, call.args, call.id)),
                extra_content=call.extra_content,
            )
            for call in self._calls
            if call.name or call.fragments
        ]
