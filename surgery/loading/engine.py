"""The engine's rules: which files it runs, and what it assumes about them."""

from dataclasses import dataclass

from surgery.anatomy import Anatomy
from surgery.anatomy.families import FAMILIES
from surgery.loading import llama_cpp, vocabulary
from surgery.loading.constants import Constants
from surgery.loading.keys import Refusal
from surgery.loading.limits import MAX_COLUMNS, MAX_HEAD_SIZE, MAX_HEADS_PER_KV, TENSOR_TYPES
from surgery.loading.reading import read
from surgery.loading.tensors import EMBEDDING_HEADS, Shape
from surgery.loading.verdict import YES, Verdict, no
from surgery.model_file.unsupported import unsupported_type


@dataclass(frozen=True)
class Admission:
    constants: Constants
    shapes: dict[str, Shape]  # of every tensor that must be applied, by its full name
    assumptions: tuple[str, ...]  # clauses that follow the file's name


def check_architecture(name: str) -> None:
    if name not in FAMILIES:
        raise Refusal(
            f"its architecture, {name or 'unnamed'}, is not supported. The engine runs {', '.join(sorted(FAMILIES))}"
        )


def admit(anatomy: Anatomy) -> Admission:
    """All that the engine needs to know of a header, or a Refusal."""
    check_architecture(anatomy.architecture)
    _check_mathematics(anatomy)
    reading = read(anatomy)
    _check_limits(anatomy, reading.shapes)
    keys = reading.keys
    keys.note_the_rest()
    if keys.get("pooling_type", 0) or any(name.startswith(EMBEDDING_HEADS) for name in anatomy.tensors):
        keys.assume("is made for embedding or ranking; only its next-token logits are run, not its pooled output")
    if (tokens := vocabulary.token_count(anatomy)) > anatomy.vocabulary_size:
        keys.assume(f"lists {tokens:,} tokens but embeds {anatomy.vocabulary_size:,}, so the rest are dropped")
    for difference in llama_cpp.changed_since_tested_build(anatomy):
        keys.assume(f"is run as later builds of llama.cpp run it: {difference}")
    return Admission(reading.constants, reading.shapes, tuple(keys.assumptions))


def judge(anatomy: Anatomy) -> Verdict:
    if anatomy.architecture not in FAMILIES:
        return no(f"it does not know the architecture {anatomy.architecture}")
    try:
        admit(anatomy)
    except Refusal as refusal:
        return no(str(refusal))
    if defect := vocabulary.defect(anatomy):
        return no(defect)
    if part := vocabulary.unfamiliar(anatomy):
        return no(f"it runs on token ids, but not on text, since it does not have {part}")
    return YES


def _check_mathematics(anatomy: Anatomy) -> None:
    """What llama.cpp applies in any architecture, and the engine has no operations for."""
    prefix = anatomy.architecture
    if anatomy.get(f"{prefix}.attention.causal") is False:
        raise Refusal(f"{prefix}.attention.causal is false, so it is an encoder and predicts no next token")
    if llama_cpp.HADAMARD in anatomy.fields:
        raise Refusal(f"{llama_cpp.HADAMARD} says that its weights are stored rotated, which is not supported")


def _check_limits(anatomy: Anatomy, shapes: dict[str, Shape]) -> None:
    for name, shape in shapes.items():
        if (kind := anatomy.tensors[name].type).name not in TENSOR_TYPES:
            raise Refusal(f"{name} has {unsupported_type(kind)}")
        if shape[-1] > MAX_COLUMNS:
            raise Refusal(f"{name} has rows of {shape[-1]:,} values, and the limit is {MAX_COLUMNS:,}")
    for mixer in filter(None, (block.recurrence for block in anatomy.blocks)):
        if mixer.key_size > MAX_HEAD_SIZE:
            raise Refusal(f"its {mixer.kind} has keys of {mixer.key_size:,}, and the limit is {MAX_HEAD_SIZE:,}")
    for block in (block for block in anatomy.trunk if block.attends):
        if block.heads > MAX_HEADS_PER_KV * anatomy.blocks[block.kv_owner].kv_heads:
            raise Refusal(f"block {block.index} has {block.heads} heads, and a KV head serves up to {MAX_HEADS_PER_KV}")
        if (
            block.value_size != block.head_size and not anatomy.family.latent_attention
        ) or block.head_size > MAX_HEAD_SIZE:
            raise Refusal(
                f"block {block.index} has keys of {block.head_size} and values of {block.value_size}; they must be of "
                f"one size, up to {MAX_HEAD_SIZE}"
            )
