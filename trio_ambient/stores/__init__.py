"""SQLite and PostgreSQL behind the queue, session, watermark and cursor protocols."""

from .erasure import Erased
from .queue.queue import StoreQueue
from .store import Store, open_store

__all__ = ["Erased", "Store", "StoreQueue", "open_store"]
