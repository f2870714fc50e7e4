"""Which tensors llama.cpp keeps on a GPU and which in RAM, under `-ngl` and `--n-cpu-moe`."""

import re
from dataclasses import dataclass

from surgery.anatomy.model import Anatomy

TABLES = ("token_embd.weight", "position_embd.weight", "per_layer_token_embd.weight")  # only rows of these are read
_EXPERTS = re.compile(r"\.ffn_(up|down|gate|gate_up)_exps")  # not the router, nor a shared expert


@dataclass(frozen=True)
class Placement:
    gpu_layers: int  # -ngl, at least 1: it counts the output, and then the blocks from the last one back
    cpu_moe: int = 0  # --n-cpu-moe: the experts of this many blocks, from the first, stay in RAM

    def first_on_gpu(self, anatomy: Anatomy) -> int:
        """The number of that block. A block's cache and state are where it is."""
        return max(0, len(anatomy.blocks) + 1 - self.gpu_layers)

    def is_whole(self, anatomy: Anatomy) -> bool:
        """Whether the CPU multiplies nothing."""
        return not (self.first_on_gpu(anatomy) or self.cpu_moe)


class TensorSplit:
    """Sorts a model's tensors once, so that each of its hundred placements is quick."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self._blocks = [[tensor.name for tensor in block.tensors.values()] for block in anatomy.trunk]
        self._experts = [list(filter(_EXPERTS.search, names)) for names in self._blocks]
        outside = {name for name in anatomy.tensors if not name.startswith("blk.")}
        self._tables = outside.intersection(TABLES)
        self._blocks[0] += [name for name in outside - self._tables if name.startswith("per_layer_")]
        self._with_any_block = {name for name in outside if name.startswith("rope_")}
        self._loaded = outside.union(*self._blocks)
        # Where there is no output matrix, a copy of the embedding stands in.
        self._tied = set() if "output.weight" in outside else {TABLES[0]}

    def under(self, placement: Placement) -> tuple[set[str], set[str]]:
        """The tensors in RAM, and those on the GPU. Some are in both, and a prediction head's are in neither."""
        first = placement.first_on_gpu(self._anatomy)
        in_ram = self._tables.union(*self._blocks[:first], *self._experts[: placement.cpu_moe])
        on_gpu = (self._loaded - in_ram) | self._tied
        return in_ram | self._with_any_block if first else in_ram, on_gpu


def placements(anatomy: Anatomy) -> list[Placement]:
    """The fastest first. A token reads few of the experts, so they all go to RAM before any dense tensor does."""
    every = len(anatomy.blocks) + 1
    cpu_moe = [0, *(block.index + 1 for block in anatomy.trunk if block.has_experts)]
    with_every_block = [Placement(every, count) for count in cpu_moe]
    return with_every_block + [Placement(every - block.index - 1, cpu_moe[-1]) for block in anatomy.trunk]
