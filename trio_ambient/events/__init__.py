"""Frozen values and their codec. No I/O, no Trio."""

from .trigger import TriggerEvent

__all__ = ["TriggerEvent"]
