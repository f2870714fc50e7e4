"""The primitives that only a device has, as LLVM instructions. `twins` has the same names for the simulator."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, libdevice, types
from numba.cuda.extending import intrinsic

from engine.cuda.layout import TILE, WARP, pieces
from engine.tensor_types import DECODERS, block_shape
from engine.tensor_types.decoder import Value
from engine.tensor_types.staging import BYTE, INTEGER, SINGLE, WORD, Staged, StagedBlock, element_of, emit

HALF, BFLOAT = types.uint16, types.int16  # what the two 16-bit floats are pointed to as
_LONG = ir.IntType(64)
_SHARED_SPACE = 3
_WHOLE_WARP = (1 << WARP) - 1
_VECTOR_BYTES = 16
# Adding a small integer to this float's bits adds it to the float. A conversion instruction runs at an eighth the rate.
_MAGIC = np.float32(1.5 * 2**23)

inlined = cuda.jit(device=True, inline="always")  # as source: compiling a function alone would ask for a GPU
exp, expm1, tanh, sqrt, log, log1p = math.exp, math.expm1, math.tanh, math.sqrt, math.log, math.log1p
product = libdevice.fmul_rn  # never fused with a sum
sin_pi, cos_pi = libdevice.sinpif, libdevice.cospif


def _instructions(result: Callable[..., Any], constant: int | None = None) -> Callable[[Callable[..., Any]], Any]:
    """Make `emitter(builder, argument types, *values)` callable in a kernel.

    `result` maps those types to its own. `constant` is the index of an argument that must be known when compiling.
    """

    def define(emitter: Callable[..., Any]) -> Any:
        def typer(typing_context: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
                return emitter(builder, kinds, *values)

            if constant is not None and not isinstance(kinds[constant], types.Literal):
                return None  # numba then asks again, with the values of constants
            return result(*kinds)(*kinds), generate

        signature = inspect.signature(emitter)
        typer.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])  # type: ignore[attr-defined]
        typer.__name__ = emitter.__name__
        return intrinsic(typer)

    return define


def _assembly(builder: ir.IRBuilder, text: str, constraints: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    return builder.asm(ir.FunctionType(result, [value.type for value in values]), text, constraints, values, False)


def _special_register(name: str) -> Any:
    """Widened as unsigned, so that dividing it by a power of two is a shift."""

    def special(builder: ir.IRBuilder, kinds: Any) -> ir.Value:
        reader = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(INTEGER, []), f"llvm.nvvm.read.ptx.sreg.{name}.x"
        )
        return builder.zext(builder.call(reader, []), _LONG)

    special.__name__ = name
    return _instructions(lambda: types.int64)(special)


thread, threads, block, blocks = map(_special_register, ("tid", "ntid", "ctaid", "nctaid"))
barrier = cuda.syncthreads


@inlined
def exchange(value: Any, lanes_apart: int) -> Any:
    """The value of the lane whose index differs by these bits."""
    return cuda.shfl_xor_sync(_WHOLE_WARP, value, lanes_apart)


@_instructions(lambda like, count: types.CPointer(types.unliteral(like)), constant=1)
def shared(builder: ir.IRBuilder, kinds: Any, like: ir.Value, count: ir.Value) -> ir.Value:
    """Room in the block's shared memory for a constant `count` of values of the type of `like`."""
    kind, module = ir.ArrayType(like.type, kinds[1].literal_value), builder.module
    variable = ir.GlobalVariable(module, kind, module.get_unique_name("shared"), _SHARED_SPACE)
    variable.linkage, variable.initializer, variable.align = "internal", kind(ir.Undefined), 8
    return builder.addrspacecast(builder.gep(variable, [INTEGER(0), INTEGER(0)]), like.type.as_pointer())


@_instructions(lambda count: types.CPointer(types.float32), constant=0)
def registers(builder: ir.IRBuilder, kinds: Any, count: ir.Value) -> ir.Value:
    """A constant `count` of floats, which stay in registers if every loop over them has a constant length."""
    return builder.bitcast(
        cgutils.alloca_once(builder, ir.ArrayType(SINGLE, kinds[0].literal_value)), SINGLE.as_pointer()
    )


@_instructions(lambda pointer, offset: pointer)
def at(builder: ir.IRBuilder, kinds: Any, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.gep(pointer, [offset], inbounds=True)


@_instructions(lambda pointer, index, value: types.void)
def write(builder: ir.IRBuilder, kinds: Any, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Store a float32, rounded to the pointer's type."""
    builder.store(_narrowed(builder, value, kinds[0].dtype), builder.gep(pointer, [index], inbounds=True))


@_instructions(lambda pointer: types.CPointer(HALF))
def as_half(builder: ir.IRBuilder, kinds: Any, pointer: ir.Value) -> ir.Value:
    return builder.bitcast(pointer, WORD.as_pointer())


@_instructions(lambda *kinds: types.float32, constant=0)
def value_at(builder: ir.IRBuilder, kinds: Any, type_name: Any, row: ir.Value, index: ir.Value) -> ir.Value:
    """One value of a row that is stored as in a file, in a type without offsets."""
    decoder, (count, size) = DECODERS[kinds[0].literal_value], block_shape(kinds[0].literal_value)
    start = builder.mul(builder.udiv(index, _LONG(count)), _LONG(size))
    block = _MemoryBlock(builder, builder.gep(builder.bitcast(row, BYTE.as_pointer()), [start], inbounds=True))
    i = Staged(builder, builder.trunc(index, INTEGER)) % count
    code, scale = decoder.code(block, i), decoder.scale(block, i // decoder.group)
    return emit(builder, code if scale is None else code * scale)


@_instructions(lambda value: types.int64)
def bits_of(builder: ir.IRBuilder, kinds: Any, value: ir.Value) -> ir.Value:
    return builder.sext(builder.bitcast(value, INTEGER), _LONG)


@_instructions(lambda bits: types.float32)
def from_bits(builder: ir.IRBuilder, kinds: Any, bits: ir.Value) -> ir.Value:
    return builder.bitcast(builder.trunc(bits, INTEGER), SINGLE)


def _widened(builder: ir.IRBuilder, half: ir.Value) -> ir.Value:
    return _assembly(builder, "cvt.f32.f16 $0, $1;", "=f,h", SINGLE, half)


def _narrowed(builder: ir.IRBuilder, value: ir.Value, kind: Any) -> ir.Value:
    if kind == types.float32:
        return value
    return _assembly(builder, f"cvt.rn.{'f16' if kind == HALF else 'bf16'}.f32 $0, $1;", "=h,f", WORD, value)


class _MemoryBlock(StagedBlock):
    def half_from_bits(self, bits: Staged) -> Staged:
        return Staged(self.builder, _widened(self.builder, self.builder.trunc(bits.llvm, WORD)))


class _RegisterBlock(_MemoryBlock):
    """One row's block, fetched from its tile in a few wide loads. Every offset into it is a constant."""

    def __init__(self, builder: ir.IRBuilder, type_name: str, tile_block: ir.Value, row: ir.Value) -> None:
        super().__init__(builder, tile_block)
        self.decoder, (self.count, size) = DECODERS[type_name], block_shape(type_name)
        self._places: list[tuple[ir.Value, int]] = []  # for each byte, the register that holds it and its shift
        for start, width in pieces(size):
            unit = min(width, 4)
            kind = ir.VectorType(INTEGER, width // 4) if width > 4 else ir.IntType(8 * width)
            piece = builder.bitcast(builder.gep(tile_block, [_LONG(start * TILE)], inbounds=True), kind.as_pointer())
            loaded = builder.load(builder.gep(piece, [row], inbounds=True), align=width)
            for index in range(width // unit):
                word = builder.extract_element(loaded, INTEGER(index)) if width > 4 else builder.zext(loaded, INTEGER)
                self._places += [(word, 8 * byte) for byte in range(unit)]

    def _bits(self, offset: Value, count: int) -> Staged:
        word, shift = self._places[int(offset)]
        return (Staged(self.builder, word) >> shift) & ((1 << count) - 1)

    def byte(self, offset: Value) -> Staged:
        return self._bits(offset, 8)

    def signed_byte(self, offset: Value) -> Staged:
        return self._widen(self.builder.trunc(self.byte(offset).llvm, BYTE), signed=True)

    def word(self, offset: Value) -> Staged:
        return self._bits(offset, 16)

    def single(self, offset: Value) -> Staged:
        return self.single_from_bits(Staged(self.builder, self._places[int(offset)][0]))

    def codes(self, g: int) -> Iterator[Staged]:
        """One group's codes, as floats."""
        for i in range(g * self.decoder.group, (g + 1) * self.decoder.group):
            code = self.decoder.code(self, i)
            is_float = element_of(code.llvm) == SINGLE
            yield code if is_float else self.single_from_bits(code + int(_MAGIC.view(np.int32))) - float(_MAGIC)

    def groups(self) -> Iterator[tuple[Iterator[Staged], Value, Value]]:
        """Each group's codes, scale and offset."""
        for g in range(self.count // self.decoder.group):
            yield self.codes(g), self.decoder.scale(self, g), self.decoder.offset(self, g)


def _vector_at(builder: ir.IRBuilder, pointer: ir.Value, index: int, kind: ir.Type) -> ir.Value:
    return builder.gep(builder.bitcast(pointer, kind.as_pointer()), [_LONG(index)], inbounds=True)


@_instructions(lambda *kinds: types.void, constant=0)
def decode_block(
    builder: ir.IRBuilder, kinds: Any, type_name: Any, tile_block: ir.Value, row: ir.Value, target: ir.Value
) -> None:
    """Expand one block, bit for bit as `gguf.dequantize` does, and round it to the type of the aligned `target`."""
    stored, element = _RegisterBlock(builder, kinds[0].literal_value, tile_block, row), kinds[3].dtype
    kind, index = ir.VectorType(target.type.pointee, 8 * _VECTOR_BYTES // element.bitwidth), 0
    vector = kind(ir.Undefined)
    for codes, scale, offset in stored.groups():
        for code in codes:
            weight = code if scale is None else code * scale if offset is None else code * scale + offset
            value = _narrowed(builder, emit(builder, weight), element)
            vector = builder.insert_element(vector, value, INTEGER(index % kind.count))
            index += 1
            if index % kind.count == 0:
                builder.store(vector, _vector_at(builder, target, index // kind.count - 1, kind), align=_VECTOR_BYTES)


@_instructions(lambda *kinds: types.float32, constant=0)
def dot_block(
    builder: ir.IRBuilder, kinds: Any, type_name: Any, tile_block: ir.Value, row: ir.Value, x: ir.Value
) -> ir.Value:
    """One block's dot product with x, which is aligned. Without an offset, the scale is applied once a group."""
    stored, kind = _RegisterBlock(builder, kinds[0].literal_value, tile_block, row), ir.VectorType(SINGLE, 4)

    def inputs() -> Iterator[Staged]:
        for index in range(stored.count // kind.count):
            vector = builder.load(_vector_at(builder, x, index, kind), align=_VECTOR_BYTES)
            yield from (Staged(builder, builder.extract_element(vector, INTEGER(lane))) for lane in range(kind.count))

    values, total = inputs(), None
    for codes, scale, offset in stored.groups():
        products = ((code if offset is None else code * scale + offset) * next(values) for code in codes)
        partial = sum(products, next(products))
        partial = partial * scale if offset is None and scale is not None else partial
        total = partial if total is None else total + partial
    return emit(builder, total)
