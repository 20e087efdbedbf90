"""Sources of triggers."""
