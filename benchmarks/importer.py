"""The memory that importing a large sharded checkpoint takes: `python -m benchmarks.importer`.

The checkpoint has Qwen3-30B-A3B's shapes, in sparse files. Its GGUF is really written, and then deleted.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.rewrite import MEASURE, SURGERY
from surgery.support.console import human_bytes
from testkit.checkpoints import tokenizer_json

WORDS, WIDTH, HEADS, KV_HEADS, HEAD, EXPERTS, EXPERT_WIDTH = 151_936, 2048, 32, 4, 128, 128, 768
Shapes = dict[str, tuple[int, ...]]


def block_shapes(index: int) -> Shapes:
    shapes: Shapes = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (WIDTH,)),
        **dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (HEAD,)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (KV_HEADS * HEAD, WIDTH)),
        "self_attn.q_proj": (HEADS * HEAD, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD),
        "mlp.gate": (EXPERTS, WIDTH),
    }
    for expert in range(EXPERTS):
        shapes |= {f"mlp.experts.{expert}.{part}_proj": (EXPERT_WIDTH, WIDTH) for part in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj"] = (WIDTH, EXPERT_WIDTH)
    return {f"model.layers.{index}.{name}.weight": shape for name, shape in shapes.items()}


def write_sparse_shard(path: Path, shapes: Shapes) -> None:
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)


def write_checkpoint(folder: Path, blocks: int) -> int:
    """Returns the bytes of its weights."""
    outside: Shapes = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (WORDS, WIDTH))
    shards = [outside | {"model.norm.weight": (WIDTH,)}, *map(block_shapes, range(blocks))]
    weight_map: dict[str, str] = {}
    folder.mkdir()
    for number, shapes in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_sparse_shard(folder / name, shapes)
        weight_map |= dict.fromkeys(shapes, name)
    config = {
        **{"model_type": "qwen3_moe", "vocab_size": WORDS, "hidden_size": WIDTH, "intermediate_size": 6144},
        **{"num_hidden_layers": blocks, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS},
        **{"head_dim": HEAD, "num_experts": EXPERTS, "num_experts_per_tok": 8, "norm_topk_prob": True},
        "moe_intermediate_size": EXPERT_WIDTH,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json(WORDS)))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@click.command()
@click.option("--blocks", default=7, show_default=True, help="Of the model's 48. Each takes 1.2 GiB of disk.")
@click.option("--folder", type=click.Path(file_okay=False, exists=True), help="Where the files go.")
def main(blocks: int, folder: str | None) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        checkpoint, cache = Path(scratch, "checkpoint"), Path(scratch, "cache")
        size = write_checkpoint(checkpoint, blocks)
        command = [sys.executable, "-c", MEASURE, *SURGERY, "inspect", str(checkpoint)]
        peak = int(subprocess.check_output(command, env=os.environ | {"GGUF_SURGERY_CACHE": str(cache)}).split()[1])
        (written,) = cache.rglob("*.gguf")
        click.echo(
            f"{human_bytes(size)} in {blocks + 1} shards became a GGUF of {human_bytes(written.stat().st_size)}, with "
            f"at most {human_bytes(peak if sys.platform == 'darwin' else peak << 10)} resident, mapped files included."
        )


if __name__ == "__main__":
    main()
