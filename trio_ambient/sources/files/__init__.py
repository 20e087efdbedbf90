"""Triggers from changes in a folder."""

from .trigger import FileWatchTrigger

__all__ = ["FileWatchTrigger"]
