"""Sessions, their state scopes, and the in-memory service."""

from .session import InMemorySessionService, Session, SessionService

__all__ = ["InMemorySessionService", "Session", "SessionService"]
