"""GPTQ on some rows of a matrix, a panel of columns at a time. It gives codes and scales, which `pack` then stores."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from engine.cpu.simd.target import LANES
from engine.encoding import ggml
from engine.encoding.feedback import Feedback
from engine.encoding.floats import FLOATS, encode_floats
from engine.encoding.grids import GRIDS, Grid, Rounded
from engine.encoding.lanes import RUN, PanelWork, account, read_only
from engine.encoding.lattice_rounding import round_to_lattice
from engine.encoding.lattices import LATTICES, Lattice
from engine.encoding.rounding import round_to_grid

TRIES = 48  # of scales, for each group of a grid. A lattice's tries cost more, so it makes fewer in proportion.
_QUANTISED: dict[str, Grid | Lattice] = {**GRIDS, **LATTICES}


class Prepacked(NamedTuple):
    """Rows of floats, which have no codes or scales."""

    data: np.ndarray  # uint8 [rows, row bytes]


def round_rows(
    values: np.ndarray, type_name: str, feedback: Feedback, tries: int = TRIES
) -> tuple[Rounded | Prepacked, np.ndarray]:
    """float32 [rows, columns] as that type can hold them, and the squared error of each row's products."""
    if type_name in FLOATS:
        return _round_to_floats(values, type_name, feedback)
    kind, (rows, columns) = _QUANTISED[type_name], values.shape
    block = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]][0]
    assert columns % block == 0
    assert (feedback.order.reshape(-1, RUN) // RUN == feedback.order[::RUN, None] // RUN).all(), "a run was parted"
    scales, minimums = np.zeros((2, rows, columns // kind.group), np.int8)
    d, m = np.zeros((2, rows, columns // block), np.float32)  # numba has no float16
    out = Rounded(np.empty((rows, columns), np.uint8), scales, minimums, d, m)

    def round_panel(work: PanelWork) -> None:
        if isinstance(kind, Lattice):
            round_to_lattice(work, kind, tries, out)
        else:
            round_to_grid(work, kind, tries, out)

    losses = _by_panels(values, feedback, round_panel)
    return out._replace(d=d.astype("<f2"), m=m.astype("<f2")), losses


def pack(rounded: Rounded | Prepacked, type_name: str) -> np.ndarray:
    """uint8 [rows, row bytes]."""
    if isinstance(rounded, Prepacked):
        return rounded.data
    by_block = Rounded(*(np.ascontiguousarray(field).view(np.uint8).reshape(rounded.d.size, -1) for field in rounded))
    return np.hstack(_QUANTISED[type_name].pack(by_block)).reshape(len(rounded.d), -1)


def encode_plainly(values: np.ndarray, type_name: str, importance: np.ndarray | None) -> np.ndarray:
    """With no error feedback, and so with llama-quantize's bytes."""
    return encode_floats(values, type_name) if type_name in FLOATS else ggml.encode(values, type_name, importance)


def _by_panels(values: np.ndarray, feedback: Feedback, round_panel: Callable[[PanelWork], None]) -> np.ndarray:
    """Returns the squared error of each row's products."""
    (count, columns), values = values.shape, read_only(values, np.float32)
    assert len(feedback.order) == columns
    rows = -(-count // LANES) * LANES
    errors, losses = np.zeros((columns, rows), np.float32), np.zeros(rows, np.float32)
    for panel in feedback.panels():
        part = panel.columns
        np.matmul(panel.earlier.T, errors[: part.start], out=errors[part])
        places, within = read_only(feedback.order[part], np.int32), read_only(panel.within, np.float32)
        round_panel(PanelWork(values, places, within, errors[part], losses))
    return losses[:count]


def _round_to_floats(values: np.ndarray, type_name: str, feedback: Feedback) -> tuple[Prepacked, np.ndarray]:
    """Errors are fed back between panels only."""
    floats = np.empty(values.shape, FLOATS[type_name])

    def round_panel(work: PanelWork) -> None:
        targets = work.errors.copy()
        targets[:, : len(values)] += values[:, work.places].T
        rounded = encode_floats(targets, type_name).view(floats.dtype)
        floats[:, work.places] = rounded[:, : len(values)].T
        account(work, rounded.astype(np.float32))

    losses = _by_panels(values, feedback, round_panel)
    return Prepacked(floats.view(np.uint8)), losses
