"""Other types for tensors: which may have one, what that does to a draft, and how llama-quantize is told the same."""

import math
import re
from collections import Counter
from collections.abc import Iterable

from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFValueType,
    LlamaFileType,
    quant_shape_to_byte_shape,
)

from surgery.anatomy import Anatomy
from surgery.model_file.header import Field, TensorInfo
from surgery.plan.draft import Draft
from surgery.plan.edits import Requantise
from surgery.plan.pieces import Encoded, Piece
from surgery.support.errors import SurgeryError

# Parts of names. Runtimes apply the first kind element by element, in float32 only.
_NOT_MULTIPLIED = (
    *("_norm.weight", "ssm_conv1d", "shortconv.conv."),
    *("engram_gate.", "ffn_gate_tid2eid.", "time_mix_first.", "time_mix_lerp"),
)
# llama-quantize leaves these too as they are: they are small, and most steer all that follows.
_LEFT_ALONE = (
    *("ffn_gate_inp.weight", "per_layer_model_proj", "position_embd", "token_types", "attn_rel_b.", "altup", "laurel"),
    *("indexer.k_proj.", "indexer.q_proj.", "time_mix_decay_w", ".rel_pos", ".patch_embd", ".patch_merger"),
    *("sam.pos_embd", "sam.neck.", "sam.net_", "a.rvq.codebook", "mm.a.code_embd"),
    *(f"time_mix_{letter}{number}." for letter in "wvag" for number in range(3)),
)
# Where a file type is not named after its tensor type, the one that llama.cpp guesses for a file without the key.
_FILE_TYPES = {
    "F32": "ALL_F32",
    "Q3_K": "MOSTLY_Q3_K_M",
    "Q4_K": "MOSTLY_Q4_K_M",
    "Q5_K": "MOSTLY_Q5_K_M",
    "MXFP4": "MOSTLY_MXFP4_MOE",
}


def requantisable(anatomy: Anatomy) -> list[TensorInfo]:
    """The tensors that llama-quantize would give another type, in the file's order."""
    return [tensor for tensor in anatomy.tensors.values() if _is_quantised_by_llama_cpp(tensor)]


def _is_quantised_by_llama_cpp(tensor: TensorInfo) -> bool:
    return _is_matrix(tensor) and not any(part in tensor.name for part in _LEFT_ALONE)


def _is_matrix(tensor: TensorInfo) -> bool:
    has_rows = math.prod(tensor.shape[:-1]) > 1
    return has_rows and tensor.name.endswith(".weight") and not any(part in tensor.name for part in _NOT_MULTIPLIED)


def takes_new_values(tensor: TensorInfo) -> bool:
    """In its own type, at least. A norm does, and the one row that gates a shared expert."""
    return _is_matrix(tensor) or "_norm" in tensor.name or tensor.name.endswith("ffn_gate_inp_shexp.weight")


def packed_shape(tensor: TensorInfo, type_name: str) -> tuple[int, ...]:
    return tuple(quant_shape_to_byte_shape(tensor.shape, GGMLQuantizationType[type_name]))


def check_requantise(anatomy: Anatomy, edit: Requantise) -> TensorInfo:
    """Refuse a type that a tensor cannot have even in memory. Returns the tensor as it will be."""
    if (old := anatomy.tensors.get(edit.tensor)) is None:
        raise SurgeryError(
            f"cannot requantise {edit.tensor}: the model has no such tensor. Give a full name, such as "
            "blk.3.ffn_down.weight."
        )
    if not (_is_matrix(old) or (edit.type == old.type and takes_new_values(old))):
        raise SurgeryError(
            f"cannot requantise {old.name}: it is not a matrix that the model multiplies by. Vectors, norms and "
            "convolution kernels keep their type."
        )
    group = GGML_QUANT_SIZES[edit.type][0]
    if old.shape[-1] % group:
        raise SurgeryError(
            f"cannot requantise {old.name}: {edit.type_name} stores groups of {group} weights, and its rows hold "
            f"{old.shape[-1]:,}. Choose a type whose groups divide that."
        )
    wanted = packed_shape(old, edit.type_name)
    if edit.packed is not None and edit.packed.shape != wanted:
        raise SurgeryError(
            f"the new bytes of {old.name} have the shape {list(edit.packed.shape)}; as {edit.type_name} it must be "
            f"{list(wanted)}."
        )
    return TensorInfo.of(old.name, edit.type, old.shape)


def requantise(draft: Draft, edits: Iterable[Requantise]) -> None:
    """Before any other edit, which may then slice, drop, zero or renumber the tensor in its new type."""
    for edit in edits:
        draft.pieces[edit.tensor] = Encoded(check_requantise(draft.anatomy, edit), edit.tensor, edit)


def label_types(draft: Draft) -> None:
    """Name the file after the type that holds most weights. Runtimes show that name, and compute nothing from it."""
    weights = Counter[str]()
    for piece in draft.pieces.values():
        weights[piece.info.type.name] += math.prod(piece.info.shape)
    names = (_FILE_TYPES.get(name, f"MOSTLY_{name}") for name, _ in weights.most_common())
    file_type = next((LlamaFileType[name] for name in names if name in LlamaFileType.__members__), None)
    draft.fields["general.quantization_version"] = Field.number(GGUFValueType.UINT32, GGML_QUANT_VERSION)
    if file_type is not None:
        draft.fields["general.file_type"] = Field.number(GGUFValueType.UINT32, file_type)


def tensor_type_file(pieces: Iterable[Piece]) -> str:
    """The text for `llama-quantize --tensor-type-file FILE IN OUT Q8_0`, where IN has the child's blocks and experts.

    Every matrix is listed, so that none is left to the base type. A pattern matches anywhere unless it is anchored.
    """
    tensors = (piece.info for piece in pieces if _is_quantised_by_llama_cpp(piece.info))
    return "".join(f"^{re.escape(tensor.name)}$={tensor.type.name}\n" for tensor in tensors)
