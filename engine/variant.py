"""A model changed in memory: a set of edits, and what each does to a step."""

from collections.abc import Mapping
from dataclasses import replace
from typing import assert_never
from weakref import WeakKeyDictionary

from engine.architectures.sublayer import Slot, Step
from engine.backend import Matrix
from surgery.plan.edits import REPAIR_TYPE, Edit, Remove, Replace, Request, parse_edits

# Variants that share an edit get the same edited step, by which a sweep knows that they can share a stream.
_EDITED: WeakKeyDictionary[Step, WeakKeyDictionary[Edit, Step]] = WeakKeyDictionary()


class Variant:
    """`cuts` holds edits, or cuts as users spell them; `repairs` then gives some cut attentions a matrix, by block."""

    def __init__(self, cuts: Request = (), repairs: Mapping[int, Matrix] | None = None) -> None:
        self.edits = parse_edits(cuts, {block: matrix.data for block, matrix in (repairs or {}).items()})
        self.cuts = frozenset(edit.cut for edit in self.edits)
        self.repairs = {edit.cut.block: _matrix(edit) for edit in self.edits if isinstance(edit, Replace)}

    def edited(self, step: Step) -> Step | None:
        """The step as this variant takes it: itself if no edit concerns it, and None if it is removed."""
        for edit in self.edits:
            match edit:
                case Remove(cut):
                    # A donor's keys and values outlive any cut, since later blocks read them.
                    if cut.block == step.block and cut.covers(step.kind) and step.kind != "kv":
                        return None
                case Replace(cut):
                    if (cut.block, cut.kind) == (step.block, step.kind):
                        known = _EDITED.setdefault(step, WeakKeyDictionary())
                        step = known.get(edit) or known.setdefault(edit, _replaced(step, _matrix(edit)))
                case _:
                    assert_never(edit)
        return step

    def alters(self, step: Step) -> bool:
        return self.edited(step) is not step


def _matrix(edit: Replace) -> Matrix:
    assert edit.packed is not None, f"{edit.cut} has no matrix yet"
    return Matrix(REPAIR_TYPE.name, len(edit.packed), edit.packed)


def _replaced(step: Step, matrix: Matrix) -> Step:
    slot, flops = Slot(f"blk.{step.block}.attn_output"), 2 * matrix.columns**2
    matrices = {slot.name: matrix}
    return replace(step, function=lambda ops, h, _: ops.matmul(h, slot), matrices=matrices, flops=flops, kv=None)
