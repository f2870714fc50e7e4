"""What short windows cannot show: a coarse cache or a cut attention may cost little there, and much in a long text."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from ablation.fit.inputs import FitInputs
from ablation.fit.options import FitOptions
from ablation.fit.sizes import Structure
from ablation.fit.work import WorkFolder
from ablation.probes import recall
from ablation.probes.paired import RatedPrompt, rate
from ablation.sweep.metrics import paired_difference
from ablation.sweep.sizing import Sizer
from engine.network import Network
from surgery.support.hashing import hashed_name

LONGEST = 16_384  # by default, since attention's work grows as the square of the length
_SAMPLED_POSITIONS, _STRETCHES = 1024, 16  # for the KLD: logits at every position would cost more than the pass
_TILE_ROWS = 64


class LongScore(TypedDict):
    ctx: int
    kld_high: float | None  # the top of its 95% interval, over the whole length; None if the model fails
    loses_recall: bool


def length_for(networks: Sequence[Network], ctx: int, options: FitOptions, memory: int) -> int:
    """The context that the file is meant for, as far as the models, the memory and `LONGEST` allow."""
    usual = recall.probe_length(networks, ctx, options.recall_ctx)
    if options.recall_ctx is not None:
        return usual
    length = min(max(usual, min(options.kv_ctx, LONGEST)), *(network.context_length for network in networks))
    sizer = Sizer(networks[0], networks[-1], length, memory, 1.0, networks[0].ops.name, 1)
    while length > usual and sizer.bytes_needed(length, 0, _TILE_ROWS) > memory:
        length = max(usual, length // 2)
    return length


def long_length(inputs: FitInputs) -> int:
    return length_for(inputs.study.networks, inputs.study.ctx, inputs.options, inputs.memory)


def score_at_length(inputs: FitInputs, structure: Structure, work: WorkFolder) -> LongScore | None:
    """The parent with this structure against itself, on the recall probe's sequences. None if no fact fits in one."""
    parent, length = inputs.parent, long_length(inputs)
    prompts, distances = recall.generate(inputs.study.tokenizer, inputs.text.calibration, length)
    if not prompts:
        return None

    def measure() -> LongScore:
        places = np.unique(np.linspace(1, length - 1, _SAMPLED_POSITIONS // len(prompts), dtype=int))
        samples = [range(place, place + 1) for place in places]
        sampled = [RatedPrompt(prompt.ids, [*samples, *prompt.answers]) for prompt in prompts]
        ratings = iter(rate(parent, parent, sampled, length, f"Trying {length:,} tokens", structure.variant()))
        klds, answers = [], []
        for prompt in prompts:
            klds += [next(ratings).kld for _ in samples]
            answers += [next(ratings) for _ in prompt.answers]
        stretches = np.array_split(klds, min(_STRETCHES, len(klds)))
        high = paired_difference(np.array([s.sum() for s in stretches]), np.array([len(s) for s in stretches]))[2]
        is_lost = recall.is_lost(recall.summarise(answers, distances, length, len(prompts)))
        return {
            "ctx": length,
            "kld_high": high if high is not None and np.isfinite(high) else None,
            "loses_recall": is_lost,
        }

    subject = " ".join([str(length), structure.kv_type, *map(str, structure.edits)])
    score: LongScore = work.once(f"long-{hashed_name(subject)}.json", measure)
    return score
