"""Another source with some of its tensors changed. Nothing is computed until it is read, and nothing is kept."""

from collections.abc import Callable, Mapping

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from surgery.model_file.header import TensorInfo
from surgery.model_file.source import TensorSource
from surgery.support.errors import SurgeryError

Transform = Callable[[NDArray[np.float32]], np.ndarray]  # of a tensor's values, to others of the same shape


class Transformed(TensorSource):
    """A changed tensor is F32, so that it is rounded only once, by whatever encodes it. The rest keep their bytes."""

    def __init__(self, source: TensorSource, transforms: Mapping[str, Transform]) -> None:
        self._source, self._transforms = source, dict(transforms)
        self.path, self.fields, self.tensors = source.path, source.fields, dict(source.tensors)
        for name in transforms:
            if name not in source.tensors:
                raise SurgeryError(f"cannot transform {name}: {source.path} has no such tensor.")
            self.tensors[name] = TensorInfo.of(name, GGMLQuantizationType.F32, source.tensors[name].shape)

    def data(self, name: str) -> NDArray[np.uint8]:
        if name not in self._transforms:
            return self._source.data(name)
        values = np.ascontiguousarray(self._transforms[name](self._source.values(name)), np.float32)
        if values.shape != (shape := self.tensors[name].shape):
            raise SurgeryError(f"the transform of {name} gives the shape {list(values.shape)}, not {list(shape)}.")
        data = values.reshape(-1).view(np.uint8)
        data.flags.writeable = False
        return data

    def is_lazy(self, name: str) -> bool:
        return name not in self._transforms and self._source.is_lazy(name)

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def check_unwritten(self) -> None:
        self._source.check_unwritten()
