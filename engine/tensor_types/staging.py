"""Turns a tensor type's decoder into LLVM instructions, by calling it with values that record what is done to them.

On the CPU the decoder's index is a constant NumPy vector, so all address arithmetic happens here, at compile time,
and what is left is a vector load, a shuffle and the bit operations. On a GPU the index is a staged scalar.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from engine.tensor_types.decoder import Block, Value

BYTE, WORD, INTEGER, SINGLE = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()


def lanes_of(value: ir.Value) -> int | None:
    return value.type.count if isinstance(value.type, ir.VectorType) else None


def element_of(value: ir.Value) -> ir.Type:
    return value.type.element if lanes_of(value) else value.type


def shaped_like(value: ir.Value, element: ir.Type) -> ir.Type:
    lanes = lanes_of(value)
    return ir.VectorType(element, lanes) if lanes else element


def shuffle(builder: ir.IRBuilder, vector: ir.Value, order: Any, second: ir.Value | None = None) -> ir.Value:
    mask = ir.VectorType(INTEGER, len(order))([int(lane) for lane in order])
    return builder.shuffle_vector(vector, vector if second is None else second, mask)


def spread(builder: ir.IRBuilder, value: ir.Value, lanes: int | None) -> ir.Value:
    """A scalar in every one of `lanes` lanes. A vector is left as it is."""
    if lanes is None or lanes_of(value):
        return value
    return shuffle(builder, builder.insert_element(ir.VectorType(value.type, 1)(None), value, INTEGER(0)), [0] * lanes)


def emit(builder: ir.IRBuilder, value: Value, lanes: int | None = None, *, real: bool = False) -> ir.Value:
    """The LLVM value of a staged or constant `value`, in `lanes` lanes if given, and as float32 if `real`."""
    if isinstance(value, Staged):
        result = value.llvm
    else:
        constant = np.asarray(value)
        element = {"f": SINGLE, "b": ir.IntType(1)}.get(constant.dtype.kind, INTEGER)
        result = (ir.VectorType(element, constant.size) if constant.ndim else element)(constant.tolist())
    if real and element_of(result) != SINGLE:
        result = builder.sitofp(result, shaped_like(result, SINGLE))
    return spread(builder, result, lanes)


def emit_alike(builder: ir.IRBuilder, *values: Value) -> list[ir.Value]:
    """The values, brought to one shape and element type as NumPy would."""
    plain = [emit(builder, value) for value in values]
    lanes = max(lanes_of(value) or 0 for value in plain) or None
    real = any(element_of(value) == SINGLE for value in plain)
    if narrow := [kind for kind in (BYTE, WORD) if kind in map(element_of, plain)]:  # constants take that width too
        plain = [builder.trunc(value, shaped_like(value, narrow[0])) for value in plain]
    return [emit(builder, Staged(builder, value), lanes, real=real) for value in plain]


def _operator(on_integers: str, on_floats: str = "", *, reflected: bool = False) -> Callable[..., "Staged"]:
    def apply(self: "Staged", other: Value) -> "Staged":
        left, right = emit_alike(self.builder, *((other, self) if reflected else (self, other)))
        instruction = getattr(self.builder, on_floats if element_of(left) == SINGLE else on_integers)
        return Staged(self.builder, instruction(left, right))

    return apply


class Staged:
    """An integer or float, or a vector of them, known only at run time. `//`, `%`, `>>` and `<` are unsigned."""

    __array_ufunc__ = None  # makes NumPy leave `array * staged` to us

    def __init__(self, builder: ir.IRBuilder, llvm: ir.Value) -> None:
        self.builder, self.llvm = builder, llvm

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", reflected=True)
    _shift_right = _operator("lshr")

    def __rshift__(self, amount: Value) -> "Staged":
        """Processors cannot shift each byte by its own amount, but can shift four together; a mask does the rest."""
        by_fours = isinstance(amount, np.ndarray) and np.array_equal(amount, amount[::4].repeat(4))
        if not by_fours or self.llvm.type != ir.VectorType(BYTE, len(amount)):
            return self._shift_right(amount)
        size = 4 if np.ptp(amount) else 2  # all alike go by twos, which LLVM can merge with widening to 16 bits
        kind = ir.VectorType(ir.IntType(8 * size), len(amount) // size)
        shifted = self.builder.lshr(self.builder.bitcast(self.llvm, kind), kind(amount[::size].tolist()))
        return Staged(self.builder, self.builder.bitcast(shifted, self.llvm.type)) & (255 >> amount)

    def __neg__(self) -> "Staged":
        return self * -1

    def __lt__(self, other: Value) -> "Staged":
        return Staged(self.builder, self.builder.icmp_unsigned("<", *emit_alike(self.builder, self, other)))


class StagedBlock(Block):
    """A `Block` whose bytes are at `pointer` at run time."""

    def __init__(self, builder: ir.IRBuilder, pointer: ir.Value) -> None:
        self.builder, self.pointer = builder, pointer

    def byte(self, offset: Value) -> Staged:
        return self._widen(self._load(offset, BYTE, 1), signed=False)

    def signed_byte(self, offset: Value) -> Staged:
        return self._widen(self._load(offset, BYTE, 1), signed=True)

    def word(self, offset: Value) -> Staged:
        return self._widen(self._load(offset, WORD, 2), signed=False)

    def single(self, offset: Value) -> Staged:
        return Staged(self.builder, self._load(offset, SINGLE, 4))

    def single_from_bits(self, bits: Staged) -> Staged:
        return Staged(self.builder, self.builder.bitcast(bits.llvm, shaped_like(bits.llvm, SINGLE)))

    def half_from_bits(self, bits: Staged) -> Staged:
        """With integer operations, for targets that have no conversion instruction."""
        magnitude = bits & 0x7FFF
        finite = self.single_from_bits(magnitude << 13) * 2.0**112  # moves the exponent's bias from 15 to 127
        value = self.where(magnitude < 0x7C00, finite, self.single_from_bits(magnitude << 13 | 0x7F800000))
        return self.where(bits < 0x8000, value, -value)

    def where(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        if not any(isinstance(value, Staged) for value in (condition, chosen, otherwise)):
            return np.where(condition, chosen, otherwise)
        test = emit(self.builder, condition)
        sides = [spread(self.builder, side, lanes_of(test)) for side in emit_alike(self.builder, chosen, otherwise)]
        return Staged(self.builder, self.builder.select(test, *sides))

    def lookup(self, table: np.ndarray, index: Value) -> Value:
        if not isinstance(index, Staged):
            return table[index].astype(np.float32 if table.dtype.kind == "f" else np.int32)
        builder, entries, lanes = self.builder, self._constant_table(table), lanes_of(index.llvm)

        def entry(position: ir.Value) -> ir.Value:
            return builder.load(builder.gep(entries, [INTEGER(0), position]))

        if lanes is None:
            found = entry(index.llvm)
        else:
            found = shaped_like(index.llvm, entries.value_type.element)(None)
            for lane in map(INTEGER, range(lanes)):
                found = builder.insert_element(found, entry(builder.extract_element(index.llvm, lane)), lane)
        return Staged(builder, found) if table.dtype.kind == "f" else self._widen(found, signed=table.dtype.kind == "i")

    def _constant_table(self, table: np.ndarray) -> ir.GlobalVariable:
        module, name = self.builder.module, "table_" + hashlib.sha256(table.tobytes()).hexdigest()[:16]
        if name not in module.globals:
            kind = ir.ArrayType(SINGLE if table.dtype.kind == "f" else BYTE, table.size)
            variable = ir.GlobalVariable(module, kind, name)
            variable.linkage, variable.global_constant, variable.initializer = "internal", True, kind(table.tolist())
        return module.globals[name]

    def _load(self, offset: Value, element: ir.Type, size: int) -> ir.Value:
        def read(start: Value, kind: ir.Type, align: int) -> ir.Value:
            address = self.builder.gep(self.pointer, [emit(self.builder, start)])
            return self.builder.load(self.builder.bitcast(address, kind.as_pointer()), align=align)

        if isinstance(offset, Staged) or np.ptp(offset) == 0:
            # Every type keeps its words and floats at multiples of their size.
            return read(offset if isinstance(offset, Staged) else np.min(offset), element, size)
        order = (offset - offset.min()) // size
        return shuffle(self.builder, read(offset.min(), ir.VectorType(element, int(order.max()) + 1), 1), order)

    def _widen(self, value: ir.Value, *, signed: bool) -> Staged:
        extend = self.builder.sext if signed else self.builder.zext
        return Staged(self.builder, extend(value, shaped_like(value, INTEGER)))
