"""Many variants measured on many windows: the metrics, the race, the store and the machines."""

from ablation.sweep.sweep import Sweep

__all__ = ["Sweep"]
