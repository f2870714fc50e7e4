"""Tiny random models of every architecture, sensitive enough that a structural mistake moves the logits."""

from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType

from testkit.blueprint import Blueprint, header_writer, proportional_rope, tensor_rng
from testkit.random_weights import random_blocks
from tests.support.tiny_hybrids import EVERY_HYBRID, make_hybrid
from tests.support.tiny_newer import NEWER, NEWER_BLOCKS, PREDICTING, make_newer

VOCABULARY = 320
CONTEXT = 256
WINDOW = 8
# At least 32, since llama.cpp rounds the activations of a shorter batch.
TOKENS = np.random.default_rng(48).integers(0, VOCABULARY - 4, 48).tolist()

VARIANTS = (
    *("llama", "llama-biases", "llama-rope-freqs", "llama-linear", "llama-yarn", "llama-experts", "deci"),
    *("qwen2", "qwen3", "qwen3moe", "gemma3", "gemma3-62", "gemma4", "gemma4-moe", "gemma4-e", "gemma4-e-full"),
    *("apertus", "phi3", "phi3-longrope", "granite", "granitemoe", "granitemoe-shared", "gpt2"),
)
EVERY_VARIANT = (*VARIANTS, *EVERY_HYBRID, *NEWER, *PREDICTING)
_BLOCKS = {"deci": 6, "gemma3": 7, "gemma3-62": 62, "gemma4": 6, "gemma4-moe": 6, "gemma4-e": 9, "gemma4-e-full": 9}


def uses_gelu(variant):
    return variant.startswith(("gemma", "gpt2"))


def tolerance(variant):
    """The largest difference to allow between exact logits and llama.cpp's, whose GELU is a half-precision table.

    The table alone moves them by up to 6.2e-3. `test_architectures.py` takes it into account, and allows far less.
    """
    return 2e-2 if uses_gelu(variant) else 2e-4


def tiny_model(
    path,
    variant="llama",
    *,
    tensor_type=GGMLQuantizationType.F32,
    width=64,
    blocks=None,
    seed=0,
    keys=None,
    tensors=None,
):
    """Write one of `VARIANTS`, `NEWER` or `EVERY_HYBRID` to `path`, and return the path.

    Most variants have 4 blocks, 4 heads and 2 KV heads. The others:
      deci       6 blocks; 1 has no attention, 2 a linear one, 3 and 4 other head counts and MLP widths
      gemma3     7 blocks, 5 global
      gemma4     6 blocks, 2 and 5 global (-moe too)
      gemma4-e   9 blocks, 2, 5 and 8 global; 6 to 8 share the KV of 4 and 5

    `tensor_type` (a type or its name) applies to matrices, embeddings and experts; types with blocks of 256 need
    `width=256`. `keys` and `tensors` replace, add or, with None, drop entries, and change nothing else. A key may omit
    the architecture's prefix. A tensor has its full name, and is an array or a pair (uint8 bytes, type).
    """
    if isinstance(tensor_type, str):
        tensor_type = GGMLQuantizationType[tensor_type]
    plan = blueprint(variant, width, blocks)
    header = _edited(plan.header(), {plan.full_key(key): value for key, value in (keys or {}).items()})
    weights = {name: _tensor(plan, name, shape, tensor_type, seed) for name, shape in plan.shapes().items()}

    writer = header_writer(header)
    for name, tensor in _edited(weights, tensors or {}).items():
        data, raw_type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data.astype(np.float32) if data.dtype == np.float64 else data, raw_dtype=raw_type)
    writer.write_header_to_file(Path(path))
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _edited(entries, changes):
    for name, value in changes.items():
        assert value is not None or name in entries, f"cannot drop {name}: the model does not have it"
    return {name: value for name, value in (entries | changes).items() if value is not None}


def _tensor(plan, name, shape, tensor_type, seed):
    rng = tensor_rng(seed, name)
    if (small := plan.small_tensor(name, shape, rng)) is not None:
        return small
    deviation = plan.deviation(name, shape)
    try:
        # Where there is a quantiser, the file is a rounded copy of the F32 model with the same seed.
        return gguf.quantize(rng.normal(0, deviation, shape).astype(np.float32), tensor_type), tensor_type
    except NotImplementedError:
        return random_blocks(tensor_type, shape, rng, deviation), tensor_type


def blueprint(variant, width=64, blocks=None):
    assert variant in EVERY_VARIANT, f"unknown variant {variant}"
    blocks = blocks or (_BLOCKS | NEWER_BLOCKS).get(variant, 4)
    head = width // 4
    narrow = 256 if width % 256 == 0 else 32  # the shortest row that this width's tensor types allow
    keys = {
        "block_count": blocks,
        "context_length": CONTEXT,
        "embedding_length": width,
        "feed_forward_length": 3 * width,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 5000.0,
    }
    plan = Blueprint(variant.split("-")[0], keys, VOCABULARY)
    experts = {"expert_count": 4, "expert_used_count": 2}
    rng = np.random.default_rng(1)

    match variant:
        case _ if variant in EVERY_HYBRID:
            make_hybrid(plan, variant.partition("-")[2], narrow)
        case _ if variant in (*NEWER, *PREDICTING):
            make_newer(plan, variant, narrow)
        case "llama-biases":
            plan.biased = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
        case "llama-rope-freqs":
            plan.constants = {"rope_freqs.weight": np.geomspace(1, 8, head // 2)}
        case "llama-linear":
            keys |= _scaling("linear", 4.0)
        case "llama-yarn":
            keys |= _scaling("yarn", 4.0) | {"rope.scaling.original_context_length": 64}
        case "llama-experts":
            keys |= experts
        case "deci":
            keys |= _head_size(head) | {
                "attention.head_count": _cycle([4, 0, 4, 8, 4, 4], blocks),
                "attention.head_count_kv": _cycle([2, 0, 0, 2, 1, 2], blocks),
                "feed_forward_length": _cycle([n * width for n in (3, 3, 3, 1, 2, 3)], blocks),
            }
        case "qwen2":
            plan.biased = ("attn_q", "attn_k", "attn_v")
        case "qwen3":
            keys |= _head_size(2 * head)
            plan.tied = True
        case "qwen3moe":
            keys |= _head_size(2 * head) | experts | {"expert_feed_forward_length": narrow}
        case "gemma3" | "gemma3-62":
            keys |= _head_size(2 * head) | _scaling("linear", 8.0)
            keys |= {"attention.sliding_window": WINDOW, "rope.freq_base": 1e6}
            plan.tied = True
        case "gemma4":
            _gemma4(plan, head)
        case "gemma4-moe":
            _gemma4(plan, head)
            keys |= experts | {"expert_feed_forward_length": narrow}
        case "gemma4-e" | "gemma4-e-full":
            _gemma4(plan, head)
            keys |= {
                "attention.head_count_kv": 2,
                "attention.shared_kv_layers": 3,
                "embedding_length_per_layer_input": narrow,
                "feed_forward_length": [2 * width] * (blocks - 3) + [4 * width] * 3,
            }
            plan.global_values, plan.unused_kv = True, variant == "gemma4-e-full"
        case "apertus":
            keys |= {
                "xielu.alpha_p": rng.uniform(-1, 0.5, blocks).tolist(),
                "xielu.alpha_n": rng.uniform(-1, 0.5, blocks).tolist(),
                "xielu.beta": [0.5] * blocks,
                "xielu.eps": [-1e-6] * blocks,
            }
        case "phi3":
            keys |= {"rope.dimension_count": head * 3 // 4}
        case "phi3-longrope":
            # The original length is below len(TOKENS), so the long factors apply by text length and by context alike.
            keys |= {"rope.scaling.original_context_length": 32, "rope.scaling.attn_factor": 1.2}
            keys |= {"rope.dimension_count": head}
            plan.constants = {
                "rope_factors_long.weight": np.geomspace(1.5, 12, head // 2),
                "rope_factors_short.weight": np.geomspace(1, 2, head // 2),
            }
        case "granite" | "granitemoe" | "granitemoe-shared":
            keys |= {"embedding_scale": 6.0, "residual_scale": 0.5, "attention.scale": 1.5 / head, "logit_scale": 2.0}
            keys |= experts if "moe" in variant else {}
            keys |= {"expert_shared_feed_forward_length": 2 * width} if "shared" in variant else {}
            plan.tied = True
        case "gpt2":
            del keys["attention.head_count_kv"], keys["attention.layer_norm_rms_epsilon"], keys["rope.freq_base"]
            keys |= {"attention.layer_norm_epsilon": 1e-5}
            plan.biased = ("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down", "output_norm")
            plan.tied = True
    return plan


def _gemma4(plan, head):
    # Counted from the end: the last block is global, and so is the last that owns its KV.
    sliding = [later % 3 != 0 for later in reversed(range(plan.keys["block_count"]))]
    plan.keys |= _head_size(2 * head) | _head_size(head, "_swa")
    plan.keys |= {
        "attention.head_count_kv": [2 if slides else 1 for slides in sliding],
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": sliding,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
        "rope.dimension_count": 2 * head,
        "rope.dimension_count_swa": head,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 5000.0,
        "final_logit_softcapping": 10.0,  # the usual 30 would move these logits by less than the tolerance
    }
    plan.tied, plan.global_values, plan.constants = True, False, proportional_rope(2 * head)


def _head_size(size, suffix=""):
    return {f"attention.key_length{suffix}": size, f"attention.value_length{suffix}": size}


def _scaling(kind, factor):
    return {"rope.scaling.type": kind, "rope.scaling.factor": factor}


def _cycle(values, length):
    return [values[index % len(values)] for index in range(length)]
