"""The default queue, which lasts as long as one ``AmbientAgent.run``."""

from .backlog import MemoryBacklog

__all__ = ["MemoryBacklog"]
