"""A SIMD register as a numba type, so that kernels are plain loops that are sure to be vectorised.

It is an LLVM vector, which compiles for any processor. Arithmetic operators work, and a number stands for itself in
every lane. Kernels address memory through raw pointers, with indices in elements.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing import templates
from numba.extending import lower_builtin, models, register_model, type_callable

from engine.cpu.simd.target import CONVERTS_HALVES, LANES
from engine.tensor_types.staging import (
    BYTE,
    INTEGER,
    SINGLE,
    WORD,
    Staged,
    StagedBlock,
    lanes_of,
    shaped_like,
    shuffle,
    spread,
)

Pointer = Any
Vector = Any
FLOATS, INTEGERS = ir.VectorType(SINGLE, LANES), ir.VectorType(INTEGER, LANES)

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compiled: Callable[[Callable[..., Any]], Any] = njit(**_OPTIONS)
inlined: Callable[[Callable[..., Any]], Any] = njit(**_OPTIONS, forceinline=True)


class VectorType(types.Type):
    def __init__(self, dtype: types.Type) -> None:
        self.dtype = dtype
        super().__init__(f"vector({dtype})")


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


class HalfType(types.Type):
    """float16, which numba lacks on the CPU. It is only ever pointed at, and `load` and `store` convert it."""


@register_model(HalfType)
class HalfModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: HalfType) -> None:
        super().__init__(manager, kind, ir.HalfType())


HALF = HalfType("half")
SINGLES, DOUBLES = VectorType(types.float32), VectorType(types.float64)


def instructions(returns: types.Type | Callable[..., types.Type]) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from kernels; `returns` is a type, or finds it from the arguments'.

    String arguments are compile-time constants and arrive as Python strings.
    """

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            pairs = zip(signature.args, values, strict=True)
            result = emit(builder, *(t.literal_value if isinstance(t, types.StringLiteral) else v for t, v in pairs))
            return context.get_dummy_value() if result is None else result

        def stub(*arguments: Any) -> None: ...

        class Template(templates.AbstractTemplate):
            key, prefer_literal = stub, True

            def generic(self, arguments: Any, keywords: Any) -> Any:
                kinds = [kind if isinstance(kind, types.StringLiteral) else types.unliteral(kind) for kind in arguments]
                return (returns if isinstance(returns, types.Type) else returns(*kinds))(*kinds)

        templates.infer_global(stub, types.Function(Template))
        lower_builtin(stub, types.VarArg(types.Any))(lower)
        return stub

    return define


def constant(function: Callable[..., int]) -> Callable[..., int]:
    """For kernels: a function of strings, worked out while compiling."""
    return instructions(types.int64)(lambda builder, *names: ir.IntType(64)(int(function(*names))))


def call_llvm(builder: ir.IRBuilder, name: str, returns: ir.Type, *arguments: ir.Value) -> ir.Value:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


def emit_opaque(builder: ir.IRBuilder, value: ir.Value, *, anew: bool = False) -> ir.Value:
    """The same scalar or x86 vector, of which LLVM knows nothing; `anew`, not even that two such are equal."""
    register = "=v,0" if lanes_of(value) else "=r,0"
    hidden = builder.asm(ir.FunctionType(value.type, [value.type]), "", register, [value], anew)
    hidden.attributes.add("nounwind")
    if lanes_of(value):
        hidden.attributes.add("readnone")  # so that equal ones are merged
    return hidden


@instructions(types.void)
def align_stack(builder: ir.IRBuilder) -> None:
    """For a kernel that spills registers, which would else straddle cache lines. LLVM aligns only for a variable."""
    emit_opaque(builder, cgutils.alloca_once(builder, FLOATS), anew=True)


def address_of(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value | int, kind: ir.Type) -> ir.Value:
    """`pointer + index` as a pointer to `kind`."""
    offset = ir.IntType(64)(index) if isinstance(index, int) else index
    return builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer())


def as_singles(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    if value.type == ir.DoubleType():
        value = builder.fptrunc(value, SINGLE)
    elif isinstance(value.type, ir.IntType):
        value = builder.sitofp(value, SINGLE)
    return spread(builder, value, LANES)


def emit_fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call_llvm(builder, f"fmuladd.v{lanes_of(a)}f32", a.type, a, b, c)


def emit_halves_to_singles(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    if CONVERTS_HALVES:
        return builder.fpext(builder.bitcast(words, shaped_like(words, ir.HalfType())), shaped_like(words, SINGLE))
    bits = Staged(builder, builder.zext(words, shaped_like(words, INTEGER)))
    return StagedBlock(builder, None).half_from_bits(bits).llvm


def emit_singles_to_halves(builder: ir.IRBuilder, singles: ir.Value) -> ir.Value:
    words = ir.VectorType(WORD, LANES)
    if CONVERTS_HALVES:
        return builder.bitcast(builder.fptrunc(singles, ir.VectorType(ir.HalfType(), LANES)), words)
    block, bits = StagedBlock(builder, None), Staged(builder, builder.bitcast(singles, INTEGERS))
    size = bits & 0x7FFFFFFF
    # Adding 0.5 leaves a subnormal half, rounded to even, in the low bits of a float.
    subnormal = Staged(builder, builder.bitcast((block.single_from_bits(size) + 0.5).llvm, INTEGERS)) & 0x7FF
    normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    overflow = block.where(size < 0x7F800001, 0x7C00, 0x7E00)
    half = block.where(size < 113 << 23, subnormal, block.where(size < 143 << 23, normal, overflow))
    return builder.trunc((half | bits >> 16 & 0x8000).llvm, words)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def infer(context: Any) -> Callable[..., Any]:
        return lambda left, right: next((side for side in (left, right) if isinstance(side, VectorType)), None)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return getattr(builder, instruction)(*(as_singles(builder, value) for value in values))

    for sides in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *sides)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, "i" + _name), _instruction)


@instructions(lambda pointer, index: pointer)
def at(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    """A pointer to `pointer[index]`."""
    return builder.gep(pointer, [index])


@instructions(types.void)
def prefetch(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> None:
    """Ask for the cache line of `pointer[index]`, which need not be valid memory."""
    read, keep, data = INTEGER(0), INTEGER(3), INTEGER(1)
    call_llvm(builder, "prefetch.p0", ir.VoidType(), address_of(builder, pointer, index, BYTE), read, keep, data)


def _emit_access(
    builder: ir.IRBuilder, count: ir.Value | None, whole: Callable[[], Any], lane: Callable[..., Any]
) -> None:
    if count is None:
        whole()
        return
    with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (full, partial):
        with full:
            whole()
        with partial, cgutils.for_range(builder, count) as loop:
            lane(loop.index)


@instructions(SINGLES)
def load(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, count: ir.Value | None = None) -> ir.Value:
    """A vector from float32 or float16 memory. With `count`, no more are read and the other lanes are 0."""
    element = SINGLE if pointer.type.pointee == SINGLE else WORD
    stored = ir.VectorType(element, LANES)
    start, result = address_of(builder, pointer, index, element), cgutils.alloca_once(builder, stored)
    builder.store(stored(None), result)

    def whole() -> None:
        builder.store(builder.load(address_of(builder, start, 0, stored), align=2), result)

    def lane(i: ir.Value) -> None:
        builder.store(builder.insert_element(builder.load(result), builder.load(builder.gep(start, [i])), i), result)

    _emit_access(builder, count, whole, lane)
    return builder.load(result) if element == SINGLE else emit_halves_to_singles(builder, builder.load(result))


@instructions(types.void)
def store(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value, count: Any = None) -> None:
    """Write a vector to float32 or float16 memory; with `count`, no more than that many lanes."""
    value = as_singles(builder, value)
    if pointer.type.pointee != SINGLE:
        value = emit_singles_to_halves(builder, value)
    start = address_of(builder, pointer, index, value.type.element)
    _emit_access(
        builder,
        count,
        lambda: builder.store(value, address_of(builder, start, 0, value.type), align=2),
        lambda i: builder.store(builder.extract_element(value, i), builder.gep(start, [i])),
    )


splat = instructions(SINGLES)(as_singles)


@instructions(SINGLES)
def lane_numbers(builder: ir.IRBuilder) -> ir.Value:
    return FLOATS([float(lane) for lane in range(LANES)])


@instructions(SINGLES)
def fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    """a * b + c, fused where the processor can."""
    return emit_fma(builder, *(as_singles(builder, value) for value in (a, b, c)))


@instructions(SINGLES)
def if_less(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
    """`if_less(a, b, chosen, otherwise)`, lane by lane. A NaN is not less."""
    a, b, chosen, otherwise = (as_singles(builder, value) for value in arguments)
    return builder.select(builder.fcmp_ordered("<", a, b), chosen, otherwise)


@instructions(types.boolean)
def any_above(builder: ir.IRBuilder, values: ir.Value, bound: ir.Value) -> ir.Value:
    above = builder.fcmp_ordered(">", values, as_singles(builder, bound))
    return call_llvm(builder, f"vector.reduce.or.v{LANES}i1", ir.IntType(1), above)


@instructions(DOUBLES)
def widen(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.fpext(as_singles(builder, value), ir.VectorType(ir.DoubleType(), LANES))


@instructions(SINGLES)
def swap_pairs(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return shuffle(builder, value, np.arange(LANES) ^ 1)


def emit_fold(builder: ir.IRBuilder, value: ir.Value, join: Callable[..., ir.Value]) -> ir.Value:
    while value.type.count > 1:
        value = join(*(shuffle(builder, value, half) for half in np.split(np.arange(value.type.count), 2)))
    return builder.extract_element(value, INTEGER(0))


def emit_totals(builder: ir.IRBuilder, vectors: list[ir.Value]) -> ir.Value:
    """Of up to LANES vectors, in its first lanes. Each has the bits that `total` gives, for fewer instructions."""
    for lanes_each in LANES >> np.arange(1, LANES.bit_length()):
        lanes = np.arange(vectors[0].type.count * min(2, len(vectors))).reshape(-1, 2, lanes_each)
        vectors = [
            builder.fadd(*(shuffle(builder, both[0], lanes[:, side].ravel(), both[-1]) for side in (0, 1)))
            for both in (vectors[i : i + 2] for i in range(0, len(vectors), 2))
        ]
    return vectors[0]


@instructions(lambda vector: vector.dtype)
def total(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_fold(builder, value, builder.fadd)


@instructions(types.float32)
def largest(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return emit_fold(builder, value, lambda a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a))


@instructions(SINGLES)
def _low_bits_to_exponent(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.bitcast(value, INTEGERS), INTEGERS([23] * LANES)), FLOATS)


@inlined
def maximum(a: Vector, b: Vector) -> Vector:
    return if_less(a, b, b, a)


@inlined
def exp(x: Vector) -> Vector:
    """e**x to about an ulp. It is 0 below -80, which keeps slow subnormals out of later sums, and stops at e**88."""
    bounded = if_less(88.0, x, 88.0, x)
    rounder = 12583039.0  # 1.5 * 2**23 + 127: adding it leaves the biased exponent n in the low bits
    shifted = fma(bounded, 1.4426950408889634, rounder)
    n = shifted - rounder
    r = fma(n, 2.1219444005469057e-4, fma(n, -0.693359375, bounded))  # x - n ln 2, with ln 2 in two parts
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return if_less(x, -80.0, 0.0, series * _low_bits_to_exponent(shifted))


@inlined
def copy(source: Pointer, target: Pointer, count: int) -> None:
    whole = count & -LANES
    for i in range(0, whole, LANES):
        store(target, i, load(source, i))
    if whole < count:
        store(target, whole, load(source, whole, count - whole), count - whole)


@inlined
def round_up(count: int, unit: int) -> int:
    return (count + unit - 1) // unit * unit
