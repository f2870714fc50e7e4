"""The bytes of a file, and the memory that it runs in, before it exists."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache

from ablation.fit.menus import bits
from ablation.study.caches import UNROUNDED
from engine.network import Variant
from engine.tensor_types import block_shape
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache
from surgery.anatomy.memory import ServerMemory, ServerSettings, leanest, server_memory, settings_for, unloaded_tensors
from surgery.model_file import ModelFile, TensorInfo
from surgery.model_file.header import aligned
from surgery.plan import plan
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
    child: Anatomy
    unloaded: int  # what llama.cpp leaves on the disk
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

    def __init__(self, file: ModelFile, kv: KvCache, menus: Mapping[str, list[str]], is_budget: bool) -> None:
        """A limit is on the file's size, or if `is_budget` on all the memory of llama-server."""
        self._file, self._kv, self.menus, self._is_budget = file, kv, menus, is_budget
        # Every tensor is marked by a type that it does not have, which shows what became of it.
        self._marks = {name: probe_type(file.tensors[name]) or file.tensors[name].type.name for name in menus}
        self.layout = cache(self._layout)

    def with_menus(self, menus: Mapping[str, list[str]]) -> "Sizes":
        return Sizes(self._file, self._kv, menus, self._is_budget)

    def _layout(self, structure: Structure) -> Layout:
        marks = self._marks
        planned = plan(self._file, [*structure.edits, *map(Requantise, marks, marks.values())], "stock")
        pieces = {
            piece.source: piece
            for piece in planned.pieces
            if piece.source in marks and piece.info.type.name == marks[piece.source] and piece.source
        }
        alignment = self._file.alignment
        layout = Layout(
            planned.size - sum(aligned(piece.info.nbytes, alignment) for piece in pieces.values()),
            planned.child,
            0,
            {name: math.prod(piece.info.shape) for name, piece in pieces.items()},
            {name for name, piece in pieces.items() if piece.content is Content.ZEROS},
            alignment,
        )
        unloaded = unloaded_tensors(Anatomy.of(self._file)) & pieces.keys()  # each has one type on its menu
        return replace(layout, unloaded=sum(layout.tensor_bytes(name, self.menus[name][0]) for name in unloaded))

    def _least_bytes(self, structure: Structure) -> int:
        return self.layout(structure).file_bytes({name: menu[0] for name, menu in self.menus.items()})

    def settings(self, structure: Structure, limit: int | None) -> ServerSettings:
        layout, kv = self.layout(structure), replace(self._kv, type=structure.kv_type)
        least = self._least_bytes(structure) - layout.unloaded
        return settings_for(layout.child, kv, limit if self._is_budget else None, least)

    def memory(self, structure: Structure, limit: int | None, file_bytes: int) -> ServerMemory:
        layout = self.layout(structure)
        return server_memory(layout.child, self.settings(structure, limit), file_bytes - layout.unloaded)

    def room(self, structure: Structure, limit: int) -> int:
        """The most that the file may take."""
        return self.memory(structure, limit, 0).room_in(limit) if self._is_budget else limit

    def least(self, structure: Structure, context: int | None = None) -> int:
        """The least limit that can be met, at the fit's context or at another."""
        if not self._is_budget:
            return self._least_bytes(structure)
        layout, kv = self.layout(structure), KvCache(context or self._kv.context, self._kv.cache, structure.kv_type)
        return server_memory(layout.child, leanest(kv), self._least_bytes(structure) - layout.unloaded).total

    def most(self, structure: Structure) -> int:
        return self.layout(structure).file_bytes({name: menu[-1] for name, menu in self.menus.items()})
