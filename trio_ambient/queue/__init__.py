"""A queue: its rules, the one interface to it, and the queue in memory."""
