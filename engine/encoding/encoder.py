"""What a fit asks of an encoder, wherever that computes. `host.py` is the definition, on the CPU's cores.

An `Array` is the back end's own, so an encoder on the same device copies nothing until it gives bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from engine.backend import Array, Matrix, Routing
from engine.encoding.peaks import Peak
from engine.encoding.waves import Wave

Factors = Any  # a factorised `Hessians`, in the encoder's own form


class InputTotals(NamedTuple):
    squares: np.ndarray  # float32 [experts, columns]: the sums, as llama.cpp's importance matrix has them
    counts: np.ndarray  # int64 [experts]: the rows in those
    peak: Peak


class InputMeter(Protocol):
    def add(self, x: Array, routing: Routing | None) -> None: ...
    def totals(self) -> InputTotals: ...


@dataclass(frozen=True)
class HessianShape:
    experts: int
    columns: int
    span: int  # the most columns that share a Hessian
    rows: int = 0  # of the matrix, if its products are to make up for misses
    pooled: bool = False  # the experts read the same channels, so one with few tokens can borrow from the others
    evenness: float = 0.0  # that share of the median input's energy is added to each, for a table that multiplies too


class Hessians(Protocol):
    """For each expert and span, the weighted sum of x x' over the rows of one input."""

    def add(self, x: Array, routing: Routing | None, weights: Array | None = None, misses: Array | None = None) -> None:
        """`weights` is [tokens], and `misses`, [tokens, rows], is what each token's product should grow by.

        With a routing, a slot weighs its token's weight times the square of its gate. Its share of the miss is its gate
        over the sum of its token's gates' squares: the least changes whose weighted sum is the miss.
        """

    def rescale(self, scales: np.ndarray) -> None:
        """As if each input had been that many times as large: float32 [experts or 1, columns]. There are no misses."""

    def factorise(self) -> Factors:
        """It uses up the sums, which must be finite."""


@dataclass(frozen=True, eq=False)
class Encoding:
    matrix: Matrix
    type_name: str
    factors: Factors | None  # with none, all columns count alike
    waves: Sequence[Wave] = ()  # the same for every expert; with none, no row makes up for another


class Encoder(Protocol):
    def meter(self, experts: int, columns: int) -> InputMeter: ...
    def hessians(self, shape: HessianShape) -> Hessians: ...
    def encode(self, encodings: Sequence[Encoding], tries: int) -> list[np.ndarray]:
        """The bytes of each: uint8 [..., rows, row bytes] on the host."""

    def errors(self, encodings: Sequence[Encoding], samples: Sequence[np.ndarray], tries: int) -> list[np.ndarray]:
        """For each, the squared error of each sampled row's products, for inputs whose mean squared length is 1.

        A sample is int [count, 2]: an expert and a row of it.
        """
