"""Write the GGUF, one tensor in memory at a time. Matrices keep their precision; vectors become F32, which is exact."""

import math
import re
import shutil
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 - gives NumPy the bfloat16 type, which safetensors asks it for
import numpy as np
from safetensors import SafetensorError, safe_open

from surgery.sources.importer.config import Source, layout_of
from surgery.sources.importer.generation import read_generation, sampling_keys
from surgery.sources.importer.source import read_json
from surgery.sources.importer.vocabulary import tokenizer_keys
from surgery.support.atomic import whole_or_nothing
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError

_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
}
_ALWAYS_F32 = ("position_embd.weight", "ffn_gate_inp.weight")  # as llama.cpp's converter has them
# Causal masks and rotation speeds, which older checkpoints saved and `transformers` recomputes.
_BUFFERS = re.compile(r".*\.attn\.(masked_)?bias|.*rotary_emb\.inv_freq")


@dataclass(frozen=True)
class _Stored:
    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]

    def load(self) -> np.ndarray:
        # Opened anew each time, so that the pages of tensors already written do not stay mapped.
        with safe_open(self.file, "np") as file:
            return file.get_tensor(self.name)


class Conversion:
    """Creating one checks the config and the tokenizer, so that a refusal does not wait for the weights."""

    def __init__(self, folder: Path, name: str) -> None:
        config, generation = read_json(folder / "config.json"), read_generation(folder)
        self.layout = layout_of(config)
        self.keys = {
            "general.name": name,
            **sampling_keys(generation),
            **{f"{self.layout.architecture}.{key}": value for key, value in self.layout.keys.items()},
            **tokenizer_keys(folder, config, generation, self.layout.vocabulary),
        }

    def write(self, weight_files: list[Path], target: Path) -> Path:
        stored = _index(weight_files)
        sources = self._matched(stored)
        types = {name: _type_of(name, stored[source.name]) for name, source in sources.items()}
        writer = self._writer(Counter(types[name] for name in sources if len(sources[name].shape) > 1))
        if self.layout.rope_freqs is not None:
            freqs = self.layout.rope_freqs
            writer.add_tensor_info("rope_freqs.weight", freqs.shape, freqs.dtype, freqs.nbytes)
        total = 0
        for name, source in sources.items():
            dtype = np.dtype(np.float32 if types[name] == "F32" else np.uint16)
            shape = source.written_shape
            size = math.prod(shape) * dtype.itemsize
            writer.add_tensor_info(name, shape, dtype, size, gguf.GGMLQuantizationType[types[name]])
            total += size

        target.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(target.parent).free < total:
            raise SurgeryError(f"the cache has no room for {human_bytes(total)}; GGUF_SURGERY_CACHE moves it.")
        with whole_or_nothing(target) as partial, closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            if self.layout.rope_freqs is not None:
                writer.write_tensor_data(self.layout.rope_freqs)
            for name, source in sources.items():
                values = self._rearranged(stored[source.name].load(), source)
                writer.write_tensor_data(np.ascontiguousarray(values, np.float32 if types[name] == "F32" else None))
        return target

    def _matched(self, stored: dict[str, _Stored]) -> dict[str, Source]:
        """The tensors to write, once the files are known to hold exactly what the config implies."""
        sources = dict(self.layout.tensors)
        expected = {source.name for source in sources.values()}
        for name, tensor in stored.items():
            if name not in expected and not _BUFFERS.fullmatch(name):
                raise SurgeryError(f"its tensor {tensor.name} has no place in a {self.layout.architecture} GGUF.")
        embedding, output = sources["token_embd.weight"].name, sources["output.weight"].name
        if self.layout.tied and output not in stored:
            del sources["output.weight"]
        for source in sources.values():
            if source.name not in stored:
                raise SurgeryError(f"its weights lack {source.name}.")
            tensor = stored[source.name]
            if tensor.shape != source.shape:
                raise SurgeryError(f"its {tensor.name} has shape {tensor.shape}; its config implies {source.shape}.")
            if tensor.dtype not in _FILE_TYPES:
                raise SurgeryError(f"its {tensor.name} is {tensor.dtype}, and the importer takes F32, F16 and BF16.")
        # Some checkpoints store a tied matrix twice. If the copies differ, `transformers` keeps both.
        if self.layout.tied and output in stored and np.array_equal(stored[embedding].load(), stored[output].load()):
            del sources["output.weight"]
        return sources

    def _writer(self, matrix_types: Counter[str]) -> gguf.GGUFWriter:
        writer = gguf.GGUFWriter(None, self.layout.architecture)
        writer.add_file_type(_FILE_TYPES[matrix_types.most_common(1)[0][0]])
        for key, value in self.keys.items():
            if type(value) is int:
                writer.add_uint32(key, value)
            elif isinstance(value, np.generic):
                writer.add_key_value(key, value.item(), gguf.GGUFValueType[value.dtype.name.upper()])
            else:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        return writer

    def _rearranged(self, values: np.ndarray, source: Source) -> np.ndarray:
        if source.change == "transpose":
            return values.T
        if source.change in ("upper rows", "lower rows"):
            return np.split(values, 2, axis=-2)[source.change == "lower rows"]
        if source.change == "interleave":
            half = int(self.layout.keys["attention.key_length"]) // 2
            return values.reshape(-1, 2, half, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        return values


def _index(weight_files: list[Path]) -> dict[str, _Stored]:
    stored = {}
    for path in weight_files:
        try:
            with safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    part, short = file.get_slice(name), re.sub(r"^(model|transformer)\.", "", name)
                    if short in stored:
                        raise SurgeryError(f"its weights hold {short} twice.")
                    stored[short] = _Stored(path, name, part.get_dtype(), tuple(part.get_shape()))
        except SafetensorError as error:
            raise SurgeryError(f"its {path.name} is damaged or cut short ({error}).") from error
    return stored


def _type_of(name: str, tensor: _Stored) -> str:
    return "F32" if len(tensor.shape) == 1 or name.endswith(_ALWAYS_F32) else tensor.dtype
