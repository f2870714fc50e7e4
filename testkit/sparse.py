"""Files with the real sizes of large models that take almost no disk: a true header, then a hole."""

import math
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from testkit.blueprint import Blueprint, header_writer, proportional_rope
from testkit.recurrent_blueprint import ALWAYS_F32
from testkit.synthetic import matrix_type


def sparse_model(path, blueprint, mix="Q4_0", keys=None, listed=None):
    """Write the header of `blueprint` as `llama-quantize` would type and order it. Every tensor reads as zeros.

    `listed` gives some tensors their type's name and their shape.
    """
    listed = listed or {}
    writer = header_writer(blueprint.header() | {"general.file_type": 2} | (keys or {}))
    payload = 0
    shapes = blueprint.shapes() | {name: shape for name, (_, shape) in listed.items()}
    for name, shape in sorted(shapes.items(), key=_by_block_then_name):
        is_matrix = len(shape) > 1 and not name.endswith(ALWAYS_F32)
        kind = Type[listed[name][0]] if name in listed else matrix_type(blueprint, name, mix) if is_matrix else Type.F32
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
        payload += writer.ggml_pad(size, 32)
    with closing(writer):
        writer.write_header_to_file(Path(path))
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    with Path(path).open("r+b") as file:
        file.truncate(writer.ggml_pad(Path(path).stat().st_size, 32) + payload)
    return Path(path)


def gemma4_31b(path, **options):
    """Gemma 4 31B Q4_0: 60 blocks, 833 tensors, 17.6 GB."""
    sliding = [block % 6 != 5 for block in range(60)]
    keys = {
        "embedding_length": 5376,
        "feed_forward_length": 21504,
        "attention.head_count": 32,
        "attention.head_count_kv": [16 if slides else 4 for slides in sliding],
        "attention.sliding_window": 1024,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
    }
    return sparse_model(path, _gemma4(sliding, keys, global_values=False), **options)


def gemma4_e4b(path, *, unused_kv, **options):
    """Gemma 4 E4B, with or without the K, V and K-norm that blocks 24 to 41 never read."""
    keys = {
        "embedding_length": 2560,
        "feed_forward_length": 10240,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.sliding_window": 512,
        "attention.shared_kv_layers": 18,
        "embedding_length_per_layer_input": 256,
    }
    return sparse_model(path, _gemma4([block % 6 != 5 for block in range(42)], keys, unused_kv=unused_kv), **options)


def _by_block_then_name(item):
    name = item[0]
    return int(name.split(".")[1]) if name.startswith("blk.") else -1, name


class _WithoutTokens(Blueprint):
    def header(self):
        keys = {self.full_key(key): value for key, value in self.keys.items()}
        return {"general.architecture": self.architecture, **keys}


def _gemma4(sliding, keys, **layout):
    shared = {
        "block_count": len(sliding),
        "context_length": 131_072,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window_pattern": sliding,
        **dict.fromkeys(["attention.key_length", "attention.value_length"], 512),
        **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa"], 256),
    }
    return _WithoutTokens("gemma4", shared | keys, 262_144, tied=True, constants=proportional_rope(512), **layout)
