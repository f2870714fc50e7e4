"""Packed weights as floats, on their device, by running each type's `Decoder` on tensors."""

import numpy as np
import torch
from torch import Tensor

from engine.tensor_types import DECODERS, block_shape
from engine.tensor_types.decoder import Block, Value
from engine.torch.device import constant

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Each step of a decoder is a pass over this many weights. A CPU keeps them in its cache, and a GPU needs few launches.
_AT_ONCE_ON_CPU, _AT_ONCE = 1 << 18, 1 << 25


class _Blocks(Block):
    """Many blocks side by side. An index is int32 [weights, 1], and a value is [weights, blocks]."""

    def __init__(self, packed: Tensor) -> None:
        self._bytes = packed.T.contiguous()

    def _at(self, offset: Value) -> Tensor:
        if isinstance(offset, int):
            return self._bytes[offset : offset + 1]
        return self._bytes.index_select(0, offset[:, 0])

    def byte(self, offset: Value) -> Tensor:
        return self._at(offset).int()

    def signed_byte(self, offset: Value) -> Tensor:
        return self._at(offset).view(torch.int8).int()

    def word(self, offset: Value) -> Tensor:
        return self.byte(offset) | self.byte(offset + 1) << 8

    def single(self, offset: Value) -> Tensor:
        return self.single_from_bits(self.two_words(offset))

    def half_from_bits(self, bits: Tensor) -> Tensor:
        return ((bits ^ 0x8000) - 0x8000).short().view(torch.float16).float()

    def single_from_bits(self, bits: Tensor) -> Tensor:
        return bits.view(torch.float32)

    def lookup(self, table: np.ndarray, index: Tensor) -> Tensor:
        entries = constant(table if table.dtype.kind == "f" else table.astype(np.int32), index.device)
        return entries.index_select(0, index.flatten()).view(index.shape)

    def where(self, condition: Tensor, chosen: Value, otherwise: Value) -> Tensor:
        return torch.where(condition, chosen, otherwise).int()


def decode(packed: Tensor, type_name: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """uint8 [..., row bytes] as [..., columns]. In float32 it has the bits of `gguf.dequantize`."""
    if type_name in FLOAT_TYPES:
        return packed.view(FLOAT_TYPES[type_name]).to(dtype)
    (weights, size), decoder = block_shape(type_name), DECODERS[type_name]
    blocks = packed.reshape(-1, size)
    out = packed.new_empty((len(blocks), weights), dtype=dtype)
    i = torch.arange(weights, dtype=torch.int32, device=packed.device)[:, None]
    groups = i[: weights // decoder.group]
    # A step's integers are several times the size of its result, so a large panel goes in quarters.
    at_once = _AT_ONCE_ON_CPU if packed.is_cpu else min(_AT_ONCE, max(_AT_ONCE // 8, out.numel() // 4))
    step = at_once // weights
    for first in range(0, len(blocks), step):
        block = _Blocks(blocks[first : first + step])
        scale, offset = decoder.scale(block, groups), decoder.offset(block, groups)
        assert scale is not None
        values = decoder.code(block, i).unflatten(0, (-1, decoder.group)) * scale[:, None]
        if offset is not None:
            values += offset[:, None]
        out[first : first + step] = values.flatten(0, 1).T
    return out.view(*packed.shape[:-1], packed.shape[-1] // size * weights)
