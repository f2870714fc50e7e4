"""Which of a checkpoint's tensors are the text model's, and their names in a GGUF."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

import gguf

from surgery.sources.importer.arrays import LazyArray, stacked
from surgery.sources.importer.config import ConfigReader
from surgery.support.errors import SurgeryError

HEAD = "lm_head.weight"
_TEXT_MODEL = re.compile(r"(?:model\.)?(?:language|text)_model\.")
_PREFIXES = ("model.", "transformer.", "backbone.", "")
_IN_A_BLOCK = re.compile(r"(layers|h)\.([0-9]{1,9})\.(.+)")
_OF_AN_EXPERT = re.compile(r"(.*\.experts\.)([0-9]{1,9})\.(.+)")
# Causal masks and RoPE frequencies, which older checkpoints saved and `transformers` recomputes.
_BUFFERS = re.compile(r".*\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq")
# What `gguf.TensorNameMap` lacks, by the end of a name in a block. `layouts` parts those with `gate_up` in them.
_ENDINGS = {
    re.compile(rf"(?:.*\.)?{ending}"): name
    for ending, name in {
        r"experts\.(gate|up|down|gate_up)_proj(?:\.weight)?": r"ffn_\1_exps.weight",
        r"experts\.(down|gate_up)_proj_bias": r"ffn_\1_exps.bias",
        r"experts\.w1\.weight": "ffn_gate_exps.weight",
        r"experts\.w2\.weight": "ffn_down_exps.weight",
        r"experts\.w3\.weight": "ffn_up_exps.weight",
        r"block_sparse_moe\.input_linear\.weight": "ffn_gate_up_exps.weight",
        r"shared_mlp\.input_linear\.weight": "ffn_gate_up_shexp.weight",
        r"shared_mlp\.output_linear\.weight": "ffn_down_shexp.weight",
        r"router\.weight": "ffn_gate_inp.weight",
        r"router\.scale": "ffn_gate_inp.scale",
        r"router\.per_expert_scale": "ffn_down_exps.scale",
        r"(?:e_score_correction|expert)_bias": "exp_probs_b.bias",
        r"sinks": "attn_sinks.weight",
        r"layer_scalar": "layer_output_scale.weight",
        r"in_proj_qkvz\.weight": "ssm_in.weight",
        r"dt_bias": "ssm_dt.bias",
        r"A_log": "ssm_a",
        r"D": "ssm_d",
        r"act_fn\.(alpha_p|alpha_n|beta|eps)": r"xielu.\1",
    }.items()
}


def text_names(names: Collection[str], config: ConfigReader) -> dict[str, str]:
    """For each tensor that is imported, its name without prefixes. Towers, prediction heads and buffers are not."""
    is_nested, short_names = any(map(_TEXT_MODEL.match, names)), {}
    for name in names:
        nest = _TEXT_MODEL.match(name)
        short = name[nest.end() :] if nest else name
        short = next(short.removeprefix(prefix) for prefix in _PREFIXES if short.startswith(prefix))
        block = _IN_A_BLOCK.fullmatch(short)
        predicts = short.startswith("mtp.") or bool(block and 0 <= int(block[2]) - config.blocks < config.predictors)
        if (nest or not is_nested or short.startswith("lm_head.")) and not predicts and not _BUFFERS.fullmatch(short):
            short_names[name] = short
    return short_names


def text_arrays(arrays: Iterable[LazyArray], config: ConfigReader) -> dict[str, LazyArray]:
    """By those short names."""
    arrays, found = list(arrays), {}
    short_names = text_names([array.name for array in arrays], config)
    for array in (array for array in arrays if array.name in short_names):
        if (short := short_names[array.name]) in found:
            raise SurgeryError(f"its weights hold {short} twice.")
        found[short] = array
    return found


def with_experts_stacked(arrays: dict[str, LazyArray]) -> dict[str, LazyArray]:
    others, experts = {}, defaultdict[tuple[str, str], dict[int, LazyArray]](dict)
    for name, array in arrays.items():
        if expert := _OF_AN_EXPERT.fullmatch(name):
            experts[expert[1], expert[3]][int(expert[2])] = array
        else:
            others[name] = array
    for (start, end), by_number in experts.items():
        for number in (number for number in range(len(by_number)) if number not in by_number):
            raise SurgeryError(f"its weights lack {start}{number}.{end}.")
        if start + end in others:
            raise SurgeryError(f"its weights hold {start}{end} twice.")
        others[start + end] = stacked([by_number[number] for number in range(len(by_number))])
    return others


def renamed(arrays: dict[str, LazyArray], config: ConfigReader) -> dict[str, LazyArray]:
    """By GGUF name. Every tensor must find a place, and one of its own."""
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == config.architecture)
    usual, found = gguf.TensorNameMap(architecture, 1), {}

    def look_up(name: str) -> str | None:
        return next(filter(None, (usual.get_name(prefix + name, (".weight", ".bias")) for prefix in _PREFIXES)), None)

    def in_a_block(layers: str, local: str) -> str | None:
        for ending, name in _ENDINGS.items():
            if match := ending.fullmatch(local):
                return match.expand(name)
        return (look_up(f"{layers}.0.{local}") or "").removeprefix("blk.0.")

    for short, array in arrays.items():
        if block := _IN_A_BLOCK.fullmatch(short):
            local = in_a_block(block[1], block[3])
            name = local and f"blk.{block[2]}.{local if config.has_experts else local.replace('_shexp', '')}"
        else:
            name = look_up(short)
        if not name or name in found:
            raise no_place(array, config.architecture)
        found[name] = array
    return found


def no_place(array: LazyArray, architecture: str) -> SurgeryError:
    return SurgeryError(f"its tensor {array.name} has no place in a {architecture} GGUF.")


def lacking(name: str, arrays: dict[str, LazyArray]) -> SurgeryError:
    """Names what is missing as the checkpoint would, going by its other blocks."""
    digits = re.compile(r"\.\d+\.")
    if number := digits.search(name):
        for other, array in arrays.items():
            if digits.sub(number[0], other) == name:
                return SurgeryError(f"its weights lack {digits.sub(number[0], array.name, 1).removeprefix('model.')}.")
    return SurgeryError(f"its weights lack {HEAD if name == 'output.weight' else name}.")
