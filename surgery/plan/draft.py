"""A child model on paper: its keys, and where each tensor's bytes will come from."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from gguf import GGMLQuantizationType, GGUFValueType

from surgery.anatomy import Anatomy, BlockSpec
from surgery.anatomy.cuts import Cut
from surgery.anatomy.families import FAMILIES, UNKNOWN, Family
from surgery.anatomy.roles import Role, stem_of
from surgery.model_file import ModelFile
from surgery.model_file.header import Field, TensorInfo
from surgery.plan.edits import REPAIR_TYPE, Replace, Slice
from surgery.plan.pieces import Constant, Content, Copy, Encoded, Piece

HEADS, KV_HEADS, MLP_WIDTH = "attention.head_count", "attention.head_count_kv", "feed_forward_length"


class Draft:
    """Starts as a copy of the parent. Edits name blocks by the parent's numbers, so renumbering comes last."""

    def __init__(self, parent: ModelFile, anatomy: Anatomy, min_build: int = 0) -> None:
        self.min_build = min_build  # builds of llama.cpp before this one may run the child wrongly
        self.parent, self.anatomy, self.path = parent, anatomy, parent.path
        self.architecture = parent.architecture
        self.fields = dict(parent.fields)
        self.pieces = _copies(parent).copy()
        self.counts = {
            HEADS: [block.heads for block in anatomy.blocks],
            KV_HEADS: [block.kv_heads for block in anatomy.blocks],
            MLP_WIDTH: [block.mlp_width for block in anatomy.blocks],
        }
        # For each block of the child, the parent's blocks that its attention and its MLP come from.
        self.origins = [(block.index, block.index) for block in anatomy.blocks]
        self.silenced = set[int]()  # the parent's blocks whose attention adds nothing, once the stock form has chosen
        self.methods: dict[Cut | Slice, tuple[str, str]] = {}  # a word for how, and a clause for the user

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: piece.info for name, piece in self.pieces.items()}

    @property
    def family(self) -> Family:
        return FAMILIES.get(self.architecture, UNKNOWN)

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields[key].value if key in self.fields else default

    def key(self, name: str) -> str:
        return f"{self.architecture}.{name}"

    def set_heads(self, block: BlockSpec, heads: int, kv_heads: int) -> None:
        self.counts[HEADS][block.index], self.counts[KV_HEADS][block.index] = heads, kv_heads

    def set_numbers(self, name: str, values: int | Sequence[int]) -> None:
        """Set a key of the architecture to a UINT32 or an array of them."""
        kind = GGUFValueType.UINT32
        self.fields[self.key(name)] = (
            Field.number(kind, values) if isinstance(values, int) else Field.array(kind, values)
        )

    def state_head_size(self) -> None:
        """Write the head size out: its default, width over heads, means nothing once the heads vary."""
        block = self.anatomy.blocks[0]
        for name, size in (("attention.key_length", block.head_size), ("attention.value_length", block.value_size)):
            if self.key(name) not in self.fields:
                self.set_numbers(name, size)

    def drop(self, block: BlockSpec, names: Iterable[str]) -> None:
        for name in names:
            self.pieces.pop(f"blk.{block.index}.{name}", None)

    def put(
        self, block: BlockSpec, stem: str, kind: GGMLQuantizationType, shape: tuple[int, ...], content: Content
    ) -> None:
        """Add a weight, in the place of the block's old one if that is still there."""
        info = TensorInfo.of(f"blk.{block.index}.{stem}.weight", kind, shape)
        self.pieces[info.name] = Constant(info, None, content)

    def overwrite(self, block: BlockSpec, names: Iterable[str], content: Content = Content.ZEROS) -> None:
        """Keep these tensors' shapes and replace their values."""
        for old in (self.pieces[block.tensors[name].name].info for name in names):
            kind = GGMLQuantizationType.F32 if content is Content.ONES else old.type
            self.pieces[old.name] = Constant(TensorInfo.of(old.name, kind, old.shape), old.name, content)

    def zero_attention(self, block: BlockSpec) -> None:
        self.overwrite(block, _outputs(block, Role.ATTENTION, block.mixer_output))

    def zero_mlp(self, block: BlockSpec) -> None:
        self.overwrite(block, _outputs(block, Role.MLP, "ffn_down"))

    def neutralise_extras(self, block: BlockSpec) -> None:
        """Switch off the steps that belong to neither sublayer: Gemma 4's per-layer input and its output scale."""
        self.overwrite(block, _outputs(block, Role.BLOCK, "proj"))
        self.overwrite(block, _outputs(block, Role.BLOCK, "layer_output_scale"), Content.ONES)

    def make_linear(self, block: BlockSpec, kind: GGMLQuantizationType, heads: int) -> None:
        """Turn a block's attention into a square matrix of zeros on its normed input, with no bias or norm after it."""
        self.drop(block, [name for name in block.named(Role.ATTENTION) if name != "attn_output.weight"])
        self.drop(block, [name for name in block.named(Role.ATTENTION_NORM) if stem_of(name) == "post_attention_norm"])
        self.put(block, "attn_output", kind, (self.anatomy.width, self.anatomy.width), Content.ZEROS)
        self.set_heads(block, heads, 0)

    def repair(self, edit: Replace) -> None:
        block, name = self.anatomy.blocks[edit.cut.block], f"blk.{edit.cut.block}.attn_output.weight"
        self.make_linear(block, REPAIR_TYPE, block.heads)
        self.pieces[name] = Encoded(self.pieces[name].info, None, edit)
        explanation = "replaced by a fitted square matrix, which needs no KV cache"
        self.methods[edit.cut] = ("repaired", explanation)


_COPIES: WeakKeyDictionary[ModelFile, dict[str, Piece]] = WeakKeyDictionary()


def _copies(parent: ModelFile) -> dict[str, Piece]:
    """Made once for each model, since a sweep plans hundreds of cuts."""
    if parent not in _COPIES:
        _COPIES[parent] = {name: Copy(tensor, name) for name, tensor in parent.tensors.items()}
    return _COPIES[parent]


def _outputs(block: BlockSpec, role: Role, prefix: str) -> list[str]:
    return [name for name in block.named(role) if name.startswith(prefix) and name.endswith((".weight", ".bias"))]
