"""Measure what a GGUF model can lose: `ablation.run_map("model.gguf")` gives a DataFrame."""

from ablation.commands.compare import run_compare
from ablation.commands.experts import run_experts
from ablation.commands.fit import forecast_fit, run_fit
from ablation.commands.imatrix import run_imatrix
from ablation.commands.map import read_map, run_map
from ablation.commands.publish import run_publish
from ablation.commands.score import run_score
from ablation.commands.search import run_search

__all__ = [
    "forecast_fit",
    "read_map",
    "run_compare",
    "run_experts",
    "run_fit",
    "run_imatrix",
    "run_map",
    "run_publish",
    "run_score",
    "run_search",
]
