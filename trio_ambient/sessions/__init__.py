"""Sessions, their state scopes, and the in-memory service."""

from .memory import InMemorySessionService
from .session import Session, SessionService

__all__ = ["InMemorySessionService", "Session", "SessionService"]
