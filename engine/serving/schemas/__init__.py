"""Holding a JSON text to a client's schema while it is written, and ending one that was cut."""
