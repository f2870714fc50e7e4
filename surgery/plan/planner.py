"""Decide what a cut file will hold, and what that frees, without reading a tensor."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import assert_never

import numpy as np
from numpy.typing import ArrayLike

from surgery.anatomy import Anatomy, declared_blocks, survey
from surgery.anatomy.cuts import Cut
from surgery.anatomy.families import UNKNOWN
from surgery.anatomy.kv import KvCache
from surgery.loading.hybrids import PREDICTORS
from surgery.model_file import SPLIT_KEYS, ModelFile
from surgery.model_file.header import aligned, encode_header
from surgery.plan.draft import Draft
from surgery.plan.edits import (
    CutEdit,
    Edit,
    Remove,
    Replace,
    Requantise,
    Request,
    Slice,
    cuts_of,
    pack_repair,
    parse_edits,
)
from surgery.plan.experts import check_slice, slice_experts
from surgery.plan.forms import FORMS
from surgery.plan.forms.declared import declare, reading, surviving_readers, zero
from surgery.plan.forms.renumbering import drop_prediction
from surgery.plan.forms.stock import make_stock
from surgery.plan.keys import DescriptiveKeys, set_keys
from surgery.plan.pieces import Encoded
from surgery.plan.requantising import label_types, requantise, tensor_type_file
from surgery.support.errors import SurgeryError

_WRITERS = {"declared": declare, "stock": make_stock, "zeroed": zero}


class Plan:
    """What `plan` decided. The savings are known at once; the rest is worked out when it is first asked for."""

    def __init__(self, draft: Draft, edits: tuple[Edit, ...], form: str, kv: KvCache, keys: DescriptiveKeys) -> None:
        self._draft, self._child_blocks = draft, declared_blocks(draft)
        self.parent, self.edits, self.form = draft.parent, edits, form
        self.kv, self.keys = kv, dict(keys)
        self.cuts, self.min_build = cuts_of(edits), draft.min_build or None
        self.repaired = tuple(edit.cut.block for edit in edits if isinstance(edit, Replace))
        self.slices = tuple(edit for edit in edits if isinstance(edit, Slice))
        self.requantised = tuple(edit for edit in edits if isinstance(edit, Requantise))
        self.fields, self.origins = draft.fields, tuple(draft.origins)
        self.pieces = tuple(draft.pieces.values())  # the child's tensors, in order
        self.methods = {place: draft.methods[place] for place in chain[Cut | Slice](self.cuts, self.slices)}
        before = sum([tensor.nbytes for tensor in self.parent.tensors.values()])
        self.bytes_freed = before - sum([piece.info.nbytes for piece in self.pieces])  # of tensors, net of any added
        self.kv_bytes_freed = self.kv_freed(kv)
        self.state_bytes_freed = draft.anatomy.state_bytes - sum(block.state_bytes for block in self._child_blocks)

    def kv_freed(self, kv: KvCache) -> int:
        """The f16 KV cache that the cuts free at any context, in either kind of cache."""
        return kv.size(self._draft.anatomy.blocks) - kv.size(self._child_blocks)

    def with_bytes(self, packed: Mapping[str, np.ndarray]) -> "Plan":
        """The same, with these bytes in its edits: a `Requantise`'s by its tensor, and a `Replace`'s by its cut."""
        edits = []
        for edit in self.edits:
            if isinstance(edit, Replace | Requantise):
                name = str(edit.cut) if isinstance(edit, Replace) else edit.tensor
                edit = replace(edit, packed=packed.get(name, edit.packed))
            edits.append(edit)
        return plan(self.parent, edits, self.form, kv=self.kv, min_build=self.min_build, keys=self.keys)

    def with_matrices(self, matrices: Mapping[int, ArrayLike]) -> "Plan":
        """The same, with these [width, width] matrices in the repairs of their blocks."""
        width = self._draft.anatomy.width
        return self.with_bytes({f"attn:{block}": pack_repair(block, matrices[block], width) for block in matrices})

    def check_has_bytes(self) -> None:
        """Refuse a plan that can be priced but not written."""
        for edit in (piece.edit for piece in self.pieces if isinstance(piece, Encoded) and piece.edit.packed is None):
            if isinstance(edit, Replace):
                raise SurgeryError(f"cannot write the repair of {edit.cut}: its matrix was not given.")
            raise SurgeryError(
                f"cannot write {edit.tensor} as {edit.type_name}: its new bytes were not given, and "
                "`surgery` encodes nothing itself. `ablate fit` does."
            )

    def tensor_type_file(self) -> str:
        """The child's types, for llama-quantize."""
        return tensor_type_file(self.pieces)

    @cached_property
    def child(self) -> Anatomy:
        """The child's anatomy, read back from the plan as it will be from the file."""
        child = survey(self._draft)
        if child.faults:
            raise SurgeryError(
                f"these cuts cannot be written in the {self.form} form: in the result, {child.faults[0]}."
            )
        return child

    @cached_property
    def header(self) -> bytes:
        return encode_header(self.fields, (piece.info for piece in self.pieces), self.parent.alignment)

    @cached_property
    def size(self) -> int:
        """The child's size on disk."""
        end = len(self.header)
        for piece in self.pieces:
            end = aligned(end, self.parent.alignment) + piece.info.nbytes
        # Other writers of the declared form stop at the last tensor; some of llama.cpp's tools need the padding.
        return end if self.form == "declared" else aligned(end, self.parent.alignment)


def plan(
    model_file: ModelFile,
    cuts: Request,
    form: str = "declared",
    *,
    kv: KvCache | None = None,
    min_build: int | None = None,
    keys: DescriptiveKeys | None = None,
) -> Plan:
    """Plan the edits, or raise SurgeryError with the reason why they cannot be written in this form.

    With `min_build`, the stock form may write what builds of llama.cpp before that one run wrongly without a warning.
    `keys` are set in the header last of all.
    """
    if form not in FORMS:
        raise SurgeryError(f"{form!r} is not a form. Use declared, stock or zeroed.")
    if min_build is not None and form != "stock":
        raise SurgeryError(f"--min-build is a choice within the stock form, not the {form} one. Add --form stock.")
    anatomy = Anatomy.of(model_file)
    edits = parse_edits(cuts)
    types_only = bool(edits) and all(isinstance(edit, Requantise) for edit in edits)
    # Types need no knowledge of a tensor's role, and experts need less than cuts.
    if anatomy.doubt and not types_only and (cuts_of(edits) or not edits or anatomy.family is not UNKNOWN):
        raise SurgeryError(
            f"cannot cut {model_file.path.name}: {anatomy.doubt}. It can still be inspected and compared."
        )
    chosen = anatomy.check(cuts_of(edits))
    if not edits:
        raise SurgeryError("no cut was named. Give one such as attn:3, mlp:3 or block:3.")
    heads = _chosen_heads(anatomy, chosen)
    taken = (edit.cut if edit.repaired else anatomy.extent(edit.cut) for edit in edits if isinstance(edit, CutEdit))
    if {Cut("block", block.index) for block in anatomy.trunk} <= {*anatomy.absent, *taken}:
        raise SurgeryError("these cuts remove every block. Keep at least one.")
    sublayers, slices, types = list[CutEdit](), list[Slice](), list[Requantise]()
    for edit in edits:
        match edit:
            case Remove() | Replace():
                _check_cut(anatomy, edit, chosen, form)
                if edit.cut not in heads:
                    sublayers.append(edit)
            case Slice():
                check_slice(anatomy, edit, chosen)
                slices.append(edit)
            case Requantise():
                types.append(edit)
            case _:
                assert_never(edit)
    if slices and form == "zeroed":
        raise SurgeryError("the zeroed form keeps every shape, so it cannot lose experts. Use --form stock.")

    draft = Draft(model_file, anatomy, min_build or 0)
    if len(model_file.paths) > 1:
        for key in SPLIT_KEYS:
            draft.fields.pop(key, None)
    requantise(draft, types)
    if slices:
        slice_experts(draft, slices, chosen)
    if sublayers or anatomy.absent:
        _WRITERS[form](draft, sublayers)
    else:
        form = "stock"  # there is nothing to declare
    if heads:
        drop_prediction(draft)
    if types:
        label_types(draft)
    set_keys(draft, keys or {})
    return Plan(draft, edits, form, kv or KvCache(), keys or {})


def _chosen_heads(anatomy: Anatomy, cuts: tuple[Cut, ...]) -> tuple[Cut, ...]:
    """The multi-token-prediction heads among the cuts. Each feeds the next, so they go all together or not at all."""
    every = anatomy.prediction_cuts
    if not (heads := tuple(cut for cut in cuts if cut in every)):
        return ()
    if anatomy.get(key := f"{anatomy.architecture}.{PREDICTORS}") != len(every):
        raise SurgeryError(f"cannot remove {heads[0]}: it has nextn tensors, but {key} does not count it.")
    if heads != every:
        raise SurgeryError(f"the {len(every)} multi-token-prediction heads go only together. Use --drop-prediction.")
    return heads


def _check_cut(anatomy: Anatomy, edit: CutEdit, cuts: tuple[Cut, ...], form: str) -> None:
    cut = edit.cut
    fused = "attn_qkv.weight" in anatomy.blocks[cut.block].tensors
    if fused and cut.covers("attn") and form != "zeroed" and anatomy.kv_readers(cut.block):
        raise SurgeryError(f"cannot remove {cut}: its keys are shared, and fused with its queries. Use --form zeroed.")
    if edit.repaired:
        _check_repair(anatomy, cut.block, cuts)


def _check_repair(anatomy: Anatomy, block: int, cuts: tuple[Cut, ...]) -> None:
    if readers := surviving_readers(anatomy, block, cuts):
        raise SurgeryError(
            f"cannot repair attn:{block}: {reading(readers)} its keys and values. Cut it without a repair."
        )
    if anatomy.width % 32:
        raise SurgeryError(f"cannot repair attn:{block}: Q8_0 needs a width that 32 divides, not {anatomy.width}.")
    tensors = anatomy.blocks[block].tensors
    if anatomy.family is UNKNOWN and ("attn_norm.weight" not in tensors or "post_attention_norm.weight" in tensors):
        raise SurgeryError(
            f"cannot repair attn:{block}: it is not certain where {anatomy.architecture} applies its norms."
        )
