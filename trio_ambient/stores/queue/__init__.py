"""The durable trigger queue. ``backlog`` and ``leases`` run under Trio; the rest is SQL."""
