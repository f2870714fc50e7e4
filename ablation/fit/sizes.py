"""The bytes of a file, and the memory that it runs in, before it exists."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from ablation.fit.menus import bits
from ablation.study.caches import UNROUNDED
from engine.architectures.sublayer import Step
from engine.network import Variant
from engine.tensor_types import block_shape
from surgery.anatomy import Anatomy
from surgery.anatomy.budget import Budget, leanest_ways, ways_to_run
from surgery.anatomy.kv import KvCache
from surgery.anatomy.memory import FileBytes, ServerSettings, Usage, unloaded_tensors, usage
from surgery.anatomy.projector import Projector
from surgery.model_file import ModelFile, TensorInfo
from surgery.model_file.header import aligned
from surgery.plan import plan
from surgery.plan.edits import CutEdit, Edit, Requantise, Slice
from surgery.plan.keys import DescriptiveKeys
from surgery.plan.pieces import Content
from surgery.plan.requantising import requantisable

_PROBE_TYPES = ("Q4_K", "Q4_0", "IQ4_NL")


@dataclass(frozen=True)
class Allowance:
    """A limit on llama-server's memory."""

    budget: Budget
    max_kld: float  # a model with experts stays whole on the GPU if it is this close there


Limit = int | Allowance  # a number is the file's bytes


@dataclass(frozen=True)
class Structure:
    """All that is chosen but the types."""

    cuts: tuple[CutEdit, ...] = ()
    slices: tuple[Slice, ...] = ()
    kv_type: str = UNROUNDED

    @property
    def edits(self) -> list[Edit]:
        return [*self.cuts, *self.slices]

    def is_cut(self, step: Step) -> bool:
        """Or repaired."""
        return any(edit.cut.block == step.block and edit.cut.covers(step.kind) for edit in self.cuts)

    def variant(self, types: Iterable[Requantise] = ()) -> Variant:
        return Variant([*self.edits, *types], kv_type="f32" if self.kv_type == UNROUNDED else self.kv_type)


@dataclass(frozen=True)
class Layout:
    """A structure's file, whatever the types. Tensors go by their names in the parent."""

    fixed: int  # the header, and the tensors that have no choice of type
    child: Anatomy
    names: Mapping[str, str]  # in the child, where a cut may have renumbered them
    weights: Mapping[str, int]  # that are left of each tensor that has one
    silent: Collection[str]  # those of them that a cut has zeroed
    alignment: int

    def tensor_bytes(self, name: str, type_name: str) -> int:
        return aligned(round(self.weights[name] * bits(type_name)) // 8, self.alignment)

    def file_bytes(self, types: Mapping[str, str]) -> int:
        return self.fixed + sum(self.tensor_bytes(name, types[name]) for name in self.weights)

    def bits_per_weight(self, types: Mapping[str, str]) -> float:
        return sum(bits(types[name]) * count for name, count in self.weights.items()) / sum(self.weights.values())

    def stored(self, types: Mapping[str, str]) -> FileBytes:
        """By the child's names. A prediction head's few small tensors count with the header."""
        unloaded = unloaded_tensors(self.child)
        tensors = {name: 0 if name in unloaded else tensor.nbytes for name, tensor in self.child.tensors.items()}
        tensors |= {self.names[name]: self.tensor_bytes(name, types[name]) for name in self.weights}
        return FileBytes(tensors, self.file_bytes(types) - sum(tensors.values()))


def probe_type(tensor: TensorInfo) -> str | None:
    """A coarse type that the tensor does not have, if one holds its rows."""
    fitting = (name for name in _PROBE_TYPES if tensor.shape[-1] % block_shape(name)[0] == 0)
    return next((name for name in fitting if name != tensor.type.name), None)


class Sizes:
    """It reads no tensor. `keys` are those that each file's header gets."""

    def __init__(
        self,
        file: ModelFile,
        kv: KvCache,
        menus: Mapping[str, list[str]],
        projector: Projector | None = None,
        keys: DescriptiveKeys | None = None,
    ) -> None:
        self.file, self.kv, self.menus, self.projector, self.keys = file, kv, menus, projector, dict(keys or {})
        self.smallest = {name: menu[0] for name, menu in menus.items()}
        # Every tensor is marked by a type that it does not have, which shows what became of it.
        self._marks = {name: probe_type(file.tensors[name]) or file.tensors[name].type.name for name in menus}
        self.layout = cache(self._layout)

    def with_menus(self, menus: Mapping[str, list[str]]) -> "Sizes":
        return Sizes(self.file, self.kv, menus, self.projector, self.keys)

    def _layout(self, structure: Structure) -> Layout:
        marks = self._marks
        planned = plan(self.file, [*structure.edits, *map(Requantise, marks, marks.values())], "stock", keys=self.keys)
        pieces = {
            piece.source: piece
            for piece in planned.pieces
            if piece.source in marks and piece.info.type.name == marks[piece.source] and piece.source
        }
        alignment = self.file.alignment
        return Layout(
            planned.size - sum(aligned(piece.info.nbytes, alignment) for piece in pieces.values()),
            planned.child,
            {name: piece.info.name for name, piece in pieces.items()},
            {name: math.prod(piece.info.shape) for name, piece in pieces.items()},
            {name for name, piece in pieces.items() if piece.content is Content.ZEROS},
            alignment,
        )

    def least(self, structure: Structure) -> int:
        return self.layout(structure).file_bytes(self.smallest)

    def most(self, structure: Structure) -> int:
        return self.layout(structure).file_bytes({name: menu[-1] for name, menu in self.menus.items()})

    def at_most(self, name: str, level: float) -> str:
        """The tensor's largest type of no more than that many bits a weight, or else its smallest."""
        return next((kind for kind in reversed(self.menus[name]) if bits(kind) <= level), self.menus[name][0])

    def ways(self, structure: Structure, budget: Budget, types: Mapping[str, str]) -> list[Usage]:
        """The fastest first."""
        layout, kv = self.layout(structure), replace(self.kv, type=structure.kv_type)
        return ways_to_run(layout.child, kv, budget, layout.stored(types), self.projector)

    def leanest(self, structure: Structure, budget: Budget, context: int) -> list[Usage]:
        """The least that each placement can be made to take."""
        layout, kv = self.layout(structure), KvCache(context, self.kv.cache, structure.kv_type)
        return leanest_ways(layout.child, kv, layout.stored(self.smallest), self.projector, on_gpu=bool(budget.vram))

    def usage(self, structure: Structure, limit: Limit | None, types: Mapping[str, str]) -> Usage:
        """How a file that meets the limit is to be run."""
        if isinstance(limit, Allowance):
            return self.ways(structure, limit.budget, types)[0]
        layout, kv = self.layout(structure), replace(self.kv, type=structure.kv_type)
        return usage(layout.child, ServerSettings(kv, projector=self.projector), layout.stored(types))


def whole_layout(file: ModelFile) -> Layout:
    """With every tensor, and no key but those that llama-quantize writes too."""
    own = {tensor.name: [tensor.type.name] for tensor in requantisable(Anatomy.of(file))}
    return Sizes(file, KvCache(), own).layout(Structure())
