"""Where a GGUF orders or holds a tensor's values otherwise than the checkpoint does, as in llama.cpp's converter."""

import math
import re

import numpy as np

from surgery.anatomy import Anatomy, BlockSpec
from surgery.anatomy.recurrence import DeltaNet, GroupedDeltaNet, Recurrence
from surgery.anatomy.roles import split_name, stem_of
from surgery.loading.tensors import Shape
from surgery.sources.importer.arrays import FLOATS, LazyArray
from surgery.sources.importer.config import ConfigReader
from surgery.sources.importer.naming import lacking, no_place
from surgery.support.errors import SurgeryError

# llama.cpp computes with these only in F32, as it does with vectors, norms and biases.
_F32_STEMS = ("position_embd", "ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "shortconv.conv")
_RESHAPED = ("ssm_conv1d.weight", "shortconv.conv.weight", "ssm_a", "ssm_d", "ssm_norm.weight")
_MXFP4_BLOCK = 32
# For each tensor that may be part of a stored one, that one's name.
_WHOLES = {
    r"ffn_(gate|up)(_exps|_shexp|)\.(\w+)$": r"ffn_gate_up\2.\3",
    r"attn_[kv]_b\.weight$": "attn_kv_b.weight",
    r"attn_(qkv|gate)\.weight$": "ssm_in.weight",
}


class Arrangement:
    """`stored` has GGUF's names, and `shapes` the tensors that the loader will ask for."""

    def __init__(self, stored: dict[str, LazyArray], shapes: dict[str, Shape], anatomy: Anatomy, config: ConfigReader):
        self.stored, self.shapes, self.anatomy, self.config = stored, shapes, anatomy, config
        self.rules = config.rules

    def arrays(self) -> dict[str, LazyArray]:
        origins = {name: self._origin(name) for name in self.shapes}
        used = {*origins.values(), *self.config.unused}
        for array in (array for name, array in self.stored.items() if name not in used):
            raise no_place(array, self.anatomy.architecture)
        return {name: self._array(name, origin) for name, origin in origins.items()}

    def _origin(self, name: str) -> str:
        wholes = (re.sub(part, whole, name) for part, whole in _WHOLES.items())
        return next((origin for origin in (name, *wholes) if origin in self.stored), name)

    def _array(self, name: str, origin: str) -> LazyArray:
        if origin not in self.stored:
            raise lacking(name, self.stored)
        array, shape = self.stored[origin], self.shapes[name]
        number, local = split_name(name) or (None, name)
        is_f32 = len(shape) == 1 or local.endswith("norm.weight") or not local.endswith(".weight")
        is_f32 = is_f32 or local.removesuffix(".weight") in _F32_STEMS
        if array.kind == "MXFP4" and local.endswith("_exps.weight") and shape[-1] % _MXFP4_BLOCK == 0:
            shape = (*shape[:-1], shape[-1] // _MXFP4_BLOCK)
        elif array.kind not in FLOATS:
            raise SurgeryError(f"its {array.name} is {array.kind}, and the importer takes floats, FP8 and MXFP4.")

        if number is None:
            array = array.expect(shape)
        elif origin == name:
            array = self._in_place(array, local, shape, self.anatomy.blocks[number])
        else:
            array = self._part(array, local, shape, self.anatomy.blocks[number])
        if local == "ssm_a":
            array = array.each(lambda logarithms: -np.exp(logarithms.astype(np.float64)), shape)
        if self.rules.norms_from_zero and local.endswith("norm.weight") and local != "ssm_norm.weight":
            array = array.each(lambda values: values.astype(np.float32) + 1, shape)
        return array.as_type("F32") if is_f32 else array

    def _in_place(self, array: LazyArray, local: str, shape: Shape, block: BlockSpec) -> LazyArray:
        family = self.anatomy.family
        if local in _RESHAPED and math.prod(array.shape) == math.prod(shape):
            array = array.changed(lambda values: values.reshape(shape), shape)
        array = self._upright(array, local, shape)
        if family.adjacent_rope and not family.latent_attention and stem_of(local) in ("attn_q", "attn_k"):
            if "_proj." not in array.name:  # under Meta's own names, the rows are in another order
                raise no_place(array, self.anatomy.architecture)
            return array.take(_adjacent_pairs(shape[0], block.head_size, self.config.rope_size))
        if type(block.recurrence) is DeltaNet:
            return _with_tiled_heads(array, local, block.recurrence)
        return array

    def _upright(self, array: LazyArray, local: str, shape: Shape) -> LazyArray:
        """Checked against its shape, with a row for each output."""
        flipped = (*shape[:-2], *shape[:-3:-1])
        if self.rules.transposed == "matrices" and len(shape) == 2:
            return array.expect(flipped).transposed()
        # A later `transformers` saves such experts upright, and ones that are stored apart always are.
        is_stack = local.endswith("_exps.weight") and array.kind != "MXFP4" and ".experts.0." not in array.name
        if self.rules.transposed == "experts" and is_stack and array.shape == flipped:
            return array.transposed()
        return array.expect(shape)

    def _part(self, whole: LazyArray, local: str, shape: Shape, block: BlockSpec) -> LazyArray:
        if local.startswith("ffn_"):
            axis, is_up = int("_exps" in local), local.startswith("ffn_up")
            whole = self._upright(whole, local, (*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]))
            rows = np.arange(shape[axis])
            return whole.take(2 * rows + is_up if self.rules.alternating_gates else rows + is_up * len(rows), axis)
        if local.endswith("_b.weight"):
            return self._of_latent(whole, local, block)
        if not isinstance(mixer := block.recurrence, GroupedDeltaNet):
            raise no_place(whole, self.anatomy.architecture)
        # Each group has its query, key, values and gates together.
        groups = np.arange(mixer.channels + mixer.inner).reshape(mixer.groups, -1)
        starts = np.cumsum([mixer.key_size, mixer.key_size, mixer.inner // mixer.groups])
        *qkv, gates = (part.ravel() for part in np.split(groups, starts, axis=1))
        return whole.expect((groups.size, shape[1])).take(gates if local == "attn_gate.weight" else np.concatenate(qkv))

    def _of_latent(self, whole: LazyArray, local: str, block: BlockSpec) -> LazyArray:
        """Each head has the rows of its key, and then of its value. The first are absorbed into the query."""
        keys, values = (self.shapes[f"blk.{block.index}.attn_{part}_b.weight"] for part in "kv")
        heads, rank, plain = keys
        whole.expect((heads * (plain + values[1]), rank))
        if local == "attn_k_b.weight":
            return whole.changed(lambda rows: rows.reshape(heads, -1, rank)[:, :plain].swapaxes(1, 2), keys)
        return whole.changed(lambda rows: rows.reshape(heads, -1, rank)[:, plain:], values)


def _adjacent_pairs(rows: int, head_size: int, rope_size: int) -> np.ndarray:
    """The GGUF's RoPE pairs adjacent rows, where the checkpoint's pairs the two halves of what it covers."""
    index = np.arange(rows).reshape(-1, head_size)
    index[:, :rope_size] = index[:, :rope_size].reshape(len(index), 2, -1).swapaxes(1, 2).reshape(len(index), -1)
    return index.ravel()


def _with_tiled_heads(array: LazyArray, local: str, mixer: Recurrence) -> LazyArray:
    """The checkpoint has the value heads of each group together. In the GGUF the groups take turns."""

    def tiled(size: int) -> np.ndarray:
        return np.arange(size).reshape(mixer.groups, mixer.heads // mixer.groups, -1).swapaxes(0, 1).ravel()

    if mixer.heads == mixer.groups:
        return array
    match stem_of(local):
        case "attn_qkv" | "ssm_conv1d":
            keys = mixer.channels - mixer.inner
            return array.take(np.concatenate([np.arange(keys), keys + tiled(mixer.inner)]))
        case "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt":
            return array.take(tiled(array.shape[0]))
        case "ssm_out":
            return array.take(tiled(mixer.inner), axis=1)
    return array
