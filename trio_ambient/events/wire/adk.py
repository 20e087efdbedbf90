"""The dialects of ADK Python and ADK Kotlin."""

from collections.abc import Mapping
from typing import Any

import attrs

from ..actions import EventActions
from ..content import Blob, FunctionCall, FunctionResponse, Part, Value, default_of
from ..event import Event
from ..metadata import (
    CacheMetadata,
    Citation,
    CitationMetadata,
    GroundingChunk,
    GroundingMetadata,
    GroundingSource,
    GroundingSupport,
    NodeInfo,
    UsageMetadata,
)
from . import leaves
from .fields import ReadHook, Tree, WriteHook, camel, modelled_fields, spellings
from .leaves import FieldError
from .native import Codec


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# The fields of google-adk 2.17 that we do not model. They are kept in `extra`.
UNMODELLED: dict[type, frozenset[str]] = {
    Event: _names(
        """turnCompleteReason interactionStatus inputTranscription outputTranscription
        liveSessionId liveSessionResumptionUpdate voiceActivity cacheCreationTokenCount goAway
        logprobsResult interactionId environmentId isolationScope"""
    ),
    EventActions: _names(
        """artifactDelta endOfAgent rewindBeforeInvocationId requestedAuthConfigs route agentState
        requestedToolConfirmations compaction transferReason renderUiWidgets setModelResponse"""
    ),
    Part: _names(
        """toolCall toolResponse videoMetadata partMetadata mediaResolution mediaProcessing
        audioTranscription speechMetadata documentMetadata spreadsheetMetadata audioMetadata
        imageMetadata"""
    ),
    FunctionCall: _names("partialArgs willContinue"),
    FunctionResponse: _names("parts scheduling willContinue"),
    UsageMetadata: _names(
        """cacheTokensDetails candidatesTokensDetails promptTokensDetails
        toolUsePromptTokensDetails trafficType serviceTier"""
    ),
    Citation: _names("publicationDate"),
    GroundingMetadata: _names(
        """imageSearchQueries retrievalMetadata searchEntryPoint googleMapsWidgetContextToken
        retrievalQueries sourceFlaggingUris"""
    ),
    GroundingChunk: _names("image maps"),
    GroundingSource: _names(
        "domain documentName ragChunk customMetadata fileSearchStore pageNumber mediaId"
    ),
    GroundingSupport: _names("renderedParts"),
}

# Maps of the actions that ADK Python writes even when they are empty.
ACTION_MAPS = ("artifactDelta", "requestedAuthConfigs", "requestedToolConfirmations")
# Under these keys lies the user's own data, whose keys and nulls must stay as they are.
_FREE_FORM = {
    *ACTION_MAPS,
    *_names("args response payload partMetadata agentState setModelResponse"),
}


def tidy(cls: type, tree: Tree) -> Tree:
    """``tree`` with ADK's unmodelled fields in the one form that both ADKs read.

    That is camelCase, with what is unset left out. Any other key is left alone.
    """
    known = UNMODELLED.get(cls, ())
    tidied = {}
    for key, value in tree.items():
        name = camel(key)
        if name not in known:
            tidied[key] = value
        elif value is not None and not (name in ACTION_MAPS and value == {}):
            tidied[name] = _tidy_value(name, value)
    return tidied


def _tidy_value(name: str, value: Any) -> Any:
    if name in _FREE_FORM:
        return value
    if isinstance(value, list | tuple):
        return [_tidy_value(name, item) for item in value]
    if isinstance(value, Mapping):
        return {camel(k): _tidy_value(camel(k), v) for k, v in value.items() if v is not None}
    return value


# Fields that we leave out when they are empty, but that ADK Python writes.
_EMPTY_FIELDS: dict[type, Tree] = {
    FunctionCall: {"args": {}},
    FunctionResponse: {"response": {}},
    Blob: {"data": ""},
}
# Keys that ADK Python's Event takes as shorthand for other fields.
_EVENT_SHORTHANDS = {"message", "state", "route", "node_path"}
_ACTIVE_CACHE = ("cache_name", "expire_time", "invocations_used")


class _ExtraAsRead(dict[str, Any]):
    """An ``extra`` that also remembers which fields ADK gave as false or empty.

    ADK tells those from unset fields, so they are written back. Equality ignores them.
    """

    empty_fields: Tree


class AdkPython(Codec):
    """Float seconds, strict about unknown keys, and no way to delete state."""

    bytes_alphabet = b"-_"

    def write(self, event: Event) -> Tree:
        tree: Tree = {"invocationId": "", "nodeInfo": {"path": ""}} | super().write(event)
        maps: Tree = {name: {} for name in ("stateDelta", *ACTION_MAPS)}
        tree["actions"] = maps | tree.get("actions", {})
        leaves.refuse_surrogates(tree)
        return tree

    def read(self, tree: Any) -> Event:
        event = super().read(tree)
        actions = event.actions
        if actions.is_format_marked():
            # To ADK our marker is an ordinary state key. Escaping the delta keeps it one.
            escaped = EventActions.state_change(actions.state_delta).state_delta
            actions = attrs.evolve(actions, state_delta=escaped)
        return attrs.evolve(event, actions=actions, invocation_id=event.invocation_id or None)

    def write_time(self, value: Any) -> float:
        return leaves.millis(leaves.integer(value)) / 1000

    def read_time(self, value: Any, _: Any) -> int:
        return leaves.millis(value, 1000)

    def writer(self, cls: type[Value]) -> WriteHook:
        write_native = super().writer(cls)

        def write(value: Any) -> Tree:
            tree = tidy(cls, write_native(value))
            _refuse_unknown(cls, tidy(cls, dict(value.extra)))
            if cls is EventActions:
                tree = _write_python_actions(value, tree)
            elif cls is CacheMetadata:
                tree = _write_cache(tree)
            empty = getattr(value.extra, "empty_fields", _EMPTY_FIELDS.get(cls, {}))
            return tree | {key: item for key, item in empty.items() if key not in tree}

        return write

    def reader(self, cls: type[Value]) -> ReadHook:
        read_native = super().reader(cls)
        never_none = {
            key: spellings(field.name)[0]
            for field in modelled_fields(cls)
            if default_of(field) not in (None, attrs.NOTHING)
            for key in spellings(field.name)
        }

        def read(tree: Any, _: Any) -> Value:
            value: Value = read_native(tree, cls)
            extra = _ExtraAsRead(tidy(cls, {k: v for k, v in value.extra.items() if v is not None}))
            extra.empty_fields = {
                never_none[key]: item
                for key, item in tree.items()
                if key in never_none and item is not None and not item
            }
            return attrs.evolve(value, extra=extra)

        return read


def _refuse_unknown(cls: type, extra: Tree) -> None:
    for key in extra:
        if cls is Event and key in _EVENT_SHORTHANDS:
            raise FieldError("has a meaning of its own in ADK Python", "extra", key)
        if cls not in (Event, NodeInfo) and key not in UNMODELLED.get(cls, ()):
            raise FieldError("is a field that ADK Python would reject", "extra", key)


def _write_python_actions(actions: EventActions, tree: Tree) -> Tree:
    values, removed = actions.state_changes()
    if removed:
        raise FieldError("is a deletion, which ADK Python cannot spell", "state_delta", removed[0])
    tree["stateDelta"] = values
    compaction = tree.get("compaction")
    for bound in ("startTimestamp", "endTimestamp"):
        time = compaction.get(bound) if isinstance(compaction, dict) else None
        # ADK Kotlin gives these in milliseconds, and ADK Python wants seconds.
        if isinstance(time, int | float) and time >= leaves.SECONDS_BELOW:
            tree["compaction"][bound] = time / 1000
    return tree


def _write_cache(tree: Tree) -> Tree:
    """The one object that ADK Python reads in snake_case only."""
    names = {spellings(field.name)[0]: field.name for field in modelled_fields(CacheMetadata)}
    tree = {names[key]: item for key, item in tree.items()}
    if 0 < sum(name in tree for name in _ACTIVE_CACHE) < len(_ACTIVE_CACHE):
        raise FieldError(f"needs all or none of {', '.join(_ACTIVE_CACHE)}")
    return tree


_REMOVED = "__ADK_SENTINEL_REMOVED__"
# Fields that we leave out when they are empty, but that ADK Kotlin requires.
_REQUIRED: dict[type, Tree] = {FunctionCall: {"args": {}}, FunctionResponse: {"name": ""}}
# The two ADKs give `agentState` different shapes, so Kotlin's has another name in `extra`.
_AGENT_STATE = "kotlinAgentState"


class AdkKotlin(Codec):
    """Close to the native form, with a sentinel value for deletions."""

    def writer(self, cls: type[Value]) -> WriteHook:
        write_native = super().writer(cls)

        def write(value: Any) -> Tree:
            tree = _REQUIRED.get(cls, {}) | tidy(cls, write_native(value))
            if cls is EventActions:
                return _write_kotlin_actions(value, tree)
            if cls is CitationMetadata:
                return _renamed(tree, "citations", "citationSources")
            return tree

        return write

    def reader(self, cls: type[Value]) -> ReadHook:
        read_native = super().reader(cls)

        def read(tree: Any, _: Any) -> Value:
            value: Value = read_native(tree, cls)
            value = attrs.evolve(value, extra=tidy(cls, dict(value.extra)))
            return _read_kotlin_actions(value) if isinstance(value, EventActions) else value

        return read


def _write_kotlin_actions(actions: EventActions, tree: Tree) -> Tree:
    if "agentState" in tree:
        raise FieldError("has ADK Python's shape, which ADK Kotlin cannot read", "agentState")
    values, removed = actions.state_changes()
    for key, value in values.items():
        if value is None:
            raise FieldError("is None, which ADK Kotlin cannot read", "state_delta", key)
        if _is_removal(value):
            raise FieldError("would be a deletion to ADK Kotlin", "state_delta", key)
    tree.pop("stateDelta", None)
    if values or removed:
        tree["stateDelta"] = values | {key: {_REMOVED: True} for key in removed}
    return _renamed(tree, _AGENT_STATE, "agentState")


def _read_kotlin_actions(actions: EventActions) -> EventActions:
    delta = actions.state_delta
    removed = [key for key, value in delta.items() if _is_removal(value)]
    # To ADK our marker is an ordinary state key. Escaping the delta keeps it one.
    if removed or actions.is_format_marked():
        values = {key: value for key, value in delta.items() if not _is_removal(value)}
        delta = EventActions.state_change(values, removed).state_delta
    extra = _renamed(actions.extra, "agentState", _AGENT_STATE)
    return attrs.evolve(actions, state_delta=delta, extra=extra)


def _is_removal(value: Any) -> bool:
    return isinstance(value, Mapping) and len(value) == 1 and _REMOVED in value


def _renamed(tree: Mapping[str, Any], old: str, new: str) -> Tree:
    return {new if key == old else key: value for key, value in tree.items()}
