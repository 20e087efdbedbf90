"""Triggers on a schedule."""

from ..storage import TickWatermark
from .missed import MissedTickPolicy
from .schedules import Schedule, Schedules
from .trigger import CronTrigger
from .watermark import FileTickWatermark

__all__ = [
    "CronTrigger",
    "FileTickWatermark",
    "MissedTickPolicy",
    "Schedule",
    "Schedules",
    "TickWatermark",
]
