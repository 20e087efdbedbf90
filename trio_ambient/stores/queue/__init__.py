"""The durable queue. Each transaction loads some rows, applies the queue's rules, and saves."""
