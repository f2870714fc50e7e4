"""A corpus as windows of tokens, and a record of which ones were used."""

from ablation.windows.cutting import cut_windows
from ablation.windows.selection import DEFAULT_POSITIONS, SAMPLE_FACTOR, Window, Windows
from ablation.windows.tokenising import can_render_chats

__all__ = ["DEFAULT_POSITIONS", "SAMPLE_FACTOR", "Window", "Windows", "can_render_chats", "cut_windows"]
