"""The bytes of a file and of its cache, before either exists."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from ablation.fit.menus import bits
from ablation.study.caches import UNROUNDED
from engine.network import Variant
from engine.tensor_types import block_shape
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache, cache_bytes
from surgery.model_file import ModelFile, TensorInfo
from surgery.model_file.header import aligned
from surgery.plan import Plan, plan
from surgery.plan.edits import CutEdit, Edit, Requantise, Slice
from surgery.plan.pieces import Content

_PROBE_TYPES = ("Q4_K", "Q4_0", "IQ4_NL")


@dataclass(frozen=True)
class Structure:
    """All that is chosen but the types."""

    cuts: tuple[CutEdit, ...] = ()
    slices: tuple[Slice, ...] = ()
    kv_type: str = UNROUNDED

    @property
    def edits(self) -> list[Edit]:
        return [*self.cuts, *self.slices]

    def variant(self, types: Iterable[Requantise] = ()) -> Variant:
        return Variant([*self.edits, *types], kv_type="f32" if self.kv_type == UNROUNDED else self.kv_type)


@dataclass(frozen=True)
class Layout:
    """A structure's file, whatever the types."""

    fixed: int  # the header, and the tensors that have no choice of type
    cache: int
    weights: Mapping[str, int]  # that are left of each tensor that has one
    silent: Collection[str]  # those of them that a cut has zeroed
    alignment: int

    def tensor_bytes(self, name: str, type_name: str) -> int:
        return aligned(round(self.weights[name] * bits(type_name)) // 8, self.alignment)

    def file_bytes(self, types: Mapping[str, str]) -> int:
        return self.fixed + sum(self.tensor_bytes(name, types[name]) for name in self.weights)


def probe_type(tensor: TensorInfo) -> str | None:
    """A coarse type that the tensor does not have, if one holds its rows."""
    fitting = (name for name in _PROBE_TYPES if tensor.shape[-1] % block_shape(name)[0] == 0)
    return next((name for name in fitting if name != tensor.type.name), None)


class Sizes:
    """It reads no tensor."""

    def __init__(self, file: ModelFile, kv: KvCache, menus: Mapping[str, list[str]]) -> None:
        self._file, self._kv, self.menus = file, kv, menus
        # Every tensor is marked by a type that it does not have, which shows what became of it.
        self._marks = {name: probe_type(file.tensors[name]) or file.tensors[name].type.name for name in menus}
        self.layout = cache(self._layout)

    def _plan(self, structure: Structure) -> Plan:
        return plan(self._file, [*structure.edits, *map(Requantise, self._marks, self._marks.values())], "stock")

    def child(self) -> Anatomy:
        """Of a file with the parent's structure."""
        return self._plan(Structure()).child

    def _layout(self, structure: Structure) -> Layout:
        planned, marks = self._plan(structure), self._marks
        pieces = {
            piece.source: piece
            for piece in planned.pieces
            if piece.source in marks and piece.info.type.name == marks[piece.source] and piece.source
        }
        alignment = self._file.alignment
        return Layout(
            planned.size - sum(aligned(piece.info.nbytes, alignment) for piece in pieces.values()),
            cache_bytes(planned.child, replace(self._kv, type=structure.kv_type)),
            {name: math.prod(piece.info.shape) for name, piece in pieces.items()},
            {name for name, piece in pieces.items() if piece.content is Content.ZEROS},
            alignment,
        )

    def least(self, structure: Structure, with_cache: bool) -> int:
        layout = self.layout(structure)
        size = layout.file_bytes({name: menu[0] for name, menu in self.menus.items()})
        return size + layout.cache if with_cache else size

    def most(self, structure: Structure) -> int:
        return self.layout(structure).file_bytes({name: menu[-1] for name, menu in self.menus.items()})
