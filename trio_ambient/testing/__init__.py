"""Tools for testing your own sources, handlers and agents."""

from .clock import MockWallClock
from .contract import check_event_source
from .once import run_once
from .restarts import sweep_restarts
from .scripted import ScriptedModel
from .sweep import SweepFailure, SweepReport, sweep_cancellation
from .trial import Cancellable

__all__ = [
    "Cancellable",
    "MockWallClock",
    "ScriptedModel",
    "SweepFailure",
    "SweepReport",
    "check_event_source",
    "run_once",
    "sweep_cancellation",
    "sweep_restarts",
]
