"""Weights that were trained on a 4-bit grid and then stored as floats, as Gemma's QAT and Kimi's int4 are.

Q4_0 can hold them, but its usual encoder misses every block that does not reach the last level.
"""

import numpy as np

from engine.encoding.floats import nearest
from engine.encoding.grids import Rounded
from engine.encoding.lanes import kernel, read_only
from engine.encoding.rows import pack

_BLOCK, _MOST_STEPS = 32, 8  # the levels are -8 to 7, and a step may be negative
_RELATIVE = 1.01 * 2.0**-8  # BF16's rounding, which is coarser than F16's
_ABSOLUTE = 2.0**-25  # F16's, among its subnormals


def recover(values: np.ndarray) -> np.ndarray | None:
    """float32 [rows, columns] as Q4_0, uint8 [rows, row bytes], if every block is on such a grid.

    It stops at the first block that is not.
    """
    if values.shape[1] % _BLOCK or not values.size:
        return None
    blocks = read_only(values, np.float32).reshape(-1, _BLOCK)
    codes, steps = np.empty(blocks.shape, np.uint8), np.empty(len(blocks), np.float32)
    if not _find_grids(blocks, codes, steps):
        return None
    d = nearest(steps, "F16")
    # A step that is too small for float16 does no harm beside larger ones, as in an embedding's unused rows.
    if np.abs(d - steps).max() > _RELATIVE * np.abs(steps).max():
        return None
    d = d.reshape(len(values), -1)
    unused = np.zeros(d.shape, np.int8)
    return pack(Rounded(codes.reshape(values.shape), unused, unused, d, np.zeros_like(d)), "Q4_0")


@kernel()
def _find_grids(blocks: np.ndarray, codes: np.ndarray, steps: np.ndarray) -> bool:
    """Suppose that a block's largest weight is 1 to 8 steps, and take the first count that explains all its weights."""
    for b in range(len(blocks)):
        peak = 0.0
        for value in blocks[b]:
            if not np.isfinite(value):
                return False
            if abs(value) > abs(peak):
                peak = value
        for count in range(1, _MOST_STEPS + 1):
            inverse = -count / peak if peak else 0.0
            least, most, along, energy = 0.0, np.inf, 0.0, 0.0  # the sizes of step that the weights allow so far
            for i in range(_BLOCK):
                value = blocks[b, i]
                level, slack = np.rint(value * inverse), _RELATIVE * abs(value) + _ABSOLUTE
                if level:
                    least = max(least, (abs(value) - slack) / abs(level))
                    most = min(most, (abs(value) + slack) / abs(level))
                if least > most or level == _MOST_STEPS or (not level and abs(value) > slack):
                    break
                codes[b, i] = level + _MOST_STEPS
                along, energy = along + level * value, energy + level * level
            else:
                steps[b] = along / energy if energy else 0.0
                break
        else:
            return False
    return True
