"""What a job starts from: its models, its text, an evaluator to measure on, and the words to record them.

`Study` joins these for one model and at most one reference. A job of another shape takes the pieces.
"""

from ablation.settings import Settings
from ablation.study.evaluator import Evaluator
from ablation.study.models import DEFAULT_CTX, unexercised_blocks
from ablation.study.study import Study
from ablation.study.wording import LIMITS, describe_model

__all__ = ["DEFAULT_CTX", "LIMITS", "Evaluator", "Settings", "Study", "describe_model", "unexercised_blocks"]
