"""Every tensor that a model's forward pass reads, with its shape, and those that may lie unread beside them."""

from collections.abc import Iterator

from surgery.anatomy import Anatomy, BlockSpec
from surgery.anatomy.roles import KV_STEMS, Role, split_name, stem_of
from surgery.loading.constants import Constants
from surgery.loading.keys import Refusal
from surgery.loading.rope import LONG_FACTORS, PLAIN_FACTORS, SHORT_FACTORS

Shape = tuple[int, ...]

OTHER_MODALITIES = ("v.", "a.", "mm.", "vision.", "audio.", "model.vision_tower.")
EMBEDDING_HEADS = ("cls.output.", "dense_2.", "dense_3.")  # these act on a pooled state, never on the logits
OLLAMA_PREDICTION = "mtp."  # its converter keeps that head outside the blocks
OLLAMA_EXPERT_SCALES = "ffn_gate_inp.per_expert_scale"  # for ffn_down_exps.scale
ROPE_FACTORS = tuple(f"{name}.weight" for name in (PLAIN_FACTORS, SHORT_FACTORS, LONG_FACTORS))
# For hardware that rounds activations, or a cache, to a narrow float. Float32 has no need of them.
_CALIBRATION = (".input_scale", ".k_scale", ".v_scale")
_UNSCALED = ("ffn_gate_inp", "ffn_gate_inp_shexp", "inp_gate", "proj")


def applied_tensors(anatomy: Anatomy, constants: Constants) -> dict[str, Shape]:
    """By full name. It holds an optional tensor if the file does, and any other regardless."""
    shapes = _outside_the_blocks(anatomy, constants)
    for block in anatomy.trunk:
        shapes |= {f"blk.{block.index}.{name}": shape for name, shape in _in_block(anatomy, constants, block).items()}
    return shapes


def check_shapes(anatomy: Anatomy, shapes: dict[str, Shape]) -> None:
    for name, shape in shapes.items():
        if (tensor := anatomy.tensors.get(name)) is None:
            raise Refusal(f"the tensor {name} is missing")
        if not all(shape) or (tensor.shape != shape and _squeezed(tensor.shape) != _squeezed(shape)):
            raise Refusal(f"{name} has the shape {list(tensor.shape)}, where the header implies {list(shape)}")


def is_idle(anatomy: Anatomy, name: str) -> bool:
    """Whether a tensor that is not applied is one that no runtime would apply to text."""
    if name in ROPE_FACTORS:  # Ollama's Phi-3 has empty ones, and Granite can switch its RoPE off
        switched_off = anatomy.get(f"{anatomy.architecture}.rope.scaling.finetuned") is False
        return not anatomy.tensors[name].nbytes or (anatomy.family.multipliers and switched_off)
    if name.endswith(_CALIBRATION) and f"{name.rpartition('.')[0]}.weight" in anatomy.tensors:
        return True
    if not (parts := split_name(name)) or parts[0] >= len(anatomy.blocks):
        is_ollamas_head = anatomy.family.recurs_by_number and name.startswith(OLLAMA_PREDICTION)
        return is_ollamas_head or name.startswith(OTHER_MODALITIES + EMBEDDING_HEADS)
    block, role = anatomy.blocks[parts[0]], anatomy.blocks[parts[0]].role(parts[1])
    if block.is_prediction:
        return role not in (Role.UNKNOWN, Role.RECURRENT)
    if name.endswith(_CALIBRATION):
        return stem_of(parts[1]) in KV_STEMS  # a cache's, beside fused or absent matrices
    # Some files keep the norms of a removed sublayer, or the K and V of a block that reads a donor's.
    return (
        (role is Role.ATTENTION_NORM and not block.has_attention)
        or (role is Role.MLP_NORM and not block.has_mlp)
        or (stem_of(parts[1]) in KV_STEMS and (block.kv_donor is not None or not block.has_attention))
    )


def dead_biases(anatomy: Anatomy) -> Iterator[str]:
    """Those that llama.cpp loads and then leaves out of its graph."""
    for block in anatomy.blocks:
        stems = ["attn_q_norm", "attn_k_norm"] if anatomy.family.xielu else []
        if anatomy.family.idle_attention == "dropped" and not block.kv_heads:
            stems.append("attn_output")
        if anatomy.family.idle_attention == "dropped" and not block.has_mlp:
            stems += ["ffn_gate", "ffn_up", "ffn_down"]
        yield from (tensor.name for stem in stems if (tensor := block.tensors.get(f"{stem}.bias")))


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _outside_the_blocks(anatomy: Anatomy, constants: Constants) -> dict[str, Shape]:
    family, width, words = anatomy.family, anatomy.width, anatomy.vocabulary_size
    shapes: dict[str, Shape] = {"token_embd.weight": (words, width), f"{family.output_norm}.weight": (width,)}
    optional: dict[str, Shape] = {"output.bias": (words,)}
    if family.untied or "output.weight" in anatomy.tensors:
        shapes["output.weight"], optional["output.scale"] = (words, width), (1,)
    if family.layer_norms:
        shapes["output_norm.bias"] = (width,)
    if family.learned_positions:
        shapes["position_embd.weight"] = (anatomy.context_length, width)
    if all_blocks := len(anatomy.blocks) * anatomy.per_layer_width:
        shapes["per_layer_token_embd.weight"] = (words, all_blocks)
        shapes["per_layer_model_proj.weight"] = (all_blocks, width)
        shapes["per_layer_proj_norm.weight"] = (anatomy.per_layer_width,)
    for (head_size, _), rope in constants.ropes.items():
        pairs = (head_size if family.proportional_rope else rope.size) // 2
        shapes |= {f"{name}.weight": (pairs,) for name in rope.factors if name}
    return shapes | {name: shape for name, shape in optional.items() if name in anatomy.tensors}


def _in_block(anatomy: Anatomy, constants: Constants, block: BlockSpec) -> dict[str, Shape]:
    family, sizes = anatomy.family, _weight_shapes(anatomy, constants, block)
    stems = block.stems(family, anatomy.experts > 0, anatomy.per_layer_width > 0)
    mixture, is_routed = family.mixture, "ffn_down_exps" in stems
    if is_routed and constants.experts.shared_width:
        if mixture.gated:
            stems.append("ffn_gate_shexp")
        stems += ["ffn_up_shexp", "ffn_down_shexp"]
        if mixture.shared == "gated":
            stems.append("ffn_gate_inp_shexp")
    if is_routed and constants.experts.latent_width:
        stems += ["ffn_latent_down", "ffn_latent_up"]
    maybe = ["attn_v"] if "attn_k" in stems else []
    if family.has_tail:
        maybe.append("layer_output_scale")
    if family.optional_qk_norm and "attn_k" in stems:
        maybe += ["attn_q_norm", "attn_k_norm"]
    stems += [stem for stem in maybe if f"{stem}.weight" in block.tensors]
    shapes = {f"{stem}.weight": sizes.get(stem, (anatomy.width,)) for stem in stems}

    optional: dict[str, Shape] = {}
    for stem in stems:
        match shapes[f"{stem}.weight"]:
            case (size,) if family.layer_norms:
                shapes[f"{stem}.bias"] = (size,)
            case (rows, _):
                optional |= {} if block.is_linear and stem == "attn_output" else {f"{stem}.bias": (rows,)}
                optional |= {} if stem in _UNSCALED else {f"{stem}.scale": (1,)}
            case (experts, rows, _) if stem.endswith("_exps"):
                optional[f"{stem}.scale"] = (experts,)
                shapes |= {f"{stem}.bias": (experts, rows)} if mixture.biased else {}
    if is_routed and mixture.selection_bias != "none":
        (shapes if mixture.selection_bias == "required" else optional)["exp_probs_b.bias"] = (anatomy.experts,)
    if block.recurrence:
        shapes |= block.recurrence.tensors(block.tensors)
        optional |= {f"{stem}.scale": (1,) for stem in block.recurrence.matrices(block.tensors)}
    apart = {f"attn_{part}.bias": sizes[f"attn_{part}"][:1] for part in "qkv"}
    if "attn_qkv" in stems and "attn_qkv.bias" not in block.tensors and apart.keys() <= block.tensors.keys():
        optional |= apart
    if family.dense_beside_experts and "ffn_gate_inp" in stems:
        shapes["ffn_gate_inp.scale"] = (anatomy.width,)
        if "ffn_down_exps.scale" not in block.tensors:
            optional[OLLAMA_EXPERT_SCALES] = (anatomy.experts,)
    return shapes | {name: shape for name, shape in optional.items() if name in block.tensors}


def _weight_shapes(anatomy: Anatomy, constants: Constants, block: BlockSpec) -> dict[str, Shape]:
    """By stem. Any that is not here is a norm of the stream."""
    width, experts, per_layer = anatomy.width, anatomy.experts, anatomy.per_layer_width
    queries, keys = block.heads * block.head_size, block.kv_heads * block.head_size
    with_gates = 2 * queries if anatomy.family.gated_attention else queries
    dense, routed, shared = block.mlp_width, block.expert_width, constants.experts.shared_width
    latent = constants.experts.latent_width or width
    return {
        "attn_q": (with_gates, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_qkv": (with_gates + 2 * keys, width),
        "attn_output": (width, width if block.is_linear else queries),
        "attn_sinks": (block.heads,),
        "attn_q_norm": (queries if anatomy.family.whole_qk_norm else block.head_size,),
        "attn_k_norm": (keys if anatomy.family.whole_qk_norm else block.head_size,),
        "ffn_gate": (dense, width),
        "ffn_up": (2 * dense if anatomy.family.fused_gate else dense, width),
        "ffn_down": (width, dense),
        "ffn_gate_inp": (experts, width),
        "ffn_gate_exps": (experts, routed, latent),
        "ffn_up_exps": (experts, routed, latent),
        "ffn_gate_up_exps": (experts, 2 * routed, latent),
        "ffn_down_exps": (experts, latent, routed),
        "ffn_latent_down": (latent, width),
        "ffn_latent_up": (width, latent),
        "ffn_gate_inp_shexp": (1, width),
        "ffn_gate_shexp": (shared, width),
        "ffn_up_shexp": (shared, width),
        "ffn_down_shexp": (width, shared),
        "inp_gate": (per_layer, width),
        "proj": (width, per_layer),
        "layer_output_scale": (1,),
        **(constants.latent.shapes(block, width) if constants.latent and not block.is_linear else {}),
    }
