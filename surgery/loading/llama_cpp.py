"""What llama.cpp accepts. Tests hold every rule here to its CPU build 9222, or to 11549 for a file that needs it."""

from collections.abc import Iterator

from gguf import GGUFValueType

from surgery.anatomy import Anatomy
from surgery.anatomy.families import UNKNOWN, Family
from surgery.anatomy.roles import Role, split_name, stem_of
from surgery.loading import builds, hybrids, latent, vocabulary
from surgery.loading.constants import XIELU
from surgery.loading.keys import Refusal
from surgery.loading.limits import TENSOR_TYPES
from surgery.loading.reading import Reading, read
from surgery.loading.rope import SECTIONS, left_over_pairs
from surgery.loading.tensors import OLLAMA_EXPERT_SCALES, OLLAMA_PREDICTION, OTHER_MODALITIES, ROPE_FACTORS
from surgery.loading.verdict import YES, Verdict, no

HADAMARD = "prism.hadamard.version"
DECLARED = "it does not read declared cuts; write --form stock for it"
_MAX_BLOCKS = 512
_MATRIX_TYPES = TENSOR_TYPES | {"Q1_0"}

# A tensor of one of these names, or with one of these endings, loads only in a family that has a place for it.
_RESTRICTED = {
    *("attn_qkv.weight", "ffn_gate_inp.weight", "ffn_gate_up_exps.weight", *ROPE_FACTORS, OLLAMA_EXPERT_SCALES),
    *("output.scale", "output.input_scale", "ffn_gate_up_exps.scale", "ffn_gate_up_exps.input_scale"),
    *("ssm_ba.scale", "shortconv.in_proj.scale", "shortconv.out_proj.scale"),
    *("cls.output.weight", "dense_2.weight", "dense_3.weight"),
}
_RESTRICTED_ENDINGS = (".bias", ".k_scale", ".v_scale")
_USUAL_PLACES = ("attn_q.bias", "attn_k.bias", "attn_v.bias", "attn_qkv.weight", "attn_qkv.bias")
_FLOAT_KEYS = """
    attention.layer_norm_rms_epsilon attention.layer_norm_epsilon attention.scale rope.freq_base rope.freq_base_swa
    rope.scaling.factor rope.scaling.attn_factor final_logit_softcapping embedding_scale residual_scale logit_scale
    expert_weights_scale attention.temperature_scale
"""
_COUNT_KEYS = """
    block_count context_length embedding_length expert_count expert_used_count attention.key_length
    attention.value_length rope.dimension_count rope.scaling.original_context_length full_attention_interval
    ssm.conv_kernel ssm.inner_size ssm.time_step_rank ssm.group_count ssm.state_size shortconv.l_cache
    expert_shared_count leading_dense_block_count attention.q_lora_rank attention.kv_lora_rank
"""
_PER_BLOCK_KEYS = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")


def judge(anatomy: Anatomy, *, in_ollama: bool = False) -> Verdict:
    """`in_ollama` allows for what Ollama mends in its own files before llama.cpp sees them."""
    if reason := next(_objections(anatomy, in_ollama), None):
        return no(reason)
    if anatomy.family is UNKNOWN:
        return Verdict("untested", "it should, if it runs other models of this architecture")
    if part := vocabulary.unfamiliar(anatomy):
        return Verdict("untested", f"it should, if it has {part}")
    if vocabulary.PRE_TOKENIZERS[name := vocabulary.pre_tokenizer(anatomy)] is None:
        return Verdict("untested", f"the pre-tokenizer {name!r} is newer than build {builds.NEWER_BUILD}")
    if need := max(builds.needs(anatomy), key=lambda need: (need.silent, need.build), default=None):
        outcome = "and gives wrong results without a warning" if need.silent else "and refuses the file"
        return Verdict("yes", f"from build {builds.oldest_build(anatomy)}; {need.reason}, {outcome}")
    return YES


def changed_since_tested_build(anatomy: Anatomy) -> Iterator[str]:
    """What build 9222 loads and then ignores, where later builds apply it."""
    yield from _ignored_scales(anatomy)
    yield from (need.reason for need in builds.needs(anatomy) if need.silent)


def _ignored_scales(anatomy: Anatomy) -> Iterator[str]:
    for block in anatomy.blocks:
        roles = [] if anatomy.family.llama_cpp.applies_mlp_scales else [Role.MLP]
        if block.is_linear:
            roles.append(Role.ATTENTION)
        if scales := [name for name in block.named(*roles) if name.endswith(".scale")]:
            yield f"build 9222 ignores blk.{block.index}.{scales[0]}"
            break


def _objections(anatomy: Anatomy, in_ollama: bool) -> Iterator[str]:
    yield from _to_the_cuts(anatomy)
    if len(anatomy.blocks) > _MAX_BLOCKS:
        yield f"it takes up to {_MAX_BLOCKS} blocks"
    if HADAMARD in anatomy.fields:
        yield f"build 9222 ignores {HADAMARD}; later builds apply it"
    if anatomy.family is UNKNOWN:
        return
    try:
        reading = read(anatomy)
    except Refusal as refusal:
        yield str(refusal)
        return
    mended = in_ollama and anatomy.family.ollama.mends
    if anatomy.family.latent_attention:
        yield from latent.llama_cpp_objections(anatomy)
    yield from hybrids.llama_cpp_objections(anatomy, mended)
    if anatomy.family.sectioned_rope and not mended:
        yield from _to_the_sections(anatomy, reading)
    if anatomy.prediction_cuts and not anatomy.family.llama_cpp.skips_prediction_from:
        yield f"it has no multi-token-prediction head in {anatomy.architecture}; --drop-prediction removes it"
    yield from _to_the_tensors(anatomy, reading, mended)
    yield from _to_the_keys(anatomy, reading)
    yield from _to_the_shapes(anatomy)
    if not mended:
        yield from (f"it needs Ollama's defaults: the file {clause}" for clause in reading.keys.only_in_ollama)
        if vocabulary.token_count(anatomy) > anatomy.vocabulary_size:
            yield "it wants a row of token_embd.weight for every token"
        if vocabulary.is_mislabelled_gemma4(anatomy):
            yield "it loads, but splits text wrongly, since the file does not call its vocabulary gemma4"
    if defect := vocabulary.defect(anatomy):
        yield defect
    if not in_ollama:  # which follows later builds
        yield from (f"{difference}; later builds apply it" for difference in _ignored_scales(anatomy))


def _to_the_sections(anatomy: Anatomy, reading: Reading) -> Iterator[str]:
    name = f"{anatomy.architecture}.{SECTIONS}"
    for rope in reading.constants.ropes.values():
        if (left_over := left_over_pairs(anatomy, rope.size // 2)) is None:
            yield f"it wants four whole numbers in {name}"
        elif left_over != rope.still:
            yield f"it leaves part of each head without its RoPE, since {name} is uneven"


def _to_the_cuts(anatomy: Anatomy) -> Iterator[str]:
    if anatomy.family.idle_attention != "dropped":
        if anatomy.absent or any(block.is_linear for block in anatomy.blocks):
            yield DECLARED
        return
    for block in anatomy.blocks:
        if (not block.has_attention and block.named(Role.ATTENTION_NORM)) or (
            not block.has_mlp and block.named(Role.MLP_NORM)
        ):
            yield DECLARED
        if block.has_attention and not block.has_mlp:
            yield f"it loads, but silently skips the attention of block {block.index}, which has no MLP"
    if not anatomy.blocks[0].has_attention or not anatomy.blocks[-1].has_mlp:
        yield DECLARED
    if not any(block.kv_heads for block in anatomy.blocks):
        yield "it cannot run a model with no attention at all"


def _places(family: Family) -> set[str]:
    """Those of the restricted tensors that the family may have."""
    rules = family.llama_cpp
    places = {*_USUAL_PLACES, *rules.takes, *(f"{stem}.bias" for stem in rules.needs_biases)}
    if rules.experts != "none":
        places.add("ffn_gate_inp.weight")
    if family.mixture.selection_bias != "none":
        places.add("exp_probs_b.bias")
    if family.recurrence:
        places.update(family.recurrence.biases)
    return places - set(rules.refuses)


def _to_the_tensors(anatomy: Anatomy, reading: Reading, mended: bool) -> Iterator[str]:
    architecture, places = anatomy.architecture, _places(anatomy.family)
    if mended:
        places.add(OLLAMA_EXPERT_SCALES)
    for name, tensor in anatomy.tensors.items():
        if name.startswith(OTHER_MODALITIES):
            if not mended:
                yield f"it wants vision and audio tensors, such as {name:.80}, in a file of their own"
            continue
        if name.startswith(OLLAMA_PREDICTION):
            if not mended:
                yield f"it wants a prediction head to be a block, and has no place for {name:.80}"
            continue
        local = parts[1] if (parts := split_name(name)) else name
        if local not in places and (local in _RESTRICTED or local.endswith(_RESTRICTED_ENDINGS)):
            yield f"build 9222 has no place for {name} in {architecture}"
        if not tensor.nbytes:
            yield f"it refuses {name}, which is empty"
        is_vector = len(reading.shapes.get(name, tensor.shape)) == 1 or name.endswith(".bias")
        if name in reading.shapes and tensor.type.name not in (("F32",) if is_vector else _MATRIX_TYPES):
            yield f"it cannot compute with {name} as {tensor.type.name}"
    if places.issuperset(ROPE_FACTORS):
        long = reading.keys.get("rope.scaling.type", None) == "longrope"
        for name in ROPE_FACTORS[:1] if long else ROPE_FACTORS[1:]:
            if name in anatomy.tensors:
                yield f"it refuses {name} {'when' if long else 'unless'} rope.scaling.type is longrope"
    for block in anatomy.blocks:
        stems = set(map(stem_of, block.tensors))
        if block.attends and "attn_qkv.weight" in block.tensors and stems & {"attn_q", "attn_k", "attn_v"}:
            yield f"build 9222 has no place for separate biases beside blk.{block.index}.attn_qkv.weight"
        for stem in anatomy.family.llama_cpp.needs_biases:
            if f"{stem}.bias" not in block.tensors:
                yield f"the tensor blk.{block.index}.{stem}.bias is missing"


def _to_the_keys(anatomy: Anatomy, reading: Reading) -> Iterator[str]:
    keys, family = reading.keys, anatomy.family
    wanted = dict.fromkeys(_FLOAT_KEYS.split(), GGUFValueType.FLOAT32)
    wanted |= dict.fromkeys([*_COUNT_KEYS.split(), *_PER_BLOCK_KEYS], GGUFValueType.UINT32)
    for name, kind in wanted.items():
        field = anatomy.fields.get(keys.prefix + name)
        is_read = name in keys.read or (name.startswith("rope.") and not name.endswith("_swa"))
        if field and is_read and field.type != kind and not (name in _PER_BLOCK_KEYS and field.count):
            yield f"it wants {keys.prefix}{name} as {kind.name}, not {field.type_name}"
    if family.xielu and any(anatomy.fields[f"xielu.{name}"].item_type != GGUFValueType.FLOAT32 for name in XIELU):
        yield "it wants the xielu keys as FLOAT32"
    for name in family.llama_cpp.needs_keys:
        if name not in keys:
            yield f"the key {keys.prefix}{name} is missing"
    if family.multipliers and not family.recurrence and not keys.number("logit_scale"):
        yield f"it divides the logits by {keys.prefix}logit_scale, which is 0"
    if not anatomy.experts and (anatomy.experts_used or keys.get("expert_group_count", 0)):
        yield "it refuses counts of experts in a model that has none"
    if anatomy.expert_groups > 1 and not 0 < keys.get("expert_group_used_count", 0) < anatomy.expert_groups:
        yield f"it wants {keys.prefix}expert_group_used_count to be below the number of groups"
    first = next(block for block in anatomy.blocks if block.heads)
    sizes = {block.head_size for block in anatomy.blocks if not block.window}
    if "attention.value_length" not in keys and sizes - {anatomy.width // first.heads}:
        yield f"the key {keys.prefix}attention.value_length is missing"
    size = keys.get("rope.dimension_count", first.head_size)
    if not family.partial_rope and not family.learned_positions and not family.unpositioned and size != first.head_size:
        yield f"it wants {keys.prefix}rope.dimension_count to be the head size, {first.head_size}"


def _to_the_shapes(anatomy: Anatomy) -> Iterator[str]:
    architecture, blocks, first = anatomy.architecture, anatomy.blocks, anatomy.blocks[0]
    rules = anatomy.family.llama_cpp
    uneven = len({(b.heads, b.kv_heads) for b in blocks if b.attends}) > 1 or len({b.mlp_width for b in blocks}) > 1
    if not anatomy.family.per_block_shapes and not anatomy.family.lone_sublayers and uneven:
        yield f"it wants every block of {architecture} to have the same head counts and MLP width"
    if not anatomy.family.latent_attention and any(block.value_size != block.head_size for block in blocks):
        yield "it wants keys and values of one size"
    if rules.heads_fill_width and first.heads * first.head_size != anatomy.width:
        yield f"it wants the heads of {architecture} to add up to its width"
    if rules.experts == "required" and not anatomy.experts:
        yield f"it wants experts in {architecture}"
    for block in anatomy.expert_blocks:
        stated = block.mlp_width
        if rules.own_expert_width:
            stated = anatomy.get(f"{architecture}.expert_feed_forward_length", 0)
            if not stated and anatomy.family.experts_share_width:
                stated = block.mlp_width // anatomy.experts_used
        if stated != block.expert_width:
            yield f"it takes the experts' width for {stated!r:.40}, and they are {block.expert_width} wide"
    if len({bool(block.window) for block in blocks}) == 1 and (first.window or anatomy.family.windows == "array"):
        yield "it aborts unless there are both sliding and global blocks"
    owners = sum(block.kv_donor is None for block in blocks)
    if any(block.kv_donor not in (None, owners - (2 if block.window else 1)) for block in blocks):
        yield "it takes the last two blocks that own their KV as the sliding and the global donor, and they are not"
