"""The functions that answer the console's routes."""
