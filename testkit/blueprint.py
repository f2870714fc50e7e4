"""The keys and tensor shapes of a made-up model, shared by the tests' tiny files and the benchmarks' large ones.

It takes a family's traits from `surgery.anatomy`, and works the shapes out by itself. llama.cpp, which must load the
result, is the judge of both.
"""

import itertools
import string
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType, TokenType

from surgery.anatomy.families import FAMILIES, UNKNOWN, Family
from testkit import recurrent_blueprint as recurrent

Shape = tuple[int, ...]

_UNPREFIXED = ("quantize.", "general.", "tokenizer.", "split.", "xielu.", "prism.")
_WHOLE_NAMES = (".scale", ".bias", "ssm_a", "ssm_d")  # any other ends in .weight
_CONTROL_TOKENS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
_COMMON_PIECES = [
    *(" the", " and", " of", " to", " in", " is", " that", " it", " was", " for", " with", " on", " be", " model"),
    *(" cut", "er", "ing", "ed", "es", "on", "an", "at", "en", "or", "ou", "re", "al", "ar", "it", "is", "ion", "\n\n"),
]


@dataclass
class Blueprint:
    architecture: str
    keys: dict[str, Any]  # without the architecture's prefix; a list holds one value for each block
    vocabulary: int
    tied: bool = False  # no `output`: the embedding stands in
    biased: tuple[str, ...] = ()  # tensors that have a bias, such as "attn_q"
    global_values: bool = True  # Gemma 4: whether global blocks have `attn_v`
    unused_kv: bool = False  # Gemma 4: whether shared blocks keep the K, V and K-norm that they never read
    optional: tuple[str, ...] = ()  # of the tensors that its family may have, such as attn_q_norm or exp_probs_b.bias
    gains: dict[str, float] = field(default_factory=dict)  # of some matrices' usual deviation, by stem
    constants: dict[str, np.ndarray] = field(default_factory=dict)  # tensors that are not random, by full name

    @property
    def family(self) -> Family:
        return FAMILIES.get(self.architecture, UNKNOWN)

    def full_key(self, key: str) -> str:
        prefix = f"{self.architecture}."
        return key if key.startswith((*_UNPREFIXED, prefix)) else prefix + key

    def header(self) -> dict[str, Any]:
        keys = {self.full_key(key): value for key, value in self.keys.items()}
        return {"general.architecture": self.architecture, **keys, **vocabulary_keys(self.vocabulary)}

    def shapes(self) -> dict[str, Shape]:
        """Every tensor's full name and NumPy-order shape, in file order."""
        shapes = {name: values.shape for name, values in self.constants.items()}
        groups = {"": self._global_shapes()}
        for block in range(self.keys["block_count"]):
            groups[f"blk.{block}."] = self._block(block)
        for prefix, group in groups.items():
            for name, shape in group.items():
                shapes[prefix + (name if name.endswith(_WHOLE_NAMES) else f"{name}.weight")] = shape
                if name in self.biased:
                    shapes[f"{prefix}{name}.bias"] = shape[:-1] or shape
        return shapes

    def small_tensor(self, name: str, shape: Shape, rng: np.random.Generator) -> np.ndarray | None:
        """Values for a tensor that stays F32 in any quantisation, or None for a matrix that takes the file's type."""
        if name in self.constants:
            values = self.constants[name]
        elif (constant := recurrent.constant_values(name, shape, rng)) is not None:
            values = constant
        elif name.endswith(".bias"):
            values = rng.normal(0, 0.3, shape)
        elif name.endswith(("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "position_embd.weight")):
            values = rng.normal(0, shape[-1] ** -0.5, shape)
        elif len(shape) > 1:
            return None
        elif self.family.mathematics == "Gemma4" and name.endswith(("q_norm.weight", "k_norm.weight")):
            # Gemma 4 does not scale its attention scores, so these keep the softmax from saturating.
            values = rng.uniform(0.8, 1.2, shape) * shape[0] ** -0.25
        elif name.endswith("layer_output_scale.weight"):
            values = rng.uniform(0.6, 0.9, shape)
        else:
            values = rng.uniform(0.6, 1.4, shape)
        return values.astype(np.float32)

    def deviation(self, name: str, shape: Shape) -> float:
        """The deviation of a matrix that keeps activations near 1."""
        if name == "token_embd.weight" and not self.tied:
            return 1.0
        if name == "per_layer_token_embd.weight":
            return float(self.keys["embedding_length_per_layer_input"] ** -0.5)
        return float(shape[-1] ** -0.5) * self.gains.get(name.split(".")[-2], 1)

    def _at(self, key: str, block: int, default: Any = 0) -> Any:
        value = self.keys.get(key, default)
        return value[block] if isinstance(value, list) else value

    def _global_shapes(self) -> dict[str, Shape]:
        width = self.keys["embedding_length"]
        shapes: dict[str, Shape] = {"token_embd": (self.vocabulary, width), self.family.output_norm: (width,)}
        if not self.tied:
            shapes["output"] = (self.vocabulary, width)
        if self.family.learned_positions:
            shapes["position_embd"] = (self.keys["context_length"], width)
        if per_layer := self.keys.get("embedding_length_per_layer_input"):
            shapes["per_layer_token_embd"] = (self.vocabulary, self.keys["block_count"] * per_layer)
            shapes["per_layer_model_proj"] = (self.keys["block_count"] * per_layer, width)
            shapes["per_layer_proj_norm"] = (per_layer,)
        return shapes

    def _block(self, block: int) -> dict[str, Shape]:
        width, norm = self.keys["embedding_length"], self.family.mlp_norm
        if block >= self.keys["block_count"] - self.keys.get("nextn_predict_layers", 0):
            norm = "post_attention_norm" if self.family.lone_sublayers else norm  # a head has both sublayers
            return self._attention(block) | self._mlp(block, norm) | recurrent.prediction_shapes(width)
        if not self.family.lone_sublayers:
            return self._attention(block) | self._mlp(block, norm) | self._block_extras()
        return self._mlp(block, norm) if self._at("feed_forward_length", block) else self._attention(block)

    def _attention(self, block: int) -> dict[str, Shape]:
        width = self.keys["embedding_length"]
        if recurrent.is_recurrent(self.family, self.keys, block):
            return {"attn_norm": (width,), **recurrent.mixer_shapes(self.family, self.keys, self.optional)}
        heads = self._at("attention.head_count", block)
        kv_heads = self._at("attention.head_count_kv", block, heads)
        if heads == 0:
            return {}
        if kv_heads == 0:
            return {"attn_norm": (width,), "attn_output": (width, width)}

        if "attention.kv_lora_rank" in self.keys:
            return self._latent_attention(heads)

        sliding = self.family.windows == "array" and self._at("attention.sliding_window_pattern", block)
        head = self.keys.get("attention.key_length_swa" if sliding else "attention.key_length", width // heads)
        shapes: dict[str, Shape] = {"attn_norm": (width,)}
        if self.family.fused_qkv:
            shapes["attn_qkv"] = ((heads + 2 * kv_heads) * head, width)
        else:
            shapes["attn_q"] = (heads * head * (2 if self.family.gated_attention else 1), width)
            shapes["attn_k"] = shapes["attn_v"] = (kv_heads * head, width)
        shapes["attn_output"] = (width, heads * head)
        if self.family.sinks:
            shapes["attn_sinks"] = (heads,)
        if self.family.qk_norm or "attn_q_norm" in self.optional:
            shapes["attn_q_norm"] = shapes["attn_k_norm"] = (head,)
        if self.family.whole_qk_norm:
            shapes["attn_q_norm"], shapes["attn_k_norm"] = (heads * head,), (kv_heads * head,)
        if self.family.sandwich_norms:
            shapes["post_attention_norm"] = (width,)

        absent = set() if sliding or self.global_values else {"attn_v"}
        if block >= self.keys["block_count"] - self.keys.get("attention.shared_kv_layers", 0) and not self.unused_kv:
            absent |= {"attn_k", "attn_v", "attn_k_norm"}
        return {name: shape for name, shape in shapes.items() if name not in absent}

    def _latent_attention(self, heads: int) -> dict[str, Shape]:
        width, turned = self.keys["embedding_length"], self.keys["rope.dimension_count"]
        rank, query_rank = self.keys["attention.kv_lora_rank"], self.keys.get("attention.q_lora_rank")
        suffix = "_mla" if "attention.key_length_mla" in self.keys else ""
        key, value = (self.keys[f"attention.{part}_length{suffix}"] for part in ("key", "value"))
        shapes: dict[str, Shape] = {"attn_norm": (width,)}
        if query_rank:
            shapes |= {"attn_q_a": (query_rank, width), "attn_q_a_norm": (query_rank,)}
        shapes["attn_q_b" if query_rank else "attn_q"] = (heads * key, query_rank or width)
        shapes |= {"attn_kv_a_mqa": (rank + turned, width), "attn_kv_a_norm": (rank,)}
        if suffix:
            shapes |= {"attn_k_b": (heads, rank, key - turned), "attn_v_b": (heads, value, rank)}
        else:
            shapes["attn_kv_b"] = (heads * (key - turned + value), rank)
        return shapes | {"attn_output": (width, heads * value)}

    def _mlp(self, block: int, norm: str) -> dict[str, Shape]:
        width, hidden = self.keys["embedding_length"], self._at("feed_forward_length", block)
        experts, expert_hidden = self.keys.get("expert_count", 0), self.keys.get("expert_feed_forward_length", hidden)
        shapes: dict[str, Shape] = {norm: (width,)}
        if block < self.keys.get("leading_dense_block_count", 0):
            experts = 0
        if not experts or self.family.dense_beside_experts:
            if self.family.separate_gate:
                shapes["ffn_gate"] = (hidden, width)
            shapes["ffn_up"] = (2 * hidden if self.family.fused_gate else hidden, width)
            shapes["ffn_down"] = (width, hidden)
        if experts:
            shapes["ffn_gate_inp"] = (experts, width)
            shapes["ffn_down_exps"] = (experts, width, expert_hidden)
            if self.family.dense_beside_experts:
                shapes["ffn_gate_up_exps"] = (experts, 2 * expert_hidden, width)
                shapes["ffn_down_exps.scale"] = (experts,)
                for name in ("ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"):
                    shapes[name] = (width,)
            else:
                shapes["ffn_gate_exps"] = shapes["ffn_up_exps"] = (experts, expert_hidden, width)
            if self.family.mixture.selection_bias == "required" or "exp_probs_b.bias" in self.optional:
                shapes["exp_probs_b.bias"] = (experts,)
            if self.family.mixture.shared == "gated":
                shapes["ffn_gate_inp_shexp"] = (width,)
        counted = self.keys.get("expert_shared_count", 0) * expert_hidden
        if experts and (shared := self.keys.get("expert_shared_feed_forward_length", counted)):
            shapes["ffn_gate_shexp"] = shapes["ffn_up_shexp"] = (shared, width)
            shapes["ffn_down_shexp"] = (width, shared)
        if self.family.sandwich_norms:
            shapes["post_ffw_norm"] = (width,)
        if latent := self.keys.get("moe_latent_size"):
            shapes |= {"ffn_latent_down": (latent, width), "ffn_up_exps": (experts, expert_hidden, latent)}
            shapes |= {"ffn_latent_up": (width, latent), "ffn_down_exps": (experts, latent, expert_hidden)}
        if not self.family.mixture.gated:
            return {name: shape for name, shape in shapes.items() if not name.startswith("ffn_gate") or "_inp" in name}
        return shapes

    def _block_extras(self) -> dict[str, Shape]:
        if not self.family.has_tail:
            return {}
        width = self.keys["embedding_length"]
        shapes: dict[str, Shape] = {"layer_output_scale": (1,)}
        if per_layer := self.keys["embedding_length_per_layer_input"]:
            shapes |= {"inp_gate": (per_layer, width), "proj": (width, per_layer), "post_norm": (width,)}
        return shapes


def proportional_rope(head: int) -> dict[str, np.ndarray]:
    """Gemma 4's `rope_freqs`: only the first quarter of a global head's pairs turn."""
    return {"rope_freqs.weight": np.where(np.arange(head // 2) < head // 8, 1.0, 1e30)}


def tensor_rng(seed: int, name: str) -> np.random.Generator:
    """A generator for one tensor, so that its values do not depend on which other tensors the file has."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def vocabulary_keys(size: int) -> dict[str, Any]:
    """A byte-level BPE vocabulary: the 256 bytes (id = byte), merges of English letters, then four control tokens."""
    alphabet = gguf.vocab.bytes_to_unicode()
    merged = size - 256 - len(_CONTROL_TOKENS)
    merges = list(itertools.islice(_merges(alphabet), merged))
    tokens = [alphabet[byte] for byte in range(256)] + [merge.replace(" ", "") for merge in merges] + _CONTROL_TOKENS
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [int(TokenType.NORMAL)] * (256 + merged) + [int(TokenType.CONTROL)] * 4,
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.bos_token_id": tokens.index("<s>"),
        "tokenizer.ggml.eos_token_id": tokens.index("</s>"),
        "tokenizer.ggml.add_bos_token": True,
    }


def _merges(alphabet: Mapping[int, str]) -> Iterator[str]:
    every_word = (
        "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(" " + string.ascii_lowercase, *[string.ascii_lowercase] * length)
    )
    seen = set()
    for piece in itertools.chain(_COMMON_PIECES, every_word):
        spelled = "".join(alphabet[byte] for byte in piece.encode())
        for end in range(2, len(spelled) + 1):
            if spelled[:end] not in seen:
                seen.add(spelled[:end])
                yield f"{spelled[: end - 1]} {spelled[end - 1]}"


def header_writer(keys: Mapping[str, Any]) -> gguf.GGUFWriter:
    """A writer holding exactly `keys`. An int is UINT32 and a list of ints INT32; a `gguf.GGUFValue` names its type."""
    writer = gguf.GGUFWriter(None, "")
    writer.kv_data[0].clear()
    for key, value in keys.items():
        if isinstance(value, gguf.GGUFValue):
            writer.add_key_value(key, value.value, value.type, value.sub_type)
        elif key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(
                key, value, GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
            )
    return writer
