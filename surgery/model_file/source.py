"""Where weights come from: a GGUF, a checkpoint that is read as one, or a lazy transform of another source."""

from pathlib import Path
from typing import Any, Protocol

import gguf
import numpy as np
from numpy.typing import NDArray

from surgery.model_file.header import Field, TensorInfo


class TensorSource(Protocol):
    """A model's keys and tensors, with GGUF's names, types and layouts. A subclass gives `data` and the check."""

    path: Path  # by which messages name it
    fields: dict[str, Field]
    tensors: dict[str, TensorInfo]

    def data(self, name: str) -> NDArray[np.uint8]:
        """A tensor's bytes, flat and read-only. They may be made anew at each call."""

    def is_lazy(self, name: str) -> bool:
        """Whether `data` should be asked for at each use, since keeping every such tensor would fill the memory."""
        return False

    def run_at(self, name: str, offset: int) -> tuple[int, NDArray[np.uint8]]:
        """For streaming: some of a tensor's bytes that include this offset, after the offset at which they start."""
        return 0, self.data(name)

    def check_unchanged(self) -> None:
        """Refuse if what it reads was written, replaced or removed after it was opened. Ask before saving a result."""

    def check_unwritten(self) -> None:
        """The same, for a source that cannot tell whether the bytes that `data` gave are still good."""
        self.check_unchanged()

    def values(self, name: str) -> NDArray[np.float32]:
        """A tensor decoded, in its shape."""
        tensor = self.tensors[name]
        return gguf.dequantize(self.data(name), tensor.type).reshape(tensor.shape)

    def get(self, key: str, default: Any = None) -> Any:
        """A key's value as a Python number, bool, str or list. Lists are shared between calls: do not change them."""
        return self.fields[key].value if key in self.fields else default

    @property
    def architecture(self) -> str:
        """`general.architecture`, or "" where there is none."""
        name = self.get("general.architecture")
        return name if isinstance(name, str) else ""
