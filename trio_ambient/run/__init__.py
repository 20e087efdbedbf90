"""What a run's own code sees, and what others hold to reach a run."""
