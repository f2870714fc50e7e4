"""A model changed in memory: a set of edits, and what each does to a step."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, assert_never
from weakref import WeakKeyDictionary

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize

from engine.architectures.sublayer import Step, Sublayer, TensorRef
from engine.backend import Matrix
from surgery.anatomy.kv import check_kv_type
from surgery.plan.edits import (
    REPAIR_TYPE,
    CutEdit,
    Edit,
    Remove,
    Replace,
    Requantise,
    Request,
    Slice,
    cuts_of,
    parse_edits,
)
from surgery.support.errors import SurgeryError

Part = TypeVar("Part", bound=Sublayer | Matrix)
AnySublayer = TypeVar("AnySublayer", bound=Sublayer)

# Variants that share an edit get the same edited step, by which a sweep knows that they can share a stream, and the
# same edited matrix, which a GPU then holds once.
_EDITED: WeakKeyDictionary[Sublayer | Matrix, WeakKeyDictionary[Edit, Any]] = WeakKeyDictionary()
_RETYPED: WeakKeyDictionary[Step, dict[str, Step]] = WeakKeyDictionary()


class Variant:
    """`cuts` holds edits, or cuts as users spell them.

    Attention sees every key and value as a cache of `kv_type` holds it, whether or not the pass has a cache.
    """

    def __init__(self, cuts: Request = (), kv_type: str = "f32") -> None:
        check_kv_type(kv_type)
        self.kv_type = kv_type
        self.edits = parse_edits(cuts)
        self.cuts = frozenset(cuts_of(self.edits))
        self.slices = tuple(edit for edit in self.edits if isinstance(edit, Slice))
        self.repaired = frozenset(edit.cut.block for edit in self.edits if isinstance(edit, Replace))
        self._by_tensor: dict[str, Requantise] = {}
        self._by_block = defaultdict[int, list[CutEdit | Slice]](list)
        for edit in self.edits:
            if isinstance(edit, Requantise):
                self._by_tensor[edit.tensor.removesuffix(".weight")] = edit
            else:
                self._by_block[edit.block if isinstance(edit, Slice) else edit.cut.block].append(edit)
        self.requantised = tuple(self._by_tensor.values())

    def with_types(self, sublayer: AnySublayer) -> AnySublayer:
        """A step, the embedding or the head with this variant's new tensors: itself if it has none of them."""
        for name in (*sublayer.matrices, *sublayer.vectors) if self._by_tensor else ():
            if edit := self._by_tensor.get(name):
                sublayer = _once(_requantised, sublayer, edit)
        return sublayer

    def edited(self, step: Step) -> Step | None:
        """The step as this variant takes it: itself if no edit concerns it, and None if it is removed."""
        step = self.with_types(step)
        for edit in self._by_block.get(step.block, ()):
            match edit:
                case Remove(cut):
                    # A donor's keys and values outlive any cut, since later blocks read them.
                    if cut.block == step.block and cut.covers(step.kind) and step.kind != "kv":
                        return None
                case Replace(cut):
                    if (cut.block, cut.kind) == (step.block, step.kind):
                        step = _once(_replaced, step, edit)
                case Slice(block):
                    if (block, "mlp") == (step.block, step.kind):
                        step = _once(_sliced, step, edit)
                case _:
                    assert_never(edit)
        if self.kv_type != "f32" and (step.kind == "kv" or step.kv is not None):
            step = _retyped(step, self.kv_type.upper())
        return step

    def alters(self, step: Step) -> bool:
        return self.edited(step) is not step


UNCUT = Variant()


def _once(apply: Callable[[Part, Any], Part], part: Part, edit: Edit) -> Part:
    known = _EDITED.get(part) or _EDITED.setdefault(part, WeakKeyDictionary())
    edited: Part = known.get(edit) or known.setdefault(edit, apply(part, edit))
    return edited


def _requantised(sublayer: AnySublayer, edit: Requantise) -> AnySublayer:
    name = edit.tensor.removesuffix(".weight")
    if name in sublayer.vectors:
        assert edit.packed is not None, f"{edit.tensor} has no values yet"
        values = dequantize(edit.packed, edit.type).reshape(sublayer.vectors[name].shape)
        return sublayer.swapped({name: sublayer.home.upload(values.copy())})
    return sublayer.swapped({name: _once(_encoded, sublayer.matrices[name], edit)})


def _encoded(old: Matrix, edit: Requantise) -> Matrix:
    group, group_bytes = GGML_QUANT_SIZES[edit.type]
    shape = (*old.shape[:-1], old.columns // group * group_bytes)
    if edit.packed is None or old.columns % group or edit.packed.size != math.prod(shape):
        raise SurgeryError(f"cannot run {edit.tensor} as {edit.type_name} without {list(shape)} bytes of that type.")
    data = np.asarray(edit.packed).reshape(shape)
    data.flags.writeable = False  # as a file's are, so that the same compiled kernels serve
    return replace(old, type_name=edit.type_name, data=data)


def _retyped(step: Step, type_name: str) -> Step:
    known = _RETYPED.setdefault(step, {})
    if type_name not in known:
        known.setdefault(type_name, replace(step, kv_format=replace(step.kv_format, type_name=type_name)))
    return known[type_name]


def _sliced(step: Step, edit: Slice) -> Step:
    """The router scores the experts that go at minus infinity, so no weight is copied."""
    name = f"blk.{step.block}.ffn_gate_inp"
    router = step.matrices[name]
    bias = np.zeros(router.rows, np.float32) if router.bias is None else step.home.download(router.bias).copy()
    bias[list(edit.experts)] = -np.inf
    return step.swapped({name: replace(router, bias=step.home.upload(bias))})


def _replaced(step: Step, edit: Replace) -> Step:
    assert edit.packed is not None, f"{edit.cut} has no matrix yet"
    ref, width = TensorRef(f"blk.{step.block}.attn_output"), len(edit.packed)
    matrices = {ref.name: Matrix(REPAIR_TYPE.name, width, edit.packed)}
    return replace(step, function=lambda ops, h, _: ops.matmul(h, ref), matrices=matrices, flops=2 * width**2, kv=None)
