"""Chooses the reader of a config.json, and has those of the families whose settings are more than data."""

import math
from typing import Any

from surgery.anatomy.families import FAMILIES
from surgery.anatomy.recurrence import LISTED, PERIOD, recurs_by_number
from surgery.anatomy.roles import KV_STEMS
from surgery.loading.builds import WINDOW_PATTERN
from surgery.sources.importer.config import MAX_BLOCKS, ConfigReader
from surgery.sources.importer.settings import ConfigSection
from surgery.support.errors import SurgeryError

_ATTENTION, _SLIDING = ("full_attention", "attention"), ("sliding_attention",)
_RECURRENT = ("linear_attention", "mamba", "conv")
_EXPERT_COUNTS = ("num_experts", "n_routed_experts")
_OF_THE_WHOLE = ("quantization_config", "auto_map", "bos_token_id", "eos_token_id", "pad_token_id")


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """That of the language model, which a model with a vision or audio tower nests in its own."""
    if not isinstance(text := config.get("text_config"), dict):
        return config
    shared = {name: config[name] for name in _OF_THE_WHOLE if config.get(name) is not None}
    return text | shared | ({"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {})


def read_config(config: dict[str, Any]) -> ConfigReader:
    model_type = str(config.get("model_type"))
    architecture = next((name for name, family in FAMILIES.items() if model_type in family.checkpoints), None)
    if architecture is None:
        raise SurgeryError(f"its model_type is {model_type:.60}, which is of no family that the engine runs.")
    rules = FAMILIES[architecture].checkpoints[model_type]
    spellings = [*(("num_local_experts", name) for name in _EXPERT_COUNTS), *rules.spellings.items()]
    respelt = {usual: config[own] for usual, own in spellings if config.get(own) is not None}
    settings = ConfigSection({**rules.defaults, **config, **respelt})
    if not rules.ships_code:
        settings.only("auto_map", {})  # the model's own code could compute anything
    settings.only("is_causal", True)
    return READERS[rules.reader](settings, architecture, rules)


class Gpt2Reader(ConfigReader):
    def read(self) -> None:
        settings, heads = self.settings, self.settings.count("n_head")
        for name, allowed in self.rules.only.items():
            settings.only(name, *allowed)
        if self.width % heads:
            raise SurgeryError(f"its width of {self.width} does not divide into {heads} heads.")
        self.keys |= {
            "block_count": settings.count("n_layer", most=MAX_BLOCKS),
            "context_length": settings.count("n_positions", 1024),
            "embedding_length": self.width,
            "feed_forward_length": settings.count("n_inner", 4 * self.width),
            "attention.head_count": heads,
            "attention.layer_norm_epsilon": settings.number("layer_norm_epsilon", 1e-5),
        }
        self.read_biases()


class DeciReader(ConfigReader):
    """Each block has sizes of its own, and may lack a sublayer or have one matrix for an attention."""

    def sublayers(self, kind: str) -> list[ConfigSection]:
        return [
            item.section("block_configs").section(kind) for item in self.settings.items("block_configs", self.blocks)
        ]

    def mlp_width(self) -> list[int]:
        def width(mlp: ConfigSection) -> int:
            mlp.only("replace_with_linear", False)
            return 0 if mlp.flag("no_op") else -(-int(2 * mlp.number("ffn_mult") * self.width / 3) // 256) * 256

        return list(map(width, self.sublayers("ffn")))

    def read_blocks(self) -> None:
        heads, counts = self.keys["attention.head_count"], []
        for attention in self.sublayers("attention"):
            attention.only("window_length")
            if attention.flag("no_op") or attention.flag("replace_with_linear"):
                counts.append((0 if attention.flag("no_op") else heads, 0))
            else:
                counts.append((heads, heads // attention.count("n_heads_in_group", most=heads)))
        self.keys["attention.head_count"], self.keys["attention.head_count_kv"] = map(list, zip(*counts, strict=True))


class LatentReader(ConfigReader):
    """DeepSeek's attention. The cache has one head, whose key is the latent and the part under RoPE."""

    def read_attention(self) -> None:
        settings = self.settings
        rank, rotary = settings.count("kv_lora_rank"), settings.count("qk_rope_head_dim")
        settings.only("rope_interleave", True)
        self.keys |= {
            "attention.head_count": settings.count("num_attention_heads"),
            "attention.head_count_kv": 1,
            "attention.q_lora_rank": settings.count("q_lora_rank", 0, least=0),
            "attention.kv_lora_rank": rank,
            "attention.key_length": rank + rotary,
            "attention.value_length": rank,
            "attention.key_length_mla": settings.count("qk_nope_head_dim") + rotary,
            "attention.value_length_mla": settings.count("v_head_dim"),
            "attention.layer_norm_rms_epsilon": settings.number("rms_norm_eps", 1e-6),
            "rope.dimension_count": rotary,
        }
        if not self.keys["attention.q_lora_rank"]:
            self.optional.append("attn_q.weight")

    def read_blocks(self) -> None:
        if "mlp_layer_types" in self.settings:
            count = sum(self.settings.which("mlp_layer_types", self.blocks, ("dense",), ("sparse",)))
            self.settings.only_by_block("mlp_layer_types", lambda n: "dense" if n < count else "sparse", self.blocks)
            self.keys["leading_dense_block_count"] = count


class Gemma3Reader(ConfigReader):
    """Its sliding blocks have a RoPE of their own."""

    def read_rope(self) -> None:
        by_kind = self.settings.section("rope_parameters")
        self.add_rope(
            ConfigSection(by_kind.section("full_attention").values | self.settings.section("rope_scaling").values)
        )
        sliding = by_kind.section("sliding_attention")
        sliding.only("rope_type", "default")
        sliding.only("partial_rotary_factor", 1)
        self.keys["rope.freq_base_swa"] = sliding.number(
            "rope_theta", self.settings.number("rope_local_base_freq", 1e4)
        )

    def sliding_blocks(self) -> list[bool]:
        if "layer_types" in self.settings:
            return self.settings.which("layer_types", self.blocks, _SLIDING, _ATTENTION)
        return recurs_by_number(self.settings.count("sliding_window_pattern", 6), self.blocks)

    def read_blocks(self) -> None:
        settings, keys, sliding = self.settings, self.keys, self.sliding_blocks()
        by_width = self.blocks == self.family.width_scaled_at
        divisor = self.width / keys["attention.head_count"] if by_width else keys["attention.key_length"]
        settings.only("query_pre_attn_scalar", divisor)
        period = sliding.index(False) + 1 if False in sliding else max(self.blocks + 1, self.family.window_period)
        if period == 1 and not any(sliding):
            keys.pop("attention.sliding_window", None)
        elif sliding != recurs_by_number(period, self.blocks):
            keys[WINDOW_PATTERN] = sliding
        elif period != self.family.window_period:
            keys[WINDOW_PATTERN] = period
        if "final_logit_softcapping" in settings:
            keys["final_logit_softcapping"] = settings.number("final_logit_softcapping")


class Gemma4Reader(Gemma3Reader):
    def read(self) -> None:
        self.has_experts = self.settings.flag("enable_moe_block")
        self.shared = self.settings.count("num_kv_shared_layers", 0, least=0, most=self.blocks)
        self.sliding = [*self.sliding_blocks()[:-1], False]  # `transformers` makes the last block global
        super().read()

    def mlp_width(self) -> int | list[int]:
        width = self.settings.count("intermediate_size")
        if not self.settings.flag("use_double_wide_mlp"):
            return width
        return [width if index < self.blocks - self.shared else 2 * width for index in range(self.blocks)]

    def global_sizes(self) -> tuple[int, int]:
        """The head size and the KV heads of the global blocks, which newer configs list block by block."""
        settings, usual = self.settings, (self.keys["attention.key_length"], self.keys["attention.head_count_kv"])
        if "per_layer_config" not in settings:
            own_heads = settings.flag("attention_k_eq_v") and "num_global_key_value_heads" in settings
            return settings.count("global_head_dim", 512), settings.count(
                "num_global_key_value_heads"
            ) if own_heads else usual[1]
        listed = settings.section("per_layer_config")
        by_block = {name.lstrip("0") or "0": listed.section(name) for name in listed.values}
        blocks = [by_block.get(str(index), ConfigSection({})) for index in range(self.blocks)]
        sizes = [(block.count("head_dim", usual[0]), block.count("num_key_value_heads", usual[1])) for block in blocks]
        has_more = any(block.values.keys() - {"head_dim", "num_key_value_heads"} for block in blocks)
        if has_more or sizes != [usual if slides else sizes[-1] for slides in self.sliding]:
            settings.only("per_layer_config")
        return sizes[-1]

    def read_attention(self) -> None:
        super().read_attention()
        keys, (head, kv_heads) = self.keys, self.global_sizes()
        for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys[f"{name}_swa"], keys[name] = keys[name], head
        if kv_heads != (usual := keys["attention.head_count_kv"]):
            keys["attention.head_count_kv"] = [usual if slides else kv_heads for slides in self.sliding]

    def read_blocks(self) -> None:
        settings = self.settings
        self.keys |= {
            WINDOW_PATTERN: self.sliding,
            "attention.shared_kv_layers": self.shared,
            "embedding_length_per_layer_input": settings.count("hidden_size_per_layer_input", 0, least=0),
            "final_logit_softcapping": settings.number("final_logit_softcapping")
            if "final_logit_softcapping" in settings
            else 0.0,
        }
        self.optional.append("layer_output_scale.weight")
        if self.has_experts:
            self.optional.append("ffn_down_exps.scale")
        for index, slides in enumerate(self.sliding):
            if index >= self.blocks - self.shared:
                self.unused += [f"blk.{index}.{stem}.weight" for stem in KV_STEMS]
            elif slides or not settings.flag("attention_k_eq_v"):
                self.optional.append(f"blk.{index}.attn_v.weight")


class DeltaNetReader(ConfigReader):
    def mlp_width(self) -> int:
        return self.settings.count("intermediate_size", self.settings.values.get("moe_intermediate_size"))

    def read_blocks(self) -> None:
        settings, heads = self.settings, self.settings.count("linear_num_value_heads")
        self.keys |= {
            "ssm.conv_kernel": settings.count("linear_conv_kernel_dim"),
            "ssm.state_size": settings.count("linear_key_head_dim"),
            "ssm.group_count": settings.count("linear_num_key_heads"),
            "ssm.time_step_rank": heads,
            "ssm.inner_size": heads * settings.count("linear_value_head_dim"),
            PERIOD: settings.count(PERIOD, 4),
        }
        if "layer_types" in settings:
            recurs = settings.which("layer_types", self.blocks, _RECURRENT, _ATTENTION)
            if False in recurs:
                self.keys[PERIOD] = recurs.index(False) + 1
            if recurs != recurs_by_number(self.keys[PERIOD], self.blocks):
                self.keys[LISTED] = recurs


class HybridReader(ConfigReader):
    """A block without KV heads has the recurrent mixer."""

    def attending_blocks(self) -> list[bool]:
        if "layer_types" in self.settings:
            return self.settings.which("layer_types", self.blocks, _ATTENTION, _RECURRENT)
        listed = self.settings.wholes("attn_layer_indices")
        return [index in listed for index in range(self.blocks)]

    def read_blocks(self) -> None:
        kv_heads = self.keys["attention.head_count_kv"]
        self.keys["attention.head_count_kv"] = [kv_heads if attends else 0 for attends in self.attending_blocks()]

    def read_mamba(self, inner: int) -> None:
        settings = self.settings
        # JSON has no infinity, so `transformers` may spell it as an object.
        settings.only("time_step_limit", [0, math.inf], [0, {"__float__": "Infinity"}])
        settings.only("mamba_proj_bias", False)
        if settings.flag("mamba_conv_bias", True):
            self.optional.append("ssm_conv1d.bias")
        self.keys |= {
            "ssm.conv_kernel": settings.count("mamba_d_conv"),
            "ssm.state_size": settings.count("mamba_d_state"),
            "ssm.group_count": settings.count("mamba_n_groups"),
            "ssm.time_step_rank": settings.count("mamba_n_heads"),
            "ssm.inner_size": inner,
        }


class Lfm2Reader(HybridReader):
    def mlp_width(self) -> int:
        settings, width = self.settings, self.settings.count("intermediate_size")
        if not settings.flag("block_auto_adjust_ff_dim"):
            return width
        if "block_ffn_dim_multiplier" not in settings:
            return 2 * width // 3
        step = settings.count("block_multiple_of")
        return -(-int(settings.number("block_ffn_dim_multiplier") * (2 * width // 3)) // step) * step


class BambaReader(HybridReader):
    def read_multipliers(self) -> None:
        """It has none."""

    def read_blocks(self) -> None:
        super().read_blocks()
        self.read_mamba(self.settings.count("mamba_expand") * self.width)
        self.keys["rope.scaling.finetuned"] = True  # llama.cpp's switch for RoPE


class GraniteHybridReader(HybridReader):
    """Without experts, its shared expert is its MLP. Without Mamba, it is a plain Granite."""

    def read(self) -> None:
        self.has_experts = self.settings.count("num_local_experts", least=0) > 0
        if all(self.attending_blocks()):
            self.architecture = "granitemoe" if self.has_experts else "granite"
        super().read()

    def mlp_width(self) -> int:
        return self.settings.count("intermediate_size" if self.has_experts else "shared_intermediate_size")

    def read_blocks(self) -> None:
        if self.family.recurrence:
            super().read_blocks()
            self.read_mamba(self.settings.count("mamba_expand") * self.width)
        self.keys["rope.scaling.finetuned"] = self.settings.values.get("position_embedding_type") == "rope"


class NemotronReader(HybridReader):
    """Each block is one sublayer: in the pattern, M is Mamba-2, * an attention, - an MLP and E experts."""

    def read(self) -> None:
        self.pattern = self.read_pattern()
        self.blocks, self.has_experts = len(self.pattern), "E" in self.pattern
        self.settings.values["num_hidden_layers"] = self.blocks
        if self.has_experts:
            self.architecture = "nemotron_h_moe"
        super().read()

    def read_pattern(self) -> str:
        letters = dict.fromkeys(_RECURRENT, "M") | dict.fromkeys(_ATTENTION, "*") | {"mlp": "-", "moe": "E"}
        name = "layers_block_type" if "layers_block_type" in self.settings else "hybrid_override_pattern"
        stated = self.settings.values.get(name)
        pattern = "".join(letters.get(str(kind), "?") for kind in stated) if isinstance(stated, list) else str(stated)
        if not 0 < len(pattern) <= MAX_BLOCKS or not (set(pattern) <= set("M*-") or set(pattern) <= set("M*E")):
            raise SurgeryError(f"its {name} must list Mamba, attention and either MLPs or experts, block by block.")
        return pattern

    def mlp_width(self) -> list[int]:
        width = self.settings.count("moe_intermediate_size" if self.has_experts else "intermediate_size")
        return [width if letter in "-E" else 0 for letter in self.pattern]

    def attending_blocks(self) -> list[bool]:
        return [letter == "*" for letter in self.pattern]

    def read_rope(self) -> None:
        self.keys["rope.scaling.finetuned"] = False

    def read_blocks(self) -> None:
        super().read_blocks()
        self.read_mamba(self.settings.count("mamba_n_heads") * self.settings.count("mamba_head_dim"))


READERS: dict[str, type[ConfigReader]] = {
    reader.__name__: reader
    for reader in (
        *(ConfigReader, Gpt2Reader, DeciReader, LatentReader, Gemma3Reader, Gemma4Reader, DeltaNetReader, Lfm2Reader),
        *(BambaReader, GraniteHybridReader, NemotronReader),
    )
}
