"""Sparse projectors with the widths of published ones and two blocks, which llama.cpp loads beside a made-up model."""

from pathlib import Path

from testkit.sparse import sparse_model

# By llama.cpp's name for each: the side of an image and of a patch, the width, the MLP's width and the heads.
PROJECTORS = {
    "gemma3": (896, 14, 1152, 4304, 16),
    "gemma4v": (224, 16, 1152, 4304, 16),
    "pixtral": (1540, 14, 1024, 4096, 16),
    "qwen3vl_merger": (768, 16, 1152, 4304, 16),
}
_BLOCKS = 2


class _Listed:
    """As much of a `Blueprint` as `sparse_model` asks of one whose tensors are all listed."""

    def __init__(self, keys: dict[str, object]) -> None:
        self.header, self.shapes = (lambda: keys), dict


def sparse_projector(path: Path, kind: str, text_width: int) -> Path:
    image, patch, width, hidden, heads = PROJECTORS[kind]
    vision = {"image_size": image, "patch_size": patch, "embedding_length": width, "feed_forward_length": hidden}
    vision |= {"block_count": _BLOCKS, "attention.head_count": heads, "attention.layer_norm_epsilon": 1e-6}
    vision |= {"projection_dim": text_width, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    if kind in ("pixtral", "qwen3vl_merger"):
        vision["spatial_merge_size"] = 2
    keys = {"general.architecture": "clip", "clip.projector_type": kind, "clip.has_vision_encoder": True}
    keys |= {f"clip.vision.{key}": value for key, value in vision.items()}
    shapes = {"v.patch_embd.weight": (width, 3, patch, patch)} | _own_shapes(kind, text_width)
    for block in range(_BLOCKS):
        shapes |= {f"v.blk.{block}.{name}": shape for name, shape in _block_shapes(kind).items()}
    listed = {name: ("F16" if _is_matrix(name, shape) else "F32", shape) for name, shape in shapes.items()}
    return sparse_model(path, _Listed(keys), listed=listed)


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and "position" not in name


def _block_shapes(kind: str) -> dict[str, tuple[int, ...]]:
    _, _, width, hidden, _ = PROJECTORS[kind]
    shapes = {"ln1.weight": (width,), "ln2.weight": (width,), "attn_out.weight": (width, width)}
    shapes |= {"ffn_up.weight": (hidden, width), "ffn_down.weight": (width, hidden)}
    if kind in ("gemma4v", "pixtral"):
        shapes["ffn_gate.weight"] = (hidden, width)
    if kind == "qwen3vl_merger":
        return shapes | {"attn_qkv.weight": (3 * width, width), "attn_qkv.bias": (3 * width,)}
    return shapes | {f"attn_{part}.weight": (width, width) for part in "qkv"}


def _own_shapes(kind: str, text: int) -> dict[str, tuple[int, ...]]:
    image, patch, width, _, _ = PROJECTORS[kind]
    positions = {"v.position_embd.weight": ((image // patch) ** 2, width)}
    if kind == "gemma3":
        return positions | {"mm.input_projection.weight": (width, text), "mm.soft_emb_norm.weight": (width,)}
    if kind == "gemma4v":
        return {"v.position_embd.weight": (2, 1024, width), "mm.input_projection.weight": (text, width)}
    if kind == "pixtral":
        merger = {"mm.input_norm.weight": (width,), "mm.patch_merger.weight": (width, 4 * width)}
        return merger | {"mm.1.weight": (text, width), "mm.2.weight": (text, text), "v.token_embd.img_break": (text,)}
    patches = {"v.patch_embd.weight.1": (width, 3, patch, patch), "v.patch_embd.bias": (width,)}
    first = {"mm.0.weight": (4 * width, 4 * width), "mm.0.bias": (4 * width,)}
    return positions | patches | first | {"mm.2.weight": (text, 4 * width), "mm.2.bias": (text,)}
