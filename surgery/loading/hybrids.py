"""The keys of recurrent mixers and of multi-token-prediction heads, and what llama.cpp asks of them."""

from collections.abc import Iterator

from surgery.anatomy import Anatomy, BlockSpec
from surgery.anatomy.recurrence import LISTED, PERIOD, GroupedDeltaNet, Mamba2
from surgery.anatomy.roles import Role
from surgery.loading.keys import Keys, Refusal

PREDICTORS = "nextn_predict_layers"
_TILED = "ssm.v_head_reordered"
# Ollama's converter adds these, which concern images alone.
_FOR_IMAGES = ("image_token_id", "vision_start_token_id", "vision_end_token_id", "mrope_sections", "rope.mrope_")
_NEWEST_FUSED = ("attn_qkv_gate.weight", "ssm_beta_alpha.weight")


def read_recurrence(keys: Keys) -> None:
    """The anatomy has their sizes."""
    family = keys.anatomy.family
    if not family.recurrence:
        return
    keys.read.update(family.recurrence.keys)
    if family.unpositioned:
        keys.pass_over("rope.")
    if family.recurs_by_number:
        keys.read |= {PERIOD, LISTED}
        keys.pass_over(*_FOR_IMAGES)
        is_tiled = family.recurrence is not GroupedDeltaNet
        if keys.get(_TILED, is_tiled) != is_tiled:
            raise Refusal(f"{keys.prefix}{_TILED} says that its value heads are not in this architecture's order")


def read_prediction(keys: Keys) -> None:
    """Such a head is left out of the forward pass, so the key and the tensors must agree on which blocks are heads."""
    blocks, count = keys.anatomy.blocks, keys.count(PREDICTORS, 0)
    if count >= len(blocks):
        raise Refusal(f"{keys.prefix}{PREDICTORS} is {count}, which leaves none of its {len(blocks)} blocks to run")
    for block in (block for block in blocks if block.is_prediction):
        if block.index < len(blocks) - count:
            name = block.tensors[block.named(Role.PREDICTION)[0]].name
            raise Refusal(f"it has {name:.80}, but {keys.prefix}{PREDICTORS} does not count that block")
        if block.tensors and not block.named(Role.PREDICTION):
            raise Refusal(f"{keys.prefix}{PREDICTORS} counts block {block.index}, which has no nextn tensors")


def llama_cpp_objections(anatomy: Anatomy, mended: bool) -> Iterator[str]:
    """If `mended`, Ollama has put what its own converter wrote into llama.cpp's layout."""
    family, architecture = anatomy.family, anatomy.architecture
    if not family.recurrence:
        return
    if not any(block.attends for block in anatomy.trunk):
        yield "it cannot run a model with no attention at all"
    if not any(block.recurrence for block in anatomy.trunk):
        yield f"it aborts on a {architecture} model with no {family.recurrence.kind} at all"
    for block in anatomy.trunk:
        if not (mixer := block.recurrence):
            continue
        for name in (name for name in _NEWEST_FUSED if name in block.tensors):
            yield f"builds up to 11549 have no place for blk.{block.index}.{name}, which the newest converter writes"
        if "ssm_dt" in block.tensors and not mended:
            yield f"it wants blk.{block.index}.ssm_dt under the name ssm_dt.bias"
        for tensor in (block.tensors[name] for name in mixer.constants(block.tensors)):
            if tensor.type.name != "F32":
                yield f"it cannot compute with {tensor.name} as {tensor.type.name}"
        if isinstance(mixer, Mamba2) and "ssm_conv1d.bias" not in block.tensors:
            yield f"it aborts without blk.{block.index}.ssm_conv1d.bias"
        if isinstance(mixer, GroupedDeltaNet) and (scales := _scales(block)):
            yield f"builds up to 11549 ignore {scales[0]}"
        if isinstance(mixer, Mamba2) and not family.lone_sublayers and mixer.inner != 2 * anatomy.width:
            yield f"it wants ssm.inner_size to be twice the width of {architecture}"
    if mended:
        return
    kv_heads = anatomy.get(f"{architecture}.attention.head_count_kv")
    if family.recurs_by_number and isinstance(kv_heads, list) and len(set(kv_heads)) > 1:
        yield f"it wants one head_count_kv for every block of {architecture}"


def _scales(block: BlockSpec) -> list[str]:
    return [block.tensors[name].name for name in block.named(Role.ATTENTION) if name.endswith(".scale")]
