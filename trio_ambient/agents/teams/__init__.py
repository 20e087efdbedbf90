"""Agents made of other agents."""

from .teams import LoopAgent, ParallelAgent, SequentialAgent

__all__ = ["LoopAgent", "ParallelAgent", "SequentialAgent"]
