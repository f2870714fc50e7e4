"""What a model's bytes show without being decoded: holes that a download left, zeroed tensors, and copies."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from surgery.model_file.file import ModelFile, TensorInfo

_SAMPLES = 1 << 14  # in a whole file, so a MiB apart at 17 GB
_SAMPLE_BYTES = 64
_SHORTEST_HOLE = 512
_EDGES_EXAMINED = 8  # in one tensor
_CHUNK_BYTES = 1 << 20
_TABLES = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")  # unused tokens' rows may be zeros


def is_zeros(file: ModelFile, name: str) -> bool:
    data = file.data(name)
    return not data[:_SAMPLE_BYTES].any() and not any(chunk.any() for chunk in _chunks(data))


def same_tensors(first: ModelFile, second: ModelFile) -> bool:
    """Whatever their keys and their order. Only files whose tensors all begin alike are read further."""
    if first.tensors != second.tensors:
        return False

    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((first.data(name), second.data(name)) for name in first.tensors)

    return all(np.array_equal(a[:_SAMPLE_BYTES], b[:_SAMPLE_BYTES]) for a, b in pairs()) and all(
        all(map(np.array_equal, _chunks(a), _chunks(b))) for a, b in pairs()
    )


def find_hole(file: ModelFile) -> str | None:
    """The first tensor with zeros that no training, padding or cut leaves, going by samples of the file.

    Those leave whole matrices, experts, rows or columns of zeros. A missing part of a download covers a norm, or starts
    or ends in the middle of a row, or takes the end of the last tensor.
    """
    stride = max(_SHORTEST_HOLE // 2, file.size // _SAMPLES)
    tensors = sorted((t for t in file.tensors.values() if t.nbytes), key=lambda tensor: file.place(tensor.name))
    last = {file.place(tensor.name)[0]: tensor for tensor in tensors}.values()  # of each shard
    for tensor in tensors:
        data, row = file.data(tensor.name), tensor.nbytes // max(1, int(np.prod(tensor.shape[:-1])))
        is_vital = tensor.name in _TABLES or tensor.name.endswith("_norm.weight")
        if is_vital and not tensor.name.startswith(("v.", "a.", "mm.")) and is_zeros(file, tensor.name):
            return tensor.name
        if _breaks_off(data, row, stride) or _breaks_off(data[::-1], row, stride):
            return tensor.name
        is_plain_matrix = len(tensor.shape) == 2 and tensor.name not in _TABLES
        if is_plain_matrix and tensor in last and _lacks_its_end(tensor, data):
            return tensor.name
    return None


def _breaks_off(data: np.ndarray, row: int, stride: int) -> bool:
    """Whether dense bytes give way, inside a row, to more zeros than a row holds."""
    if len(data) < _SHORTEST_HOLE:
        return False
    starts = np.append(np.arange(0, len(data) - _SAMPLE_BYTES, stride), len(data) - _SAMPLE_BYTES)
    live = np.lib.stride_tricks.sliding_window_view(data, _SAMPLE_BYTES)[starts].any(1)
    for index in islice(np.flatnonzero(live[:-1] & ~live[1:]), _EDGES_EXAMINED):
        edge = starts[index] + np.flatnonzero(data[starts[index] : starts[index + 1]])[-1] + 1
        after, before = data[edge : edge + max(row, _SHORTEST_HOLE)], data[max(0, edge - _SAMPLE_BYTES) : edge]
        inside_a_row = -edge % row >= _SAMPLE_BYTES // 4  # the last few bytes of a row may be zero by chance
        if inside_a_row and len(after) >= row and not after.any() and np.count_nonzero(before) > len(before) * 3 // 4:
            return True
    return False


def _lacks_its_end(tensor: TensorInfo, data: np.ndarray) -> bool:
    """Padding to a round width takes far less than an eighth."""
    return bool(data[:_SAMPLE_BYTES].any()) and not any(chunk.any() for chunk in _chunks(data[-tensor.nbytes // 8 :]))


def _chunks(data: np.ndarray) -> Iterator[np.ndarray]:
    return (data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES))
