"""What a fit must know of its parent before any work: who runs it, whether it is the original, and if it is sound."""

import math
import re
from functools import partial

import gguf
import numpy as np

from ablation.fit.calibration import tensors_of
from ablation.study.models import is_stock
from engine.encoding.floats import FLOATS
from engine.encoding.workers import runs, workers
from engine.network import Network
from engine.tensor_types import is_quantised
from surgery.anatomy import Anatomy
from surgery.loading import llama_cpp
from surgery.model_file import ModelFile
from surgery.plan.requantising import requantisable
from surgery.support.console import progress
from surgery.support.errors import SurgeryError

_PUBLISHED_AS = ("MXFP4", "NVFP4")  # converters repack these from the checkpoint without loss
_CHUNK_WEIGHTS = 1 << 20
# Not `general.base_model`, which names the model that this one was tuned from.
_SOURCE_KEYS = ("general.source.repo_url", "general.source.huggingface.repository", "general.source.url")
_REPOSITORY = re.compile(r"(?:https://huggingface\.co/)?([\w.-]+/[\w.-]+)/?", re.ASCII)


def check_is_stock(name: str, child: Anatomy) -> None:
    """`child` has the parent's structure, in the stock form."""
    if not is_stock(child):
        raise SurgeryError(
            f"llama.cpp would not run a fit of {name}: {llama_cpp.judge(child).note}. Fit a file that it runs; "
            "`surgery inspect` says which do."
        )


def used_tensors(network: Network) -> set[str]:
    """The matrices that text runs through."""
    return {name for part in (network.embedding, *network.sublayers) for name in tensors_of(part)}


def is_requantised(network: Network) -> bool:
    types = {network.file.tensors[name].type.name for name in used_tensors(network)}
    return any(is_quantised(name) and name not in _PUBLISHED_AS for name in types)


def published_as(file: ModelFile) -> str | None:
    """The owner/repo of the model that its header says it was converted from."""
    found = (_REPOSITORY.fullmatch(str(file.get(key, ""))) for key in _SOURCE_KEYS)
    return next((match[1] for match in found if match), None)


def original_of(file: ModelFile) -> str:
    """What to download in place of a quantised file."""
    if repository := published_as(file):
        return f"hf:{repository}, or its F16 or BF16 GGUF"
    name = str(file.get("general.name") or file.stem)[:80]
    return f"the F16 or BF16 GGUF of {name}, or its safetensors as hf:OWNER/REPO"


def largest_weights(network: Network) -> dict[str, float]:
    """By tensor. One that is not finite is refused: in a row that the text never reads, no proof would see it."""
    file, tensors, largest = network.file, requantisable(network.anatomy), {}
    with workers() as each, progress(f"Checking {file.path.name}", sum(t.nbytes for t in tensors)) as advance:
        for tensor in tensors:
            rows = file.data(tensor.name).reshape(math.prod(tensor.shape[:-1]), -1)
            chunks = (rows[part] for part in runs(len(rows), max(1, _CHUNK_WEIGHTS // tensor.shape[-1])))
            peaks = np.concatenate(each(partial(_row_peaks, tensor.type), chunks))
            if not np.isfinite(peaks).all():
                file.check_unchanged()
                raise SurgeryError(
                    f"{file.path.name} holds a NaN or an infinity in row {np.isfinite(peaks).argmin():,} of "
                    f"{tensor.name}, so it is damaged. Download or convert it again; if it is F16, as BF16."
                )
            largest[tensor.name] = float(peaks.max())
            advance(tensor.nbytes)
    return largest


def _row_peaks(kind: gguf.GGMLQuantizationType, rows: np.ndarray) -> np.ndarray:
    if kind.name in FLOATS:  # without the sign their bits are in the order of their sizes, and a NaN's are the highest
        rows = (rows.view("<u2") & 0x7FFF).max(1, keepdims=True).view(np.uint8)
    with np.errstate(all="ignore"):
        return np.abs(gguf.dequantize(rows, kind)).max(1)
