"""Finds the nearest point of a lattice's table, exhaustively and in every lane at once.

The distance is a weighted sum over columns, so points share partial sums. The table is unrolled, while compiling, into
straight code of about one minimum for each point. A distance is an integer whose low bits name the levels that made it,
so the least one also says which point it is.
"""

from collections.abc import Callable, Iterable
from functools import cache, reduce
from itertools import groupby
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from engine.cpu.simd.target import LANES
from engine.cpu.simd.vector import FLOATS, INTEGERS, address_of, as_singles, call_llvm, emit_fma, instructions
from engine.encoding.lanes import ROUNDER, RUN
from engine.encoding.lattices import LATTICES, Lattice
from engine.tensor_types.staging import INTEGER, Staged, StagedBlock

_BY_TABLE = {lattice.quant: lattice for lattice in LATTICES.values()}
Digits = tuple[int, ...]  # some of a point's columns, as places in `table_levels`


def table_number(lattice: Lattice) -> int:
    return list(_BY_TABLE).index(lattice.quant)


@instructions(types.void)
def move_to_nearest(builder: ir.IRBuilder, number: ir.Value, run: ir.Value, importance: ir.Value) -> None:
    """Replace the RUN finite vectors at `run` by points of that table. `importance` has a float32 for each, near 1."""
    done = builder.append_basic_block()
    switch = builder.switch(number, done)
    for case, lattice in enumerate(_BY_TABLE.values()):
        switch.add_case(case, block := builder.append_basic_block())
        builder.position_at_end(block)
        length = lattice.table.shape[1]
        for first in range(0, RUN, length):
            columns = range(first, first + length)
            slots = [address_of(builder, run, j * LANES, FLOATS) for j in columns]
            weights = [builder.load(builder.gep(importance, [INTEGER(j)])) for j in columns]
            x = [Staged(builder, builder.load(slot)) for slot in slots]
            for slot, level in zip(slots, _nearest(builder, lattice, x, weights), strict=True):
                builder.store(level.llvm, slot)
        builder.branch(done)
    builder.position_at_end(done)


def _nearest(builder: ir.IRBuilder, lattice: Lattice, x: list[Staged], weights: list[ir.Value]) -> list[Staged]:
    table, levels, block = lattice.table, lattice.table_levels.tolist(), StagedBlock(builder, None)
    bits = (len(levels) - 1).bit_length()
    name_bits = bits * len(x)
    ceiling = (1 << 32 - name_bits) // len(x) - 1  # of a term, so that no sum overflows
    # No term of the nearest point passes the whole distance to the smallest point, so that is scaled to the ceiling.
    gaps = [value - level for value, level in zip(x, table[np.square(table).sum(1).argmin()].tolist(), strict=True)]
    bound: Any = sum((gap * gap * Staged(builder, weight) for gap, weight in zip(gaps, weights, strict=True)), 0.01)
    scale = Staged(builder, builder.fdiv(as_singles(builder, INTEGER(ceiling)), bound.llvm))

    @cache
    def term(column: int, digit: int) -> Staged:
        gap = x[column] - levels[digit]
        weighted = gap * (scale * Staged(builder, weights[column]))
        rounded = emit_fma(builder, weighted.llvm, gap.llvm, FLOATS(ROUNDER))
        limit = builder.bitcast(FLOATS(ROUNDER + ceiling), INTEGERS)  # positive floats are in the order of their bits
        capped = _least([Staged(builder, builder.bitcast(rounded, INTEGERS)), Staged(builder, limit)])
        return capped << name_bits | digit << bits * column

    name = _least_sum(sorted(map(tuple, np.searchsorted(levels, table).tolist())), term)
    nearest = []
    for column in range(len(x)):
        digit, level = name >> bits * column & (1 << bits) - 1, levels[-1]
        for place in reversed(range(len(levels) - 1)):
            level = block.where(digit < place + 1, levels[place], level)
        nearest.append(level)
    return nearest


def _least_sum(points: list[Digits], term: Callable[[int, int], Staged]) -> Staged:
    """Over sorted points. First halves are a tree, and each second half is summed once for all that end in it."""
    half = len(points[0]) // 2

    @cache
    def total(column: int, digits: Digits) -> Staged:
        if len(digits) == 1:
            return term(column, digits[0])
        middle = len(digits) // 2
        return total(column, digits[:middle]) + total(column + middle, digits[middle:])

    @cache
    def best_end(ends: tuple[Digits, ...], shared: int) -> Staged:
        """Split by one column after another, since many beginnings then meet the same few ends."""
        if len(ends) == 1:
            return total(half, ends[0])
        return _least(best_end(tuple(alike), shared + 1) for _, alike in groupby(ends, lambda end: end[shared]))

    def best(rests: list[Digits], column: int) -> Staged:
        if column == half:
            return best_end(tuple(rests), 0)
        branches = groupby(rests, lambda rest: rest[0])
        return _least(term(column, digit) + best([rest[1:] for rest in alike], column + 1) for digit, alike in branches)

    return best(points, 0)


def _least(values: Iterable[Staged]) -> Staged:
    return reduce(
        lambda a, b: Staged(a.builder, call_llvm(a.builder, f"umin.v{LANES}i32", INTEGERS, a.llvm, b.llvm)), values
    )
