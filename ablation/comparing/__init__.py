"""Many files against one reference, on the same text. Start at `run.py`."""
