"""Trains a factor for each row of a file's matrices on its KLD, with the codes frozen.

A file is far closer on the text that it was encoded for than on any other, so only text that it has not met can teach
it. Each batch is used once for the same reason.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from ablation.fit.calibration import tensors_of
from ablation.fit.encode_pass import Destination, variant_of
from ablation.fit.encoding import fresh_edit, matrix_of
from ablation.fit.weighing import with_gradients
from ablation.walk import Ids, Walk, batched
from engine.encoding.rescaling import can_rescale, rescaled
from engine.encoding.tensor import as_trained
from engine.host import return_freed_memory
from engine.network import Network
from surgery.plan.edits import Requantise
from surgery.support.console import progress

if TYPE_CHECKING:
    from engine.torch.distilling import Student

_RATE = 0.005  # times the root of the KLD, since the noise of the steps adds a KLD that goes by its square
_WARMING_STEPS = 4
Logs = Mapping[str, np.ndarray]  # by tensor, [experts or 1, rows]: the logarithm of each row's factor


def rate_for(kld: float) -> float:
    return float(f"{_RATE * math.sqrt(min(kld, 1)):.2g}")


def trainable(parent: Network, file: Destination) -> list[str]:
    """The blocks' rounded matrices. The head's rows for tokens that the text lacks would all drift one way."""
    names = (name for step in parent.steps if not file.structure.is_cut(step) for name in tensors_of(step))
    return [
        name
        for name in dict.fromkeys(names)
        if name in file.types
        and can_rescale(file.types[name])
        and as_trained(matrix_of(parent.source, name), file.types[name]) is None
    ]


def with_factors(file: Destination, name: str, logs: Logs) -> Requantise:
    edit = file.edit(name)
    assert edit.packed is not None
    return fresh_edit(name, edit.type_name, rescaled(edit.packed, edit.type_name, np.exp(logs[name])))


@dataclass
class Descent:
    """RMSprop, but for one thing: a row that the loss hardly feels moves little, since its gradient is mostly noise."""

    rate: float
    logs: dict[str, np.ndarray]
    squares: dict[str, np.ndarray] = field(default_factory=dict)  # the mean of the gradients'
    taken: int = 0

    @classmethod
    def start(cls, parent: Network, file: Destination, rate: float) -> "Descent":
        shapes = {name: parent.source.tensors[name].shape for name in trainable(parent, file)}
        return cls(rate, {name: np.zeros((math.prod(n[:-2]), n[-2]), np.float32) for name, n in shapes.items()})

    def take(self, gradients: Logs, steps: int) -> None:
        """Every batch counts alike, since a few tokens make most of the KLD. One that is not finite counts for none."""
        rate = self.rate * min(1, (self.taken + 1) / _WARMING_STEPS) * (1 - self.taken / steps)
        self.taken += 1
        length = math.sqrt(sum(np.square(one, dtype=np.float64).sum() for one in gradients.values()))
        for name, gradient in gradients.items() if 0 < length < math.inf else ():
            unit, squares = gradient / np.float32(length), self.squares.get(name, 0)
            self.squares[name] = squares = squares + (np.square(unit) - squares) / self.taken
            self.logs[name] -= rate * unit / (np.sqrt(squares + squares.mean()) + 1e-20)


class Teacher:
    """The parent's last stream on some text, which serves every file of a ladder. A batch has that many rows."""

    def __init__(self, parent: Network, windows: Ids, ctx: int, rows: int) -> None:
        self._parent, self._ctx, self.batches = parent, ctx, batched(windows, ctx, rows)

    @cached_property
    def _states(self) -> list[np.ndarray]:
        walk = Walk(self._parent, self.batches, self._ctx)
        walk.take(self._parent.steps[-1])
        return [np.array(self._parent.ops.download(stream.x)) for stream in walk.streams]

    def _student(self, file: Destination) -> "Student":
        from engine.torch.distilling import Student

        return Student(with_gradients(self._parent), partial(variant_of, file), self._ctx)

    def kld(self, file: Destination, logs: Logs) -> float:
        student, lessons = self._student(file), zip(self.batches, self._states, strict=True)
        return sum(student.total_kld(ids, state, logs) for ids, state in lessons) / sum(map(len, self._states))

    def teach(self, file: Destination, descent: Descent) -> Iterator[None]:
        """Take the steps that are left, with a pause after each."""
        student, steps = self._student(file), len(self.batches)
        with progress("Training scales", steps - descent.taken) as advance:
            for number in range(descent.taken, steps):
                descent.take(student.gradients(self.batches[number], self._states[number], descent.logs), steps)
                return_freed_memory()
                advance(1)
                yield
