"""A corpus as windows of tokens, and a record of which ones were used."""

from ablation.windows.cutting import cut_windows
from ablation.windows.selection import DEFAULT_POSITIONS, SAMPLE_FACTOR, Window, Windows

__all__ = ["DEFAULT_POSITIONS", "SAMPLE_FACTOR", "Window", "Windows", "cut_windows"]
