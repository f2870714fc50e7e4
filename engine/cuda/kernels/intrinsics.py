"""The primitives that only a device has, as LLVM instructions. `twins` has the same names for the simulator."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import islice, repeat
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, libdevice, types
from numba.cuda.extending import intrinsic

from engine.cuda.kernels.quads import QuadBlock
from engine.cuda.layout import TILE, WARP, pieces
from engine.tensor_types import DECODERS, block_shape, is_quantised
from engine.tensor_types.decoder import Value
from engine.tensor_types.staging import BYTE, INTEGER, SINGLE, WORD, Staged, StagedBlock, element_of, emit

HALF, BFLOAT = types.uint16, types.int16  # what the two 16-bit floats are pointed to as
AWAIT_INPUTS, PREFETCH = "griddepcontrol.wait;", "cp.async.bulk.prefetch.L2.global"  # see `compiler.for_gpu`
_LONG = ir.IntType(64)
_SHARED_SPACE = 3
_WHOLE_WARP = (1 << WARP) - 1
_VECTOR, _VECTOR_BYTES = ir.VectorType(SINGLE, 4), 16
# Adding a small integer to this float's bits adds it to the float. A conversion instruction runs at an eighth the rate.
_MAGIC, _MAGIC_BITS = 1.5 * 2**23, 0x4B400000

inlined = cuda.jit(device=True, inline="always")  # as source: compiling a function alone would ask for a GPU
exp, expm1, tanh, sqrt, log, log1p = math.exp, math.expm1, math.tanh, math.sqrt, math.log, math.log1p
exp2, floor = libdevice.exp2f, libdevice.floorf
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


@_instructions(lambda: types.void)
def await_inputs(builder: ir.IRBuilder, kinds: Any) -> None:
    """Before it, earlier kernels may still be running. A kernel that does not call it waits at its start."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), AWAIT_INPUTS, "~{memory}", [], True)


@_instructions(lambda pointer, size: types.void)
def prefetch(builder: ir.IRBuilder, kinds: Any, pointer: ir.Value, size: ir.Value) -> None:
    """Start bringing these bytes into the second cache. Their place and number are multiples of 16."""
    values = builder.ptrtoint(pointer, _LONG), builder.trunc(size, INTEGER)
    builder.asm(ir.FunctionType(ir.VoidType(), [_LONG, INTEGER]), f"{PREFETCH} [$0], $1;", "l,r", values, True)


@_instructions(lambda like, count: types.CPointer(types.unliteral(like)), constant=1)
def shared(builder: ir.IRBuilder, kinds: Any, like: ir.Value, count: ir.Value) -> ir.Value:
    """Room in the block's shared memory for a constant `count` of values of the type of `like`."""
    kind, module = ir.ArrayType(like.type, kinds[1].literal_value), builder.module
    variable = ir.GlobalVariable(module, kind, module.get_unique_name("shared"), _SHARED_SPACE)
    variable.linkage, variable.initializer, variable.align = "internal", kind(ir.Undefined), _VECTOR_BYTES
    return builder.addrspacecast(builder.gep(variable, [INTEGER(0), INTEGER(0)]), like.type.as_pointer())


def _local_array(kind: Any, element: ir.Type) -> Any:
    """A constant `count` of values, which stay in registers if every loop over them has a constant length."""

    def local_array(builder: ir.IRBuilder, kinds: Any, count: ir.Value) -> ir.Value:
        room = cgutils.alloca_once(builder, ir.ArrayType(element, kinds[0].literal_value))
        return builder.bitcast(room, element.as_pointer())

    return _instructions(lambda count: types.CPointer(kind), constant=0)(local_array)


registers, integers = _local_array(types.float32, SINGLE), _local_array(types.int32, INTEGER)


@_instructions(lambda pointer, offset: pointer)
def at(builder: ir.IRBuilder, kinds: Any, pointer: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.gep(pointer, [offset], inbounds=True)


@_instructions(lambda pointer, index, value: types.void)
def write(builder: ir.IRBuilder, kinds: Any, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    """Store a float32, rounded to the pointer's type."""
    builder.store(_narrowed(builder, value, kinds[0].dtype), builder.gep(pointer, [index], inbounds=True))


@_instructions(lambda value: types.float32)
def as_float16(builder: ir.IRBuilder, kinds: Any, value: ir.Value) -> ir.Value:
    return _widened(builder, _narrowed(builder, value, HALF))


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


@_instructions(lambda *kinds: types.float32)
def add_unless_negative(
    builder: ir.IRBuilder, kinds: Any, total: ir.Value, weight: ir.Value, value: ir.Value
) -> ir.Value:
    """total + weight * value, as one predicated instruction. The compiler would branch or select."""
    text = "{.reg .pred skip; setp.lt.f32 skip, $2, 0.0; @!skip fma.rn.f32 $0, $2, $3, $0;}"
    return _assembly(builder, text, "=f,0,f,f", SINGLE, total, weight, value)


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


class _RegisterBlock(QuadBlock, _MemoryBlock):
    """One row's block, fetched from its tile in a few wide loads. Every offset into it is a constant."""

    def __init__(self, builder: ir.IRBuilder, type_name: str, tile_block: ir.Value, row: ir.Value) -> None:
        _MemoryBlock.__init__(self, builder, tile_block)
        self.decoder, (self.count, size) = DECODERS[type_name], block_shape(type_name)
        self._by_fours, self.places = is_quantised(type_name) and self.decoder.bytewise, []
        for start, width in pieces(size):
            unit = min(width, 4)
            kind = ir.VectorType(INTEGER, width // 4) if width > 4 else ir.IntType(8 * width)
            piece = builder.bitcast(builder.gep(tile_block, [_LONG(start * TILE)], inbounds=True), kind.as_pointer())
            loaded = builder.load(builder.gep(piece, [row], inbounds=True), align=width)
            for index in range(width // unit):
                word = builder.extract_element(loaded, INTEGER(index)) if width > 4 else builder.zext(loaded, INTEGER)
                self.places += zip(repeat(Staged(builder, word)), range(unit))

    def permute(self, low: Value, high: Value, selector: Value) -> Staged:
        values = (emit(self.builder, value) for value in (low, high, selector))
        return Staged(self.builder, _assembly(self.builder, "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", INTEGER, *values))

    def grid_word(self, grid: np.ndarray, row: Value, word: int) -> Staged:
        builder, table, kind = self.builder, self._constant_table(grid.ravel()), ir.IntType(8 * grid.shape[1])
        table.align = grid.shape[1]
        entry = builder.load(builder.gep(builder.bitcast(table, kind.as_pointer()), [row.llvm]), align=grid.shape[1])
        return Staged(builder, builder.trunc(builder.lshr(entry, kind(32 * word)), INTEGER))

    def codes(self, g: int) -> Iterator[Staged]:
        """One group's codes, as floats."""
        indices = np.arange(g * self.decoder.group, (g + 1) * self.decoder.group)
        if self._by_fours:
            for four in indices.reshape(-1, 4):
                quad = self.decoder.code(self, four)
                for lane in range(4):
                    bits = self.permute(quad.word, _MAGIC_BITS, 0x7650 | lane)
                    yield self.single_from_bits(bits) - (_MAGIC - quad.bias)
            return
        for code in (self.decoder.code(self, i) for i in indices.tolist()):
            yield code if element_of(code.llvm) == SINGLE else self.single_from_bits(code + _MAGIC_BITS) - _MAGIC


def _vectors(builder: ir.IRBuilder, floats: ir.Value, start: int, count: int) -> Iterator[ir.Value]:
    for index in range(start // _VECTOR.count, (start + count) // _VECTOR.count):
        yield builder.gep(builder.bitcast(floats, _VECTOR.as_pointer()), [_LONG(index)], inbounds=True)


@_instructions(lambda *kinds: types.void, constant=0)
def decode_block(
    builder: ir.IRBuilder, kinds: Any, type_name: Any, tile_block: ir.Value, row: ir.Value, target: ir.Value
) -> None:
    """Expand one block to the aligned `target`, bit for bit as `gguf.dequantize` does."""
    stored = _RegisterBlock(builder, kinds[0].literal_value, tile_block, row)
    decoder = stored.decoder
    for g in range(stored.count // decoder.group):
        codes, scale, offset = stored.codes(g), decoder.scale(stored, g), decoder.offset(stored, g)
        for place in _vectors(builder, target, g * decoder.group, decoder.group):
            vector = _VECTOR(ir.Undefined)
            for lane, code in enumerate(islice(codes, _VECTOR.count)):
                weight = code if scale is None else code * scale if offset is None else code * scale + offset
                vector = builder.insert_element(vector, emit(builder, weight), INTEGER(lane))
            builder.store(vector, place, align=_VECTOR_BYTES)


def _sum(terms: Iterable[Staged]) -> Staged:
    return reduce(Staged.__add__, terms)


@_instructions(lambda *kinds: types.void, constant=0)
def dot_block(
    builder: ir.IRBuilder,
    kinds: Any,
    type_name: Any,
    tile_block: ir.Value,
    row: ir.Value,
    x: ir.Value,
    totals: ir.Value,
    each: Any,
) -> None:
    """Add a block's product with the aligned x to `totals`, for a constant `each` rows, evenly spaced from `row` on."""
    rows = [builder.add(row, _LONG(first)) for first in range(0, TILE, TILE // kinds[5].literal_value)]
    blocks = [_RegisterBlock(builder, kinds[0].literal_value, tile_block, row) for row in rows]
    decoder = blocks[0].decoder
    for g in range(blocks[0].count // decoder.group):
        places = _vectors(builder, x, g * decoder.group, decoder.group)
        vectors = [builder.load(place, align=_VECTOR_BYTES) for place in places]
        values = [Staged(builder, builder.extract_element(v, INTEGER(i))) for v in vectors for i in range(v.type.count)]
        for index, stored in enumerate(blocks):
            place = builder.gep(totals, [_LONG(index)])
            scale, offset = decoder.scale(stored, g), decoder.offset(stored, g)
            partial = _sum(code * value for code, value in zip(stored.codes(g), values, strict=True))
            total = Staged(builder, builder.load(place)) + (partial if scale is None else partial * scale)
            builder.store(emit(builder, total if offset is None else total + offset * _sum(values)), place)
