"""Fewer experts: which may go, which to keep by a ranking, and the tensors that are left.

A file has one `expert_count`, though each block may keep different experts. An expert's weights are contiguous, so
every surviving byte is copied.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gguf import GGML_QUANT_SIZES

from surgery.anatomy import Anatomy, BlockSpec
from surgery.anatomy.cuts import Cut
from surgery.anatomy.families import UNKNOWN
from surgery.anatomy.roles import Role
from surgery.model_file.header import Field, TensorInfo
from surgery.plan.draft import Draft
from surgery.plan.edits import Slice
from surgery.plan.pieces import shares_of
from surgery.support.errors import SurgeryError


def check_slice(anatomy: Anatomy, edit: Slice, cuts: Iterable[Cut] = ()) -> None:
    """Refuse experts that a model cannot lose even in memory."""
    first, count = edit.names[0], anatomy.experts
    _require_experts(anatomy)
    if edit.block not in (block.index for block in anatomy.expert_blocks):
        blocks = f"The model has {len(anatomy.blocks)} blocks, numbered from 0"
        raise SurgeryError(f"cannot remove {first}: there are no experts in block {edit.block}. {blocks}.")
    if not 0 <= edit.experts[0] <= edit.experts[-1] < count:
        raise SurgeryError(f"cannot remove {edit.names[-1]}: a block has {count} experts, numbered 0 to {count - 1}.")
    for cut in cuts:
        if cut.block == edit.block and cut.covers("mlp"):
            raise SurgeryError(f"{first} is cut twice, since {cut} includes it. Name one of the two.")
    if (left := count - len(edit.experts)) < anatomy.experts_used:
        raise SurgeryError(
            f"block {edit.block} would keep {left} experts, and each token uses {anatomy.experts_used}. Keep at least "
            "that many."
        )
    if anatomy.expert_groups > 1 and anatomy.family is not UNKNOWN:
        size = count // anatomy.expert_groups
        group, lost = Counter(expert // size for expert in edit.experts).most_common(1)[0]
        if size - lost < (least := _least_in_a_group(anatomy)):
            raise SurgeryError(
                f"routing group {group} of block {edit.block} would keep {size - lost} of its {size} experts. Keep at "
                f"least {least} in each."
            )


def check_count(anatomy: Anatomy, kept: int) -> None:
    """Refuse a number of experts that no file of this model can have."""
    _require_experts(anatomy)
    count, used, groups = anatomy.experts, anatomy.experts_used, anatomy.expert_groups
    if not used <= kept < count:
        raise SurgeryError(
            f"cannot keep {kept} experts: the model has {count} in a block, and each token uses {used}. "
            + (f"Keep from {used} to {count - 1}." if used < count else "None can go.")
        )
    least = groups * _least_in_a_group(anatomy)
    if groups > 1 and (kept % groups or kept < least):
        raise SurgeryError(
            f"cannot keep {kept} experts: they are routed in {groups} equal groups. Keep a multiple of {groups}, and "
            f"at least {least}."
        )


def keeping(anatomy: Anatomy, rankings: Mapping[int, Sequence[int]], kept: int) -> tuple[Slice, ...]:
    """The edits that leave each ranked block its best experts, equally many in every routing group.

    A ranking lists all of a block's experts, best first. No pass ranks a prediction head's, so it keeps its first.
    """
    check_count(anatomy, kept)
    heads = (block.index for block in anatomy.expert_blocks if block.is_prediction)
    rankings = {**dict.fromkeys(heads, range(anatomy.experts)), **rankings}
    size, quota = anatomy.experts // anatomy.expert_groups, kept // anatomy.expert_groups

    def gone(ranking: Sequence[int]) -> tuple[int, ...]:
        groups = ([int(e) for e in ranking if e // size == group] for group in range(anatomy.expert_groups))
        return tuple(sorted(expert for group in groups for expert in group[quota:]))

    return tuple(Slice(block, gone(ranking)) for block, ranking in sorted(rankings.items()))


def slice_experts(draft: Draft, slices: Sequence[Slice], cuts: Sequence[Cut]) -> None:
    """Before any form, which may then drop, zero or renumber what is left."""
    anatomy, gone = draft.anatomy, {edit.block: edit.experts for edit in slices}
    count, kept = anatomy.experts, anatomy.experts - len(slices[0].experts)
    check_count(anatomy, kept)
    # An MLP that is cut may stay in the file as zeros, at the size of the others.
    gone |= {cut.block: tuple(range(kept, count)) for cut in cuts if cut.covers("mlp")}
    for block in anatomy.expert_blocks:
        survivors = tuple(sorted(set(range(count)) - set(gone.get(block.index, ()))))
        if len(survivors) != kept:
            raise SurgeryError(
                f"block {slices[0].block} would keep {kept} experts and block {block.index} {len(survivors)}, but a "
                "file has one count for all its blocks. Remove equally many from each, or use --keep-experts."
            )
        if block.index in (edit.block for edit in slices):
            _check_groups(anatomy, block, survivors)
        for tensor in _sliceable(draft, block):
            draft.pieces[tensor.name] = shares_of(draft.pieces[tensor.name], 0, count, survivors)
    key = draft.key("expert_count")
    draft.fields[key] = Field.number(draft.fields[key].type, kept)
    for edit in slices:
        draft.methods[edit] = ("sliced", f"sliced out, so that each block keeps {kept} of its {count}")


def _least_in_a_group(anatomy: Anatomy) -> int:
    """A group is ranked by its two best experts, and a token finds all of its experts within its best groups."""
    return max(2, -(-anatomy.experts_used // anatomy.expert_groups_used))


def _require_experts(anatomy: Anatomy) -> None:
    if not anatomy.expert_blocks:
        raise SurgeryError(f"this {anatomy.architecture} model has no experts. Cut a sublayer instead, such as mlp:3.")


def _check_groups(anatomy: Anatomy, block: BlockSpec, survivors: Sequence[int]) -> None:
    """llama.cpp loads a file with unequal groups, and routes its tokens wrongly without a word."""
    groups, size = anatomy.expert_groups, anatomy.experts // anatomy.expert_groups
    sizes = Counter(expert // size for expert in survivors)
    if set(sizes.values()) != {len(survivors) // groups}:
        raise SurgeryError(
            f"the {groups} routing groups of block {block.index} would keep "
            f"{', '.join(str(sizes[group]) for group in range(groups))} experts. Keep equally many of each {size}."
        )


def _sliceable(draft: Draft, block: BlockSpec) -> list[TensorInfo]:
    """In an architecture that is not known here, only the MLP's tensors need be understood."""
    doubtful = [
        block.tensors[name]
        for name in block.named(Role.UNKNOWN)
        if draft.family is UNKNOWN and name.startswith(("ffn_", "exp"))
    ]
    for tensor in block.expert_tensors:
        shares_groups = len(tensor.shape) == 1 and GGML_QUANT_SIZES[tensor.type][0] > 1
        if tensor.shape[:1] != (draft.anatomy.experts,) or shares_groups:
            doubtful.append(tensor)
    if doubtful:
        raise SurgeryError(
            f"cannot remove experts of {draft.path.name}: it is not certain how {doubtful[0].name} depends on them."
        )
    return block.expert_tensors
