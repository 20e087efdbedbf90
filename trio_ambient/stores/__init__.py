"""SQLite and PostgreSQL behind the queue, session and watermark protocols."""

from .queue.records import QueueStatistics, RunRecord
from .store import Store, open_store

__all__ = ["QueueStatistics", "RunRecord", "Store", "open_store"]
