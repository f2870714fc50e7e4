"""The decoders on four weights to a word, as a device runs them, with NumPy's words in place of its registers."""

import gguf
import numpy as np
import pytest

pytest.importorskip("numba_cuda", reason="needs the cuda-check extra")

from engine.cuda.kernels.quads import QuadBlock
from engine.cuda.kernels.twins import HostBlock
from engine.tensor_types import DECODERS, block_shape, is_quantised


class ArrayBlock(QuadBlock, HostBlock):
    """Many blocks side by side, in int64 so that a word may be shifted past its 32 bits."""

    def __init__(self, data):
        words = np.pad(data, ((0, 0), (0, -data.shape[1] % 4))).view("<u4").astype(np.int64).T
        self.places = [(word, byte) for word in words for byte in range(4)]

    def permute(self, low, high, selector):
        result = 0
        for lane in range(4):
            nibble = selector >> 4 * lane
            byte = np.where(nibble & 4, high, low) >> 8 * (nibble & 3) & 255
            result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * lane
        return result

    def grid_word(self, grid, row, word):
        return grid.view("<u4")[row, word].astype(np.int64)


@pytest.mark.parametrize("type_name", [name for name in DECODERS if is_quantised(name) and DECODERS[name].bytewise])
def test_four_codes_at_once_give_the_weights_of_gguf(type_name):
    decoder, (count, size) = DECODERS[type_name], block_shape(type_name)
    data = np.random.default_rng(0).integers(0, 256, (300, size), np.uint8)
    block, found = ArrayBlock(data), np.empty((len(data), count), np.float32)

    with np.errstate(all="ignore"):
        for four in np.arange(count).reshape(-1, 4):
            quad, g = decoder.code(block, four), four[0] // decoder.group
            codes = np.float32([(quad.word >> 8 * lane & 255) + quad.bias for lane in range(4)])
            offset = decoder.offset(block, g)
            found[:, four] = (
                codes * np.float32(decoder.scale(block, g)) + np.float32(0 if offset is None else offset)
            ).T
        expected = gguf.dequantize(data, gguf.GGMLQuantizationType[type_name])

    finite = np.isfinite(expected).all(1)
    assert finite.mean() > 0.7
    np.testing.assert_array_equal(found[finite], expected[finite])
