"""A corpus as windows of tokens, and a record of which ones were used."""

from ablation.windows.cutting import DEFAULT_POSITIONS, Window, Windows, cut_windows

__all__ = ["DEFAULT_POSITIONS", "Window", "Windows", "cut_windows"]
