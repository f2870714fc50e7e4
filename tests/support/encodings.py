"""`Requantise` edits with real bytes, for the types that `gguf` can write."""

import gguf

from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.plan.edits import Requantise
from surgery.plan.requantising import requantisable


def encoded(path, name, type_name):
    file = ModelFile.open(path)
    tensor = file.tensors[name]
    values = gguf.dequantize(file.data(name).reshape(*tensor.shape[:-1], -1), tensor.type)
    return Requantise(name, type_name, gguf.quantize(values, gguf.GGMLQuantizationType[type_name]).view("uint8"))


def mixed(path, types=("Q4_0", "Q8_0", "Q4_0", "F16")):
    """An edit for every matrix, with the types in turn."""
    tensors = requantisable(Anatomy.of(ModelFile.open(path)))
    return [encoded(path, tensor.name, types[index % len(types)]) for index, tensor in enumerate(tensors)]
