"""The levers beside types: fewer experts, cuts, repairs and a smaller cache.

Each move's KLD is measured alone. It pays if the bytes that it frees, spent on types, gain more than that.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

from ablation.documents.fit import Lever
from ablation.experts.worth import ExpertRanker
from ablation.fit.allocation import Allocator
from ablation.fit.inputs import FitInputs
from ablation.fit.long_context import score_at_length
from ablation.fit.meter import measure_all
from ablation.fit.prices import Prices
from ablation.fit.sizes import Allowance, Limit, Structure
from ablation.fit.structures import cache_types, expert_counts
from ablation.fit.survey import Move, Survey, Weighed
from ablation.fit.text import probe_windows
from ablation.fit.work import WorkFolder
from ablation.repair import fit_repairs
from ablation.study import Evaluator
from ablation.study.models import unexercised_cuts
from ablation.windows import Windows
from engine.encoding.workers import workers
from engine.network import Network
from surgery.anatomy.cuts import Cut
from surgery.plan.edits import Remove, Replace
from surgery.plan.experts import keeping
from surgery.support.errors import SurgeryError

_SHORT_POSITIONS = 8192  # of the calibration text, for ranking experts and fitting repairs
_CUTS_TRIED = {"attn": 4, "mlp": 2, "block": 2}
_BEST_REPAIR = 0.2  # no repair is expected to leave less of a cut's KLD


def short_text(windows: Windows) -> Windows:
    return windows[: -(-_SHORT_POSITIONS // windows.ctx)]


def repairs_of(network: Network, windows: Windows, blocks: Iterable[int], work: WorkFolder) -> list[Replace]:
    with workers(1):  # one thread, or a replay's sums would depend on the cores
        fitted = fit_repairs(network, short_text(windows), windows.ctx, list(blocks), work.path)
    return list(fitted.values())


class Levers:
    """Moves are measured when they are first needed, and serve every size."""

    def __init__(
        self, inputs: FitInputs, prices: Prices, allocator: Allocator, evaluator: Evaluator, work: WorkFolder
    ) -> None:
        """`evaluator` measures against the parent."""
        self._inputs, self._prices, self._allocator, self._evaluator, self._work = (
            inputs,
            prices,
            allocator,
            evaluator,
            work,
        )
        self._network, self._options, self._text = inputs.parent, inputs.options, inputs.text
        self._findings: dict[Lever, str] = {}

    def survey(self, limit: Limit) -> Survey:
        ranked: list[Weighed] = []

        def weigh(*moves: Move) -> Weighed | None:
            structure = Structure()
            for move in moves:
                structure = move.after(structure)
            try:
                candidate = self._allocator.best(structure, limit, sum(move.kld for move in moves))
            except SurgeryError:  # the stock form cannot hold these together
                if not structure.cuts:
                    raise
                return None
            label = " and ".join(move.name for move in moves) or "types alone"
            if not candidate:
                return None
            ranked.append(Weighed(replace(candidate, label=label), moves))
            return ranked[-1]

        def best() -> Weighed:
            return min(ranked, key=lambda weighed: weighed.rank)

        caches = self._caches if isinstance(limit, Allowance) else []
        for cache in [(), *((move,) for move in caches)]:
            fitting = weigh(*cache)
            for rung in self._rungs:
                fitting = weigh(*cache, rung) or fitting
                if fitting and rung.kld >= best().kld:  # fewer experts can only cost more
                    break
        if not ranked:
            raise SurgeryError(
                f"so little memory needs a coarser cache than the model can bear. {self._findings['cache']} Ask for "
                "more, or lower --kv-ctx."
            )
        for cut in self._cuts:
            taken = best()
            cuts = cut.after(taken.candidate.structure).cuts  # in place of any that it overlaps
            kept = [move for move in taken.moves if set(move.change.cuts) <= set(cuts)]
            weighed = weigh(*kept, cut)
            if weighed and "cuts" not in self._options.levers:  # it only shows whether a repair is worth fitting
                ranked.pop()
            if weighed and weighed.kld - (1 - _BEST_REPAIR) * cut.kld < taken.kld and (repair := self._repair(cut)):
                weigh(*kept, repair)
        findings = self._findings if isinstance(limit, Allowance) else {}  # they are all of the cache
        return Survey(sorted(ranked, key=lambda weighed: weighed.rank), findings)

    def _measured(self, lever: Lever, changes: dict[str, Structure], doing: str) -> list[Move]:
        if not changes:
            return []
        variants = (change.variant() for change in changes.values())
        scores = measure_all(self._evaluator, variants, probe_windows(self._text), doing)
        return [Move(lever, *item, score.kld) for item, score in zip(changes.items(), scores, strict=True)]

    @cached_property
    def _caches(self) -> list[Move]:
        """Each at the worse of its prices on short windows and in a long text. One that loses recall is barred."""
        names, moves = cache_types(self._network.anatomy, self._options), []
        changes = {f"a {name} cache": Structure(kv_type=name) for name in names}
        for move in self._measured("cache", changes, "Measuring caches"):
            long = score_at_length(self._inputs, move.change, self._work)
            if long and long["loses_recall"]:
                self._findings["cache"] = f"With {move.name} it recalls less in a text of {long['ctx']:,} tokens."
                break  # a coarser one can only do worse
            if long:
                kld = math.inf if long["kld_high"] is None else max(move.kld, long["kld_high"])
                move = replace(move, kld=kld, where=f", in up to {long['ctx']:,} tokens")
            moves.append(move)
        return moves

    @cached_property
    def _rungs(self) -> list[Move]:
        if not (counts := expert_counts(anatomy := self._network.anatomy, self._options)):
            return []
        ids, ctx = [window.ids for window in short_text(self._text.calibration)], self._text.calibration.ctx
        worth = ExpertRanker(self._network, ids, [1.0] * len(ids), ctx, self._inputs.memory).run(self._work.path)
        orders = {block["block"]: block["orders"]["error"] for block in worth}
        changes = {
            f"keeping {n} of {anatomy.experts} experts": Structure(slices=keeping(anatomy, orders, n)) for n in counts
        }
        return self._measured("experts", changes, "Measuring experts")

    @cached_property
    def _cuts(self) -> list[Move]:
        """The few that seem cheapest, and of those the cheapest first."""
        if not {"cuts", "repairs"} & set(self._options.levers):
            return []
        guesses = dict(self._prices.of_removal)
        for cut, guess in list(guesses.items()):
            guesses[Cut("block", cut.block)] = guesses.get(Cut("block", cut.block), 0.0) + guess
        # Windows within the sliding window cannot show what such a cut loses.
        usable = set(self._network.anatomy.possible_cuts()) - set(
            unexercised_cuts(self._network, len(probe_windows(self._text)[0].ids), guesses)
        )
        changes = {}
        for kind, count in _CUTS_TRIED.items():
            for cut in sorted((cut for cut in guesses if cut in usable and cut.kind == kind), key=guesses.__getitem__)[
                :count
            ]:
                if self._frees_bytes(change := Structure((Remove(cut),))):
                    changes[f"the cut of {cut}"] = change
        return sorted(self._measured("cuts", changes, "Measuring cuts"), key=lambda move: move.kld)

    def _frees_bytes(self, change: Structure) -> bool:
        try:
            layout, whole = self._prices.sizes.layout(change), self._prices.sizes.layout(Structure())
        except SurgeryError:
            return False
        own = {name: tensor.type.name for name, tensor in self._network.file.tensors.items()}
        return bool(layout.silent) or layout.file_bytes(own) < whole.file_bytes(own)

    def _repair(self, move: Move) -> Move | None:
        cut = move.change.cuts[0].cut
        if (
            "repairs" not in self._options.levers
            or cut.kind != "attn"
            or not self._frees_bytes(Structure((Replace(cut),)))
        ):
            return None
        change = Structure(tuple(repairs_of(self._network, self._text.calibration, [cut.block], self._work)))
        return self._measured("repairs", {f"the repaired cut of {cut}": change}, "Measuring a repair")[0]
