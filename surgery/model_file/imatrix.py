"""llama.cpp's importance matrix: a GGUF that holds, for each matrix of a model, the sums of its squared inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from surgery.model_file.file import ModelFile
from surgery.support.errors import SurgeryError

# Keys of our own, which llama.cpp passes over.
FINGERPRINT_KEY = "gguf-surgery.corpus.fingerprint"
SUMMARY_KEY = "gguf-surgery.summary"


@dataclass(eq=False)
class Importance:
    """Of one weight tensor. A plain matrix counts as one expert."""

    sums: np.ndarray  # [experts, columns]
    counts: np.ndarray  # [experts]: the rows that went into the sums


def is_imatrix(path: Path) -> bool:
    try:
        return path.is_file() and ModelFile.open(path).get("general.type") == "imatrix"
    except SurgeryError:
        return False


def write_imatrix(
    path: Path, tensors: Mapping[str, Importance], datasets: list[str], chunks: int, chunk_size: int, **strings: str
) -> None:
    """`tensors` is by the weight's full name, and `strings` are further keys."""
    writer = gguf.GGUFWriter(path, arch="")  # which then writes no architecture
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", datasets)
    writer.add_uint32("imatrix.chunk_count", chunks)
    writer.add_uint32("imatrix.chunk_size", chunk_size)
    for key, text in strings.items():
        writer.add_string(key, text)
    for name, importance in sorted(tensors.items()):
        for suffix, values in (("in_sum2", importance.sums), ("counts", importance.counts[:, None])):
            writer.add_tensor(f"{name}.{suffix}", (values[0] if len(values) == 1 else values).astype(np.float32))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
