"""The sets of cuts that a search may try, and what each one saves."""

import re
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from math import ceil, prod

from ablation.search.options import Objective
from ablation.study.models import cuts_in
from ablation.sweep.sizing import flops
from engine.network import UNCUT, Network, Variant
from surgery.anatomy.cuts import KINDS, Cut
from surgery.plan import Plan, plan
from surgery.plan.edits import CutEdit, Remove, Replace
from surgery.plan.pieces import Content
from surgery.support.errors import SurgeryError

_FIELDS = {"kv": "kv_bytes_freed", "bytes": "bytes_freed", "flops": "flops_freed"}
_NAMES = {"kv": "KV cache", "bytes": "bytes", "flops": "FLOPs"}


CutSet = tuple[CutEdit, ...]  # sorted; a `Replace` gets its matrix only when it is measured


def extended(cuts: CutSet, move: CutEdit) -> CutSet:
    """With the move, in place of any that cut the same sublayer."""

    def overlaps(other: Cut) -> bool:
        return other.block == move.cut.block and {other.kind, move.cut.kind} != {"attn", "mlp"}

    return tuple(sorted([move, *(other for other in cuts if not overlaps(other.cut))]))


def repaired_blocks(cuts: CutSet) -> list[int]:
    return [move.cut.block for move in cuts if move.repaired]


class Space:
    """Making one refuses an objective that no cut can serve. It reads no tensor."""

    def __init__(self, network: Network, objective: Objective, blocks: Collection[int] | None = None) -> None:
        self.network, self.objective = network, objective
        self._savings: dict[CutSet, dict[str, int] | SurgeryError] = {}
        anatomy = network.anatomy
        cuts = cuts_in(anatomy, blocks)
        self.total = {
            "kv": objective.kv.size(anatomy.blocks),
            "bytes": sum(tensor.nbytes for tensor in network.file.tensors.values()),
            "flops": int(flops(network, UNCUT, objective.kv.context)),
        }[objective.maximize]
        # An attention that is already a matrix has nothing to gain from another.
        attentions = [cut for cut in cuts if cut.kind == "attn" and not anatomy.blocks[cut.block].is_linear]
        self.moves = self._useful([Remove(cut) for cut in cuts], "cut")
        if objective.repair == "linear":
            self.moves += self._useful([Replace(cut) for cut in attentions], "repaired attention")
        self.target = None if objective.saving is None else self._amount(str(objective.saving))

    def _amount(self, typed: str) -> int:
        """Sizes are binary, as elsewhere, and counts of FLOPs decimal."""
        name = _NAMES[self.objective.maximize]
        found = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) *(?:(%)|([kmgt])(?:i?b)?|b)?", typed.strip().lower())
        if not found or not (number := Fraction(found[1])) or (found[0] == found[1] and "." in found[1]):
            raise SurgeryError(f"--saving takes a share such as 10% or an amount such as 512M, not {typed[:40]!r}.")
        base = 1000 if self.objective.maximize == "flops" else 1024
        amount = ceil(number * self.total / 100 if found[2] else number * base ** " kmgt".index(found[3] or " "))
        if amount > (most := self._most_that_can_go()):
            raise SurgeryError(
                f"--saving {typed} is out of reach: every cut together frees at most {most / self.total:.1%} of the "
                f"model's {name}. Ask for less."
            )
        return amount

    def _useful(self, moves: list[CutEdit], what: str) -> list[CutEdit]:
        """Those that save something. A whole block must save more than its attention does."""

        def floor(move: CutEdit) -> int:
            attention = Remove(Cut("attn", move.cut.block))
            return max(0, self.saving((attention,))) if move.cut.kind == "block" and attention in moves else 0

        if useful := [move for move in moves if self.saving((move,)) > floor(move)]:
            return useful
        outcomes = [self._savings[move,] for move in moves]
        if outcomes and all(isinstance(outcome, SurgeryError) for outcome in outcomes):
            raise SurgeryError(str(outcomes[0]))
        raise SurgeryError(
            f"no {what} of {self.network.file.path.name} frees any {_NAMES[self.objective.maximize]} in the "
            f"{self.objective.form} form. Choose another --form, --maximize, --repair or --blocks."
        )

    def saving(self, cuts: CutSet) -> int:
        """Of the objective. A set that cannot be written saves nothing."""
        return self.savings(cuts).get(_FIELDS[self.objective.maximize], 0)

    def savings(self, cuts: CutSet) -> dict[str, int]:
        if cuts not in self._savings:
            try:
                planned = self.plan(cuts)
                self._savings[cuts] = {
                    "bytes_freed": planned.bytes_freed,
                    "kv_bytes_freed": planned.kv_bytes_freed,
                    "state_bytes_freed": planned.state_bytes_freed,
                    "flops_freed": self._flops_freed(planned),
                }
            except SurgeryError as refusal:
                self._savings[cuts] = refusal.with_traceback(None)
        found = self._savings[cuts]
        return {} if isinstance(found, SurgeryError) else found

    def plan(self, cuts: CutSet) -> Plan:
        objective = self.objective
        return plan(self.network.file, cuts, objective.form, kv=objective.kv, min_build=objective.min_build)

    def _flops_freed(self, planned: Plan) -> int:
        """For one token, averaged over a full context. A runtime still computes what is zeroed, stubs and repairs."""
        network, ctx = self.network, self.objective.kv.context
        gone = Variant(cut for cut in planned.cuts if planned.methods[cut][0] != "zeroed")
        added = sum(
            2 * prod(piece.info.shape)
            for piece in planned.pieces
            if piece.source is None and piece.content is not Content.ONES
        )
        return int(flops(network, UNCUT, ctx) - flops(network, gone, ctx)) - added

    def _most_that_can_go(self) -> int:
        """An upper bound on the saving of any set."""
        by_block: dict[int, dict[str, int]] = {}
        for move in self.moves:
            kinds = by_block.setdefault(move.cut.block, dict.fromkeys(KINDS, 0))
            kinds[move.cut.kind] = max(kinds[move.cut.kind], self.saving((move,)))
        return sum(max(kinds["block"], kinds["attn"] + kinds["mlp"]) for kinds in by_block.values())


def named_variants(sets: Iterable[CutSet], repairs: Mapping[int, Replace]) -> dict[str, Variant]:
    """In order, under the names by which a store knows them."""
    variants = (Variant(repairs[edit.cut.block] if edit.repaired else edit for edit in cuts) for cuts in sets)
    return {",".join(map(str, variant.edits)): variant for variant in variants}
