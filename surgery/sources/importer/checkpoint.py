"""A safetensors model, read as a GGUF. Matrices keep their precision; vectors become F32, which is exact."""

import math
import threading
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import gguf
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from surgery.anatomy import survey
from surgery.anatomy.roles import split_name, stem_of
from surgery.loading.constants import XIELU, read_constants
from surgery.loading.keys import Keys, Refusal
from surgery.loading.tensors import Shape, applied_tensors
from surgery.model_file.header import Field, TensorInfo
from surgery.model_file.source import TensorSource
from surgery.sources.importer import naming
from surgery.sources.importer.arrays import DTYPES, FLOATS, LazyArray, constant
from surgery.sources.importer.card import card_keys
from surgery.sources.importer.generation import read_generation, sampling_keys
from surgery.sources.importer.layouts import Arrangement
from surgery.sources.importer.quantised import dequantised, read_quantisation
from surgery.sources.importer.readers import read_config, text_config
from surgery.sources.importer.source import CONFIG, read_json
from surgery.sources.importer.stored import WeightFile
from surgery.sources.importer.vocabulary import first_tokenizer_keys, tokenizer_keys
from surgery.support import hashing
from surgery.support.errors import SurgeryError

LEAST_KEPT_BYTES = 64 << 20  # of the tensors that were made, so that a small model's are made only once
_FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
    "MXFP4": gguf.LlamaFileType.MOSTLY_MXFP4_MOE,
}
_EMBEDDING, _OUTPUT, _FUSED_EXPERTS = "token_embd.weight", "output.weight", "ffn_gate_up_exps.weight"
# An import's hash depends on the order of its tensors. Any other stem follows these.
_ORDER = (
    *("token_embd", "position_embd", "attn_norm", "attn_qkv", "attn_q", "attn_k", "attn_v", "attn_output"),
    *("attn_q_norm", "attn_k_norm", "ffn_norm", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
    *("ffn_gate", "ffn_up", "ffn_down", "output_norm", "output"),
)


class CheckpointHeader:
    """What the config and the tokenizer say, which needs none of the weights."""

    def __init__(self, folder: Path) -> None:
        whole = read_json(folder / CONFIG)
        self.folder, self._settings = folder, text_config(whole)
        self.has_tower = any(whole.get(f"{sense}_config") for sense in ("vision", "audio"))
        self.config = config = read_config(self._settings)
        self.fp8_block = read_quantisation(config.settings)
        self.model_keys = {f"{config.architecture}.{key}": value for key, value in config.keys.items()}
        generation = read_generation(folder)
        self._sampling = sampling_keys(generation)
        self._tokenizer = tokenizer_keys(folder, self._settings, generation, config.vocabulary, config.rules)

    def keys(self, *, with_card: bool) -> dict[str, Any]:
        return (card_keys(self.folder) if with_card else {}) | self._sampling | self.model_keys | self._tokenizer

    def first_keys(self) -> dict[str, Any]:
        """Those that the first release wrote. Its records name a parent by the hash of a file with these."""
        return self.model_keys | first_tokenizer_keys(self.folder, self._settings, self.config.vocabulary)


@dataclass
class _BareHeader:
    """A header with only the names of its optional tensors, from which the loader says what it must hold."""

    path: Path
    architecture: str
    fields: dict[str, Field]
    tensors: dict[str, TensorInfo]


class Checkpoint(TensorSource):
    """Opening one checks that its files hold exactly what its config implies.

    A tensor that needs no change is a view of its file. Any other is made when it is asked for, and no more than a
    block of those are kept.
    """

    def __init__(self, header: CheckpointHeader, files: list[WeightFile], name: str, *, with_card: bool) -> None:
        self.path, self.header, self._files = header.folder, header, files
        self.weights = [file.path for file in files if file.path]
        self._fingerprint = hashing.fingerprint(self.weights)
        stored = naming.text_arrays((array for file in files for array in file.arrays()), header.config)
        stored = naming.renamed(naming.with_experts_stacked(dequantised(stored, header.fp8_block)), header.config)
        self._learnt_keys = _xielu_keys(stored, header.config.blocks) if header.config.family.xielu else {}
        self._arrays = self._arranged(stored)
        self.tensors = {name: _info(name, array) for name, array in self._arrays.items()}
        self.fields = self.fields_with(name, header.keys(with_card=with_card))

        by_block = Counter[object]()
        for tensor in (tensor for tensor in self.tensors.values() if self.is_lazy(tensor.name)):
            by_block[(split_name(tensor.name) or [tensor.name])[0]] += tensor.nbytes
        self._room = max(LEAST_KEPT_BYTES, *by_block.values(), 0)
        self._kept: dict[str, NDArray[np.uint8]] = {}  # the last that was asked for comes last
        self._in_use = WeakValueDictionary[str, NDArray[np.uint8]]()
        self._making = threading.Lock()

    def fields_with(self, name: str, keys: dict[str, Any]) -> dict[str, Field]:
        matrices = Counter(
            tensor.type.name for tensor in self.tensors.values() if len(tensor.shape) > 1 and ".bias" not in tensor.name
        )
        file_type = _FILE_TYPES["MXFP4" if "MXFP4" in matrices else matrices.most_common(1)[0][0]]
        first = {"general.architecture": self.header.config.architecture, "general.file_type": int(file_type)}
        return {
            key: _field(value) for key, value in (first | {"general.name": name} | keys | self._learnt_keys).items()
        }

    def is_lazy(self, name: str) -> bool:
        return self._arrays[name].mapped is None

    def data(self, name: str) -> NDArray[np.uint8]:
        if (mapped := self._arrays[name].mapped) is not None:
            return mapped
        with self._making:
            data = self._in_use.get(name)
            self._kept.pop(name, None)
            while self._kept and sum(map(len, self._kept.values())) + self.tensors[name].nbytes > self._room:
                del self._kept[next(iter(self._kept))]
            if data is None:
                data = self._in_use[name] = self._make(name)
            self._kept[name] = data
            return data

    def run_at(self, name: str, offset: int) -> tuple[int, NDArray[np.uint8]]:
        array = self._arrays[name]
        row_bytes = self.tensors[name].nbytes // array.shape[0]
        first = offset // row_bytes // array.run_length * array.run_length
        values = array.read(first, min(first + array.run_length, array.shape[0]))
        return first * row_bytes, np.ascontiguousarray(values, DTYPES[array.kind]).reshape(-1).view(np.uint8)

    def check_unchanged(self) -> None:
        now = hashing.fingerprint([path for path in self.weights if path.exists()])
        if not hashing.same_contents(now, self._fingerprint) or any(f.map and f.map.has_changed() for f in self._files):
            raise SurgeryError(
                f"the weights in {self.path} changed while they were being read, so nothing computed since was kept. "
                "Put the same files back, and try again once nothing is writing them."
            )

    def _make(self, name: str) -> NDArray[np.uint8]:
        data, done = np.empty(self.tensors[name].nbytes, np.uint8), 0
        while done < len(data):
            run = self.run_at(name, done)[1]
            data[done : done + len(run)] = run
            done += len(run)
        data.flags.writeable = False
        return data

    def _arranged(self, stored: dict[str, LazyArray]) -> dict[str, LazyArray]:
        config = self.header.config
        stored |= {name: constant(name, values) for name, values in config.constants.items()}
        if config.tied and config.family.untied and _EMBEDDING in stored:
            stored.setdefault(_OUTPUT, stored[_EMBEDDING])
        optional = [*config.optional, *config.constants]
        if not config.tied or _OUTPUT in stored:
            optional.append(_OUTPUT)
        if config.rules.keeps_experts_fused and any(name.endswith(_FUSED_EXPERTS) for name in stored):
            optional.append(_FUSED_EXPERTS)
        names = [
            *optional,
            *(f"blk.{index}.{name}" for index in range(config.keys["block_count"]) for name in optional),
        ]
        fields = {key: _field(value) for key, value in (self.header.model_keys | self._learnt_keys).items()}
        fields[f"{config.architecture}.vocab_size"] = _field(config.vocabulary)
        tensors = {name: TensorInfo.of(name, GGMLQuantizationType.F32, ()) for name in names}
        anatomy = survey(_BareHeader(self.path, config.architecture, fields, tensors))
        try:
            for fault in filter(None, (block.recurrence and block.recurrence.fault() for block in anatomy.blocks)):
                raise Refusal(fault)
            shapes: dict[str, Shape] = applied_tensors(anatomy, read_constants(Keys(anatomy)))
        except Refusal as refusal:
            raise SurgeryError(f"{refusal}.") from None
        arrays = Arrangement(
            stored, {name: shapes[name] for name in sorted(shapes, key=_file_order)}, anatomy, config
        ).arrays()
        # Some checkpoints store a tied matrix twice. If the copies differ, `transformers` keeps both.
        twice = config.tied and _OUTPUT in arrays and not config.family.untied
        if twice and (len(self.weights) < len(self._files) or _are_equal(arrays[_EMBEDDING], arrays[_OUTPUT])):
            del arrays[_OUTPUT]
        return arrays


def _xielu_keys(stored: dict[str, LazyArray], blocks: int) -> dict[str, Any]:
    """A checkpoint has these as tensors, which are taken out of `stored`."""
    tensors = {key: [f"blk.{index}.{key}" for index in range(blocks)] for key in (f"xielu.{name}" for name in XIELU)}
    for name in chain(*tensors.values()):
        if name not in stored or stored[name].kind not in FLOATS:
            raise naming.lacking(name, stored)
    return {key: [float(stored.pop(name).expect((1,)).whole()[0]) for name in names] for key, names in tensors.items()}


def _are_equal(first: LazyArray, second: LazyArray) -> bool:
    for start in range(0, first.shape[0], first.run_length):
        ours, theirs = (array.read(start, min(start + first.run_length, first.shape[0])) for array in (first, second))
        is_copy = ours.dtype == theirs.dtype and np.array_equal(ours.view(np.uint8), theirs.view(np.uint8))
        if not is_copy and not np.array_equal(ours, theirs):
            return False
    return True


def _info(name: str, array: LazyArray) -> TensorInfo:
    kind = GGMLQuantizationType[array.kind]
    return TensorInfo.of(name, kind, (*array.shape[:-1], array.shape[-1] * GGML_QUANT_SIZES[kind][0]))


def _file_order(name: str) -> tuple[float, int, bool, str]:
    block, local = split_name(name) or (math.inf if name.startswith("output") else -1, name)
    stem = stem_of(local)
    place = _ORDER.index(stem) if stem in _ORDER else -1 if stem.startswith("rope_") else len(_ORDER)
    return block, place, name.endswith(".bias"), name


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
    if type(value) is int and value >= 1 << 32:
        raise SurgeryError(f"its config.json implies a size of {value:,}, which a GGUF cannot hold.")
    return Field.number(GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value), value)
