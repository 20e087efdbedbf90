"""Triggers on a schedule."""

from ..storage import TickWatermark
from .schedules import Schedule, Schedules
from .ticks import MissedTickPolicy
from .trigger import CronTrigger, FileTickWatermark

__all__ = [
    "CronTrigger",
    "FileTickWatermark",
    "MissedTickPolicy",
    "Schedule",
    "Schedules",
    "TickWatermark",
]
