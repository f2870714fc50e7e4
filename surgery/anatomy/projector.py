"""What a projector (an `mmproj` file) adds to llama-server's memory, from its header."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from surgery.anatomy.graph import FLOAT32
from surgery.anatomy.kv import MICRO_BATCH
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError


class _AnySize(NamedTuple):
    """A projector that encodes an image at its own size. The others work on tiles of one size."""

    merge: int  # the usual side of the square of patches that make one token
    tokens: int  # the most that an image gets; llama.cpp warns that Qwen's lose accuracy below 1,024
    warm_up: int = 0  # the tokens for which older builds reserve, whatever the limit


_QWEN_LIKE = ("qwen2vl_merger", "qwen2.5vl_merger", "qwen2.5o", "qwen3vl_merger", "glm4v", "kimik25")
_ANY_SIZE = {
    **dict.fromkeys(_QWEN_LIKE, _AnySize(2, 1024, 46 * 46)),
    **dict.fromkeys(["gemma4v", "gemma4uv"], _AnySize(3, MICRO_BATCH)),
    "kimivl": _AnySize(2, 1024),
    "pixtral": _AnySize(1, 1024),
    "lfm2": _AnySize(2, 256),
}
_IN_ONE_BATCH = ("gemma3", "gemma4v", "gemma4uv")  # an image's tokens all attend to each other
_AUDIO_FRAMES = 3000  # thirty seconds, which are encoded at a time
_STREAMS = 5  # copies of the stream that are alive, or that leave gaps, beside an MLP's hidden values
_PIXEL_BYTES = 2 * 3 * FLOAT32  # three colours, as given and laid out in patches


@dataclass(frozen=True)
class Projector:
    name: str
    weights: int
    buffers: int  # an upper bound, for one image and one stretch of sound at a time
    image_tokens: int | None  # for --image-max-tokens, if the buffers would grow with the image
    needs_whole_batch: bool  # an image must fit in one micro-batch

    @classmethod
    def of(cls, file: ModelFile) -> "Projector":
        if not (file.get("clip.has_vision_encoder") or file.get("clip.has_audio_encoder")):
            raise SurgeryError(f"{file.path} is not a projector. Give --mmproj the model's mmproj file.")
        kind = str(file.get("clip.vision.projector_type") or file.get("clip.projector_type"))
        # Some graphs copy a matrix, and a build with BLAS expands one.
        buffers = FLOAT32 * max((math.prod(tensor.shape) for tensor in file.tensors.values()), default=0)
        if file.get("clip.has_vision_encoder"):
            buffers += _image_bytes(file, kind)
        if file.get("clip.has_audio_encoder"):
            buffers += _encoder_bytes(file, "audio", _AUDIO_FRAMES, _AUDIO_FRAMES)
        tokens = _ANY_SIZE[kind].tokens if kind in _ANY_SIZE else None
        return cls(file.path.name, file.size, buffers, tokens, kind in _IN_ONE_BATCH)


def check_belongs(file: ModelFile, model: str, width: int) -> None:
    """Its last matrix gives vectors of the model's width. Each kind has its own name for that matrix."""
    if not any(width in tensor.shape for tensor in file.tensors.values()):
        raise SurgeryError(
            f"{file.path.name} is not the projector of {model}: nothing in it has that model's width of {width:,}."
        )


def _image_bytes(file: ModelFile, kind: str) -> int:
    side, usual = _whole(file, "vision.patch_size"), _ANY_SIZE.get(kind, _AnySize(1, 0))
    merge = _whole(file, "vision.spatial_merge_size", _whole(file, "vision.projector.scale_factor", usual.merge))
    if kind in _ANY_SIZE:
        patches = max(usual.tokens, usual.warm_up) * merge**2
    else:
        patches = (_whole(file, "vision.image_size") // max(1, side)) ** 2 + 1
    masks = 6 * patches**2 if "clip.vision.n_wa_pattern" in file else 0  # of its windows, in float32 and float16
    return (
        _encoder_bytes(file, "vision", patches, patches // max(1, merge**2)) + _PIXEL_BYTES * patches * side**2 + masks
    )


def _encoder_bytes(file: ModelFile, sense: str, positions: int, tokens: int) -> int:
    """Qwen's "deepstack" projects some blocks' results too, and joins them all."""
    width, hidden = _whole(file, f"{sense}.embedding_length"), _whole(file, f"{sense}.feed_forward_length")
    is_gated = f"{sense[0]}.blk.0.ffn_gate.weight" in file.tensors
    stacked = sum(name.startswith("v.deepstack.") and name.endswith(".fc1.weight") for name in file.tensors)
    projected = 2 * (1 + stacked) * tokens * _whole(file, f"{sense}.projection_dim")
    return FLOAT32 * (positions * (_STREAMS * width + (3 if is_gated else 1) * hidden) + projected)


def _whole(file: ModelFile, key: str, default: int | None = None) -> int:
    value = file.get(f"clip.{key}", default)
    if type(value) is not int or value < 0:
        raise SurgeryError(f"the projector {file.path} has no whole number in clip.{key}. Download it again.")
    return value
