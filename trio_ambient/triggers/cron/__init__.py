"""Triggers on a schedule."""

from .missed import MissedTickPolicy
from .trigger import CronTrigger
from .watermark import FileTickWatermark, TickWatermark

__all__ = ["CronTrigger", "FileTickWatermark", "MissedTickPolicy", "TickWatermark"]
