"""`--behaviour`: the same questions, facts and requests, put to the reference, the files and their peers in turn."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy.special import betaincinv

from ablation.documents.fit import BehaviourProtocol, BehaviourScores, ScoreInterval
from ablation.fit.inputs import FitInputs
from ablation.fit.long_context import long_length
from ablation.probes import recall
from ablation.probes.paired import RatedPrompt, Rating, rate
from ablation.probes.replies import REPLY_TOKENS, greedy_replies
from ablation.sweep.metrics import paired_difference
from engine.network import UNCUT, Network, Variant, guard_files
from engine.options import LLAMA_CPP


def protocol_of(inputs: FitInputs) -> BehaviourProtocol | None:
    """None unless it was asked for."""
    if not (inputs.options.behaviour or inputs.task):
        return None
    task = inputs.task.record if inputs.task else None
    return BehaviourProtocol(task=task, recall_ctx=long_length(inputs), reply_tokens=REPLY_TOKENS)


class Exam:
    """Each model runs alone and once, so the reference is not run again for every file."""

    def __init__(self, inputs: FitInputs, protocol: BehaviourProtocol) -> None:
        self._inputs, self._recall_ctx = inputs, protocol["recall_ctx"]
        self.reference = inputs.study.reference or inputs.study.network
        self._facts = recall.generate(inputs.study.tokenizer, inputs.text.held_out.windows, self._recall_ctx)[0]

    @cached_property
    def _replies(self) -> list[RatedPrompt]:
        with guard_files(self.reference):
            return greedy_replies(self.reference, self._inputs.study.tokenizer, LLAMA_CPP, self._inputs.memory)

    def score(self, network: Network, variant: Variant = UNCUT) -> BehaviourScores:
        def ratings(prompts: Sequence[RatedPrompt], doing: str) -> list[Rating]:
            return rate(None, network, prompts, max(len(prompt.ids) for prompt in prompts), doing, variant)

        scores: BehaviourScores = {}
        with guard_files(network):
            if task := self._inputs.task:
                scores["task"] = share_of(task.right(None, network, variant)[:, 1])
            if self._facts:
                scores["recall"] = share_of([one.greedy[1] for one in ratings(self._facts, "Probing recall")])
            if self._replies:
                scores["replies"] = mean_of([one.leading[1] for one in ratings(self._replies, "Following replies")])
        return scores


def share_of(right: Sequence[bool] | np.ndarray) -> ScoreInterval:
    """With Clopper and Pearson's interval, which holds for few trials and near 0 or 1."""
    hits, count = int(np.sum(right)), len(right)
    low = betaincinv(hits, count - hits + 1, 0.025) if hits else 0.0
    high = betaincinv(hits + 1, count - hits, 0.975) if hits < count else 1.0
    return ScoreInterval(mean=hits / count, low=float(low), high=float(high), count=count)


def mean_of(lengths: Sequence[int]) -> ScoreInterval:
    """With Student's interval, as far as a reply's length allows."""
    mean, low, high = paired_difference(np.array(lengths, float), np.ones(len(lengths)))
    high = REPLY_TOKENS if high is None else min(high, REPLY_TOKENS)
    return ScoreInterval(mean=mean, low=max(low or 0.0, 0.0), high=float(high), count=len(lengths))
