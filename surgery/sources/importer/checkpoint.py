"""A safetensors model, read as a GGUF. Matrices keep their precision; vectors become F32, which is exact."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 - gives NumPy the bfloat16 type, which safetensors asks it for
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from surgery.anatomy import survey
from surgery.anatomy.roles import split_name, stem_of
from surgery.loading.constants import read_constants
from surgery.loading.keys import Keys, Refusal
from surgery.loading.tensors import Shape, applied_tensors
from surgery.model_file.header import Field, TensorInfo
from surgery.model_file.source import TensorSource
from surgery.sources.importer.config import ModelConfig, read_config
from surgery.sources.importer.generation import read_generation, sampling_keys
from surgery.sources.importer.source import read_json
from surgery.sources.importer.vocabulary import tokenizer_keys
from surgery.support import hashing
from surgery.support.errors import SurgeryError

_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
}
_ALWAYS_F32 = ("position_embd.weight", "ffn_gate_inp.weight")  # as llama.cpp's converter has them
# Causal masks and RoPE frequencies, which older checkpoints saved and `transformers` recomputes.
_BUFFERS = re.compile(r".*\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq")
_NUMBER = re.compile(r"\.\d+\.")
_EMBEDDING, _OUTPUT, _HEAD = "token_embd.weight", "output.weight", "lm_head.weight"
# An import's hash depends on the order of its tensors. Any other stem follows these.
_ORDER = (
    *("token_embd", "position_embd", "attn_norm", "attn_qkv", "attn_q", "attn_k", "attn_v", "attn_output"),
    *("attn_q_norm", "attn_k_norm", "ffn_norm", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
    *("ffn_gate", "ffn_up", "ffn_down", "output_norm", "output"),
)


class CheckpointHeader:
    """What the config and the tokenizer say. It comes first, so that a refusal does not wait for the weights."""

    def __init__(self, folder: Path, name: str) -> None:
        config, generation = read_json(folder / "config.json"), read_generation(folder)
        self.config = read_config(config)
        self.path, self.architecture = folder, self.config.architecture
        keys = {
            "general.name": name,
            **sampling_keys(generation),
            **{f"{self.architecture}.{key}": value for key, value in self.config.keys.items()},
            **tokenizer_keys(folder, config, generation, self.config.vocabulary),
        }
        self.fields = {key: _field(value) for key, value in keys.items()}
        self.tensors: dict[str, TensorInfo] = {}
        self.anatomy = survey(self)
        self.shapes = self._shapes()

    def _shapes(self) -> dict[str, Shape]:
        """Of the tensors that the loader will ask for, in the file's order."""
        try:
            shapes = applied_tensors(self.anatomy, read_constants(Keys(self.anatomy)))
        except Refusal as refusal:
            raise SurgeryError(f"{refusal}.") from None
        shapes[_OUTPUT] = shapes[_EMBEDDING]
        for name, shape in list(shapes.items()):
            if _stem(name) in self.config.biased:
                shapes[name.replace(".weight", ".bias")] = shape[:1]
        return {name: shapes[name] for name in sorted(shapes, key=_file_order)}


@dataclass(frozen=True)
class _Stored:
    file: Path
    name: str
    dtype: str
    shape: Shape

    def load(self) -> np.ndarray:
        # Opened anew each time, so that the pages of tensors already read do not stay mapped.
        with safe_open(self.file, "np") as file:
            return file.get_tensor(self.name)


@dataclass(frozen=True)
class _Origin:
    """A GGUF tensor is one of the `parts` equal runs of a stored tensor's rows."""

    stored: _Stored
    part: int = 0
    parts: int = 1


class Checkpoint(TensorSource):
    """Opening one checks that its files hold exactly what its config implies. A tensor is read when it is asked for."""

    def __init__(self, header: CheckpointHeader, weight_files: list[Path]) -> None:
        self.path, self._header, self._files = header.path, header, weight_files
        self._fingerprint = hashing.fingerprint(weight_files)
        self.tensors = {}
        self._readers: dict[str, Callable[[], np.ndarray]] = {}
        if (freqs := header.config.rope_freqs) is not None:
            self._add("rope_freqs.weight", "F32", freqs.shape, freqs.copy)
        origins = _match(header, _index(weight_files))
        for name, shape in header.shapes.items():
            if name in origins:
                self._add_stored(name, shape, origins[name])
            elif name != _OUTPUT or not header.config.tied:
                raise SurgeryError(f"its weights lack {_spelling(name, origins)}.")
        # Some checkpoints store a tied matrix twice. If the copies differ, `transformers` keeps both.
        twice = header.config.tied and _OUTPUT in origins
        if twice and np.array_equal(self._readers[_EMBEDDING](), self._readers[_OUTPUT]()):
            del self.tensors[_OUTPUT]
        matrices = Counter(tensor.type.name for tensor in self.tensors.values() if len(tensor.shape) > 1)
        self.fields = {
            "general.architecture": Field.string(header.architecture),
            "general.file_type": Field.number(GGUFValueType.UINT32, _FILE_TYPES[matrices.most_common(1)[0][0]]),
            **header.fields,
        }

    def data(self, name: str) -> NDArray[np.uint8]:
        dtype = np.float32 if self.tensors[name].type == GGMLQuantizationType.F32 else None
        data = np.ascontiguousarray(self._readers[name](), dtype).reshape(-1).view(np.uint8)
        data.flags.writeable = False
        return data

    def check_unchanged(self) -> None:
        now = hashing.fingerprint([path for path in self._files if path.exists()])
        if not hashing.same_contents(now, self._fingerprint):
            raise SurgeryError(f"the weights in {self.path} changed while they were being read.")

    def _add(self, name: str, kind: str, shape: Shape, read: Callable[[], np.ndarray]) -> None:
        self.tensors[name], self._readers[name] = TensorInfo.of(name, GGMLQuantizationType[kind], shape), read

    def _add_stored(self, name: str, shape: Shape, origin: _Origin) -> None:
        stored, anatomy = origin.stored, self._header.anatomy
        read, implied = stored.load, shape
        if origin.parts > 1:
            read, implied = partial(_rows, origin), (*shape[:-2], origin.parts * shape[-2], shape[-1])
        elif self._header.config.rules.style == "gpt2" and split_name(name):
            read, implied = lambda: stored.load().T, shape[::-1]
        elif anatomy.family.adjacent_rope and _stem(name) in ("attn_q", "attn_k"):
            if "_proj." not in stored.name:  # under Meta's own names, the rows are in another order
                raise _no_place(stored, self._header.config)
            read = partial(_interleaved, stored, anatomy.blocks[0].head_size)
        if stored.shape != implied:
            raise SurgeryError(f"its {stored.name} has shape {stored.shape}; its config implies {implied}.")
        if stored.dtype not in _FILE_TYPES:
            raise SurgeryError(f"its {stored.name} is {stored.dtype}, and the importer takes F32, F16 and BF16.")
        self._add(name, "F32" if len(shape) == 1 or name.endswith(_ALWAYS_F32) else stored.dtype, shape, read)


def _rows(origin: _Origin) -> np.ndarray:
    return np.split(origin.stored.load(), origin.parts, axis=-2)[origin.part]


def _interleaved(stored: _Stored, head_size: int) -> np.ndarray:
    """The GGUF's RoPE pairs adjacent rows, where the checkpoint's pairs the two halves of a head."""
    return stored.load().reshape(-1, 2, head_size // 2, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)


def _index(weight_files: list[Path]) -> dict[str, _Stored]:
    stored = {}
    for path in weight_files:
        try:
            with safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    part, short = file.get_slice(name), _short(name)
                    if short in stored:
                        raise SurgeryError(f"its weights hold {short} twice.")
                    stored[short] = _Stored(path, name, part.get_dtype(), tuple(part.get_shape()))
        except SafetensorError as error:
            raise SurgeryError(f"its {path.name} is damaged or cut short ({error}).") from error
    return stored


def _match(header: CheckpointHeader, stored: Mapping[str, _Stored]) -> dict[str, _Origin]:
    """By GGUF name. Every stored tensor must find a place, and one of its own."""
    rules, origins = header.config.rules, {}
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == header.architecture)
    names = gguf.TensorNameMap(architecture, len(header.anatomy.blocks))
    prefix = "transformer." if rules.style == "gpt2" else "model."
    for short, tensor in stored.items():
        if _BUFFERS.fullmatch(short):
            continue
        layer = re.fullmatch(r"layers\.(\d+)\.(.+)\.weight", short)
        if layer and layer[2] in rules.fused:
            places = [f"blk.{layer[1]}.{stem}.weight" for stem in rules.fused[layer[2]]]
        else:
            places = [names.get_name(short if short == _HEAD else prefix + short, (".weight", ".bias")) or ""]
        for part, name in enumerate(places):
            if name not in header.shapes or name in origins:
                raise _no_place(tensor, header.config)
            origins[name] = _Origin(tensor, part, len(places))
    return origins


def _no_place(stored: _Stored, config: ModelConfig) -> SurgeryError:
    return SurgeryError(f"its tensor {stored.name} has no place in a {config.architecture} GGUF.")


def _spelling(name: str, origins: Mapping[str, _Origin]) -> str:
    """What the checkpoint would call a tensor that it lacks, going by its other blocks."""
    if number := _NUMBER.search(name):
        for other, origin in origins.items():
            if _NUMBER.sub(number[0], other) == name:
                return _NUMBER.sub(number[0], _short(origin.stored.name))
    return _HEAD if name == _OUTPUT else name


def _short(name: str) -> str:
    return re.sub(r"^(model|transformer)\.", "", name)


def _stem(name: str) -> str:
    parts = split_name(name)
    return stem_of(parts[1] if parts else name)


def _file_order(name: str) -> tuple[float, int, bool]:
    block, _ = split_name(name) or (math.inf if name.startswith("output") else -1, name)
    stem = _stem(name)
    return block, _ORDER.index(stem) if stem in _ORDER else len(_ORDER), name.endswith(".bias")


def _field(value: Any) -> Field:
    """An int is UINT32 and a list of them INT32, as llama.cpp's converter writes them."""
    if isinstance(value, str):
        return Field.string(value)
    if isinstance(value, list):
        return (
            Field.strings(value) if isinstance(value[0], str) else Field.array(GGUFValueType.get_type(value[0]), value)
        )
    if isinstance(value, np.generic):
        return Field.number(GGUFValueType[value.dtype.name.upper()], value.item())
    return Field.number(GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value), value)
