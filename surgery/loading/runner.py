"""What xyntetik-runner accepts, from its source. It has not been run, so the best that is said of it is "untested"."""

from collections.abc import Iterator

from surgery.anatomy import Anatomy
from surgery.loading import vocabulary
from surgery.loading.limits import TENSOR_TYPES
from surgery.loading.tensors import OTHER_MODALITIES
from surgery.loading.verdict import Verdict, no

_HYBRIDS = ("qwen35", "qwen4exp", "granitehybrid", "nemotron_h", "nemotron_h_moe")
_ARCHITECTURES = (
    *("llama", "mistral", "smollm", "stablelm", "qwen2", "qwen3", "qwen3moe", "gemma3", "gemma4", "phi3", "gpt-oss"),
    *("apertus", "afmoe", "muse-glimmer", "granite", *_HYBRIDS),
)
_TYPES = TENSOR_TYPES - {"TQ1_0", "TQ2_0"}


def judge(anatomy: Anatomy) -> Verdict:
    if reason := next(_objections(anatomy), None):
        return no(reason)
    return Verdict("untested", "versions that have --remove-sublayer read this declaration" if anatomy.absent else "")


def _objections(anatomy: Anatomy) -> Iterator[str]:
    architecture, blocks = anatomy.architecture, anatomy.blocks
    if architecture not in _ARCHITECTURES:
        yield f"it does not know the {architecture} architecture"
    for name, tensor in anatomy.tensors.items():
        if tensor.type.name not in _TYPES and not name.startswith(OTHER_MODALITIES):
            yield f"it does not have the tensor type {tensor.type.name}"
    if vocabulary.token_count(anatomy) > anatomy.vocabulary_size:
        yield "it wants a row of token_embd.weight for every token"
    if defect := vocabulary.defect(anatomy):
        yield defect
    if architecture in _HYBRIDS:
        if anatomy.absent:
            yield "it refuses cuts in a hybrid"
        return
    if f"{architecture}.ssm.conv_kernel" in anatomy.fields:
        yield f"it takes any file with {architecture}.ssm.conv_kernel for a hybrid that it does not know"
    if any(block.is_linear for block in blocks):
        yield "it refuses linear blocks"
    if anatomy.absent:
        yield from _to_the_cuts(anatomy)
    if len({block.heads for block in blocks} - {0}) > 1:
        yield "it refuses unequal head counts"
    if not anatomy.family.per_block_shapes and len({block.kv_heads for block in blocks} - {0}) > 1:
        yield "it refuses unequal KV head counts"
    if anatomy.family.dense_beside_experts and anatomy.experts and "ffn_gate_up_exps.weight" not in blocks[0].tensors:
        yield "it runs Gemma 4's experts only if block 0 has ffn_gate_up_exps"


def _to_the_cuts(anatomy: Anatomy) -> Iterator[str]:
    blocks = anatomy.blocks
    if anatomy.per_layer_width or any(block.kv_donor is not None for block in blocks):
        yield "it refuses declared cuts in a model with per-layer embeddings or shared KV"
    if anatomy.family.fused_qkv:
        yield f"it refuses declared cuts in {anatomy.architecture}, whose tensors are fused"
    if anatomy.experts and not all(block.has_mlp for block in blocks):
        yield "it refuses the cut of an MLP in a model with experts"
    for block in blocks:
        if block.is_empty:
            yield f"it wants the norms of block {block.index}; cut attn:{block.index},mlp:{block.index} instead"
    if not any(block.has_attention for block in blocks) or not any(block.has_mlp for block in blocks):
        yield "it wants at least one attention and one MLP"
