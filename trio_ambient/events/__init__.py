"""Frozen values and their codec. No I/O, no Trio."""

from . import wire
from .actions import EventActions
from .content import (
    Blob,
    CodeExecutionResult,
    Content,
    ExecutableCode,
    FileData,
    FunctionCall,
    FunctionResponse,
    Part,
)
from .event import Event
from .metadata import (
    CacheMetadata,
    Citation,
    CitationMetadata,
    FinishReason,
    GroundingChunk,
    GroundingMetadata,
    GroundingSegment,
    GroundingSource,
    GroundingSupport,
    NodeInfo,
    UsageMetadata,
)
from .trigger import TriggerEvent

__all__ = [
    "Blob",
    "CacheMetadata",
    "Citation",
    "CitationMetadata",
    "CodeExecutionResult",
    "Content",
    "Event",
    "EventActions",
    "ExecutableCode",
    "FileData",
    "FinishReason",
    "FunctionCall",
    "FunctionResponse",
    "GroundingChunk",
    "GroundingMetadata",
    "GroundingSegment",
    "GroundingSource",
    "GroundingSupport",
    "NodeInfo",
    "Part",
    "TriggerEvent",
    "UsageMetadata",
    "wire",
]
