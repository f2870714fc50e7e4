"""The smallest file that unmodified llama.cpp runs as the same function.

In order of preference, a cut is deleted with its block, dropped under the `deci` architecture, shrunk to a stub of
zeros, or zeroed in place.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import assert_never

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from surgery.anatomy import BlockSpec
from surgery.anatomy.cuts import Cut
from surgery.anatomy.roles import KV_STEMS, Role, stem_of
from surgery.model_file.header import Field
from surgery.plan.draft import HEADS, KV_HEADS, MLP_WIDTH, Draft
from surgery.plan.edits import CutEdit, Remove, Replace
from surgery.plan.forms.numbered import undeletable
from surgery.plan.forms.renumbering import renumber
from surgery.plan.pieces import Content
from surgery.support.errors import SurgeryError

STUB_MLP_WIDTH = 32  # one group of the simple quantised types


def make_stock(draft: Draft, edits: Sequence[CutEdit]) -> None:
    _Stock(draft, edits).write()


class _Stock:
    def __init__(self, draft: Draft, edits: Sequence[CutEdit]) -> None:
        self.draft, self.blocks = draft, draft.anatomy.blocks
        self.cuts, self.repaired = list[Cut](), dict[int, Replace]()
        for edit in edits:
            match edit:
                case Remove(cut):
                    self.cuts.append(cut)
                case Replace(cut):
                    self.repaired[cut.block] = edit
                case _:
                    assert_never(edit)
        # llama.cpp must also cope with what the parent only declares.
        gone = [draft.anatomy.extent(cut) for cut in (*draft.anatomy.absent, *self.cuts)]
        self.no_block, self.no_attention, self.no_mlp = (
            {cut.block for cut in gone if cut.covers(part)} for part in ("block", "attn", "mlp")
        )
        self.ways: dict[tuple[str, int], tuple[str, str]] = {}  # as Draft.methods, for each sublayer

    def write(self) -> None:
        draft = self.draft
        stays = self.delete_blocks()
        attentions = [self.blocks[attention] for attention, _ in draft.origins]
        idle_mlps = [
            self.blocks[mlp] for _, mlp in draft.origins if mlp in self.no_mlp and not draft.family.lone_sublayers
        ]
        linear = [
            b.index
            for b in attentions
            if b.index not in self.no_attention and (b.is_linear or b.index in self.repaired)
        ]
        self.choose_architecture(bool(idle_mlps) or any(b.index in self.no_attention for b in attentions), linear)
        for block in attentions:
            if block.index in self.repaired:
                draft.repair(self.repaired[block.index])
            elif block.index in self.no_attention:
                self.ways["attn", block.index] = self.silence_attention(block, first=block is attentions[0])
            if block.index in self.no_block:
                self.require_tensors(block, not block.is_empty, "block")
                draft.neutralise_extras(block)
        for block in idle_mlps:
            self.ways["mlp", block.index] = self.silence_mlp(block)
        if not any(draft.counts[KV_HEADS][block.index] for block in attentions if not block.is_prediction):
            raise SurgeryError(
                "llama.cpp cannot run a model with no attention at all. Keep one, or use --form declared."
            )
        if draft.anatomy.absent and (kind := draft.family.recurrence) and not any(b.recurrence for b in attentions):
            raise SurgeryError(
                f"llama.cpp needs one {kind.kind}, and this file has already lost them all. Make all the cuts at once "
                "from the original model with --form stock."
            )
        renumber(draft)
        self.write_counts()
        self.explain(stays)

    def delete_blocks(self) -> dict[int, str]:
        """Choose the blocks that remain. Returns why each of the idle ones among them cannot go."""
        idle = self.no_block | {i for i in self.no_attention & self.no_mlp if not self.blocks[i].named(Role.BLOCK)}
        everything = range(len(self.blocks))
        busy = [index for index in everything if index not in idle] if self.draft.family.alike_blocks else []
        # An attention with no MLP and the next MLP with no attention can form one block, which deletes the second.
        halves = {second for first, second in pairwise(busy) if first in self.no_mlp and second in self.no_attention}
        stays = undeletable(self.draft, idle | halves, set(everything) - self.no_attention)
        kept = [index for index in everything if index not in idle or index in stays]
        if all(self.blocks[index].is_prediction for index in kept):
            raise SurgeryError("these cuts leave no block, and llama.cpp needs one. Keep at least one sublayer.")
        for index in idle - stays.keys():
            self.ways["attn", index] = self.ways["mlp", index] = ("deleted", "block deleted, later blocks renumbered")
        origins = {index: (index, index) for index in kept}
        for first, second in pairwise(kept):
            if second in halves and second not in stays:
                origins[first] = (first, second)
                del origins[second]
                explanation = f"attention {first} and MLP {second} now form one block, later blocks renumbered"
                self.ways["mlp", first] = self.ways["attn", second] = ("merged", explanation)
        self.draft.silenced = self.no_attention
        self.draft.origins = list(origins.values())
        return stays

    def choose_architecture(self, uneven: bool, linear: list[int]) -> None:
        """Relabel the model as its twin with per-block shapes, such as llama as deci, when its blocks differ."""
        draft, twin = self.draft, self.draft.family.uneven_twin
        if draft.family.idle_attention == "dropped":
            return
        obstacle = None
        if not twin:
            obstacle = f"this model is {draft.architecture}"
        elif draft.anatomy.experts:
            obstacle = "this model has experts"
        elif any(not name.endswith((".weight", ".bias")) for name in draft.pieces):
            obstacle = "this model has scale tensors, which llama.cpp would then ignore"
        if obstacle and linear:
            raise SurgeryError(
                f"llama.cpp runs a repaired attention only in a dense llama model, and {obstacle}. "
                "Use --form declared, or leave out the repair."
            )
        if twin and not obstacle and (uneven or linear):
            old = draft.key("")
            own = {key: field for key, field in draft.fields.items() if not key.startswith(f"{twin}.")}
            draft.fields = {f"{twin}.{key.removeprefix(old)}" if key.startswith(old) else key: own[key] for key in own}
            draft.fields["general.architecture"] = Field.string(twin)
            draft.architecture = twin

    def silence_attention(self, block: BlockSpec, first: bool) -> tuple[str, str]:
        draft, width, way = self.draft, self.draft.anatomy.width, self.draft.family.idle_attention
        if way == "dropped" and first:  # llama.cpp takes the head size as 0 if block 0 has no heads
            heads = block.heads or max(b.heads for b in self.blocks)
            draft.make_linear(block, _zero_type(block, "attn_output", width), heads)
            self.supply_norms(block, {"attn_norm": width})
            return "deci", "under the deci architecture; a first block must keep one square matrix of zeros"
        if way == "dropped":
            draft.drop(block, block.named(Role.ATTENTION, Role.ATTENTION_NORM))
            draft.set_heads(block, 0, 0)
            return "deci", "dropped under the deci architecture, which is llama with per-block shapes"
        if way == "stub":
            return self.stub_attention(block)
        self.require_tensors(block, block.has_attention and not block.is_linear, "attn")
        draft.zero_attention(block)
        return self.zeroed("mixer" if block.recurrence else "attention")

    def stub_attention(self, block: BlockSpec) -> tuple[str, str]:
        draft, width, size = self.draft, self.draft.anatomy.width, block.head_size
        donates = any(self.blocks[index].kv_donor == block.index for index, _ in draft.origins)
        # Keys that other blocks see, or that come from another block, keep their count; each needs one query head.
        heads = self.blocks[block.kv_donor].kv_heads if block.kv_donor is not None else block.kv_heads if donates else 1
        self.require_tensors(block, heads > 0, "attn")
        matrices = {"attn_q": (heads * size, width), "attn_output": (width, heads * size)}
        norms = {"attn_norm": width, "post_attention_norm": width, "attn_q_norm": size}
        if block.kv_donor is None and not donates:  # with no attn_v, the values come from attn_k
            matrices["attn_k"], norms["attn_k_norm"] = (size, width), size
        self.stub(block, Role.ATTENTION, matrices, norms, KV_STEMS if donates else ())
        draft.set_heads(block, heads, heads)
        if donates:
            return "stub", "queries and output shrunk to a stub of zeros; K and V stay for the blocks that share them"
        return "stub", "shrunk to a stub of zeros" + (
            ", which still caches one KV head" if block.kv_donor is None else ""
        )

    def silence_mlp(self, block: BlockSpec) -> tuple[str, str]:
        draft, width, family = self.draft, self.draft.anatomy.width, self.draft.family
        if not family.per_block_shapes:
            self.require_tensors(block, block.has_mlp, "mlp")
            draft.zero_mlp(block)
            return self.zeroed("MLP")
        # A width of 0 would make llama.cpp skip the block's attention too, without a word.
        hidden = min(block.mlp_width or STUB_MLP_WIDTH, STUB_MLP_WIDTH)
        matrices = {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
        norms = dict.fromkeys(["ffn_norm", "post_ffw_norm"] if family.sandwich_norms else ["ffn_norm"], width)
        draft.drop(block, [name for name in block.named(Role.MLP_NORM) if stem_of(name) not in norms])
        self.stub(block, Role.MLP, matrices, norms)
        draft.counts[MLP_WIDTH][block.index] = hidden
        label = f" under the {draft.architecture} architecture" if family.idle_attention == "dropped" else ""
        return "stub", f"shrunk to a stub of zeros {hidden} wide{label}"

    def stub(
        self,
        block: BlockSpec,
        role: Role,
        matrices: dict[str, tuple[int, int]],
        norms: dict[str, int],
        kept: Sequence[str] = (),
    ) -> None:
        wanted = {f"{stem}.weight" for stem in (*matrices, *norms)}
        self.draft.drop(block, [name for name in block.named(role) if name not in wanted and stem_of(name) not in kept])
        for stem, shape in matrices.items():
            self.draft.put(block, stem, _zero_type(block, stem, shape[1]), shape, Content.ZEROS)
        self.supply_norms(block, norms)

    def supply_norms(self, block: BlockSpec, sizes: dict[str, int]) -> None:
        for stem, size in sizes.items():
            if f"{stem}.weight" not in block.tensors:
                self.draft.put(block, stem, GGMLQuantizationType.F32, (size,), Content.ONES)

    def zeroed(self, sublayer: str) -> tuple[str, str]:
        reason = f"llama.cpp needs every {sublayer} of this {self.draft.architecture} model at full size"
        return "zeroed", f"output zeroed, which frees nothing: {reason}"

    def require_tensors(self, block: BlockSpec, present: bool, kind: str) -> None:
        if not present:
            raise SurgeryError(
                f"llama.cpp needs the tensors of {kind}:{block.index}, which this file has already lost. "
                "Make all the cuts at once from the original model with --form stock."
            )

    def write_counts(self) -> None:
        draft = self.draft
        for name, side in ((HEADS, 0), (KV_HEADS, 0), (MLP_WIDTH, 1)):
            original = {HEADS: "heads", KV_HEADS: "kv_heads", MLP_WIDTH: "mlp_width"}[name]
            values = [draft.counts[name][origin[side]] for origin in draft.origins]
            if values == [getattr(self.blocks[origin[side]], original) for origin in draft.origins]:
                continue
            if name == HEADS:
                draft.state_head_size()
                if draft.key(KV_HEADS) not in draft.fields:  # its default is the head count
                    draft.set_numbers(KV_HEADS, [draft.counts[KV_HEADS][index] for index, _ in draft.origins])
            draft.set_numbers(name, values)
        if self.blocks[draft.origins[0][0]].heads != self.blocks[0].heads:  # the default head size follows block 0
            draft.state_head_size()

    def explain(self, stays: dict[int, str]) -> None:
        for cut in self.cuts:
            method, explanation = self.ways["attn" if cut.covers("attn") else "mlp", cut.block]
            if self.draft.anatomy.extent(cut).kind == "block" and cut.block in stays:
                how = "shrunk to stubs of zeros" if method == "stub" else "zeroed, which frees nothing"
                explanation = f"{how}; it cannot be deleted, since {stays[cut.block]}"
            self.draft.methods[cut] = (method, explanation)


def _zero_type(block: BlockSpec, stem: str, row: int) -> GGMLQuantizationType:
    """The type of the tensor being replaced where its groups fit, so that the file can be requantised as before."""
    old = block.tensors.get(f"{stem}.weight")
    fitting = (
        (kind for kind in (old.type, GGMLQuantizationType.Q4_0) if row % GGML_QUANT_SIZES[kind][0] == 0) if old else ()
    )
    return next(iter(fitting), GGMLQuantizationType.F16)
