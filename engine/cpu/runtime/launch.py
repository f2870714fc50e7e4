"""Compiles kernels, and runs a tape of them on all cores.

A kernel is a plain function `(task, scratch, *arguments)`. It is compiled for the kinds of its arguments: an array
arrives as a pointer, and a string, a compiled function or None is a constant. Every kernel then has one C signature,
with the arguments in a record, so a whole decode step can be a list of records that runs without Python.

A kernel whose first parameter is a `range` is recorded with `step, count` before its arguments, and in place of its
task's number gets that task's `step` consecutive items of the `count`.
"""

import inspect
import struct
import threading
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.core.dispatcher import Dispatcher
from numba.extending import intrinsic

from engine.backend import MAX_COLUMNS
from engine.compiling import plain
from engine.cpu.runtime import memory
from engine.cpu.runtime.kernel_cache import KernelCache
from engine.cpu.simd.target import IS_X86
from engine.cpu.simd.vector import HALF, Pointer, address_of, at, call_llvm, instructions
from engine.tensor_types.staging import BYTE, SINGLE

RECORD_SLOTS = 24  # of 8 bytes: the kernel's address, its number of tasks, those it waits for, then its arguments
SCRATCH_FLOATS = 2 * MAX_COLUMNS  # for each thread; pages that are never touched cost nothing
_CACHE_LINE_SLOTS = 8
_INT64 = ir.IntType(64)
_ENTRY = types.void(types.CPointer(types.int64), types.int64, types.CPointer(types.float32))
_launching = threading.Lock()  # the scratch is shared, and numba's fallback thread pool is not re-entrant


def _kinds_and_values(arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[float]]:
    """A batch spends much of its Python here, so the commonest kinds come first."""
    kinds: list[Any] = []
    values: list[float] = []
    kind: Any
    for argument in arguments:
        if isinstance(argument, int):
            kind, value = int, argument
        elif isinstance(argument, np.ndarray):
            kind, value = argument.dtype, argument.ctypes.data
        elif isinstance(value := plain(argument), (int, float)):
            kind = float if isinstance(value, float) else int
        elif value is None or isinstance(value, (str, Dispatcher)):
            kind, value = value, 0
        else:
            raise TypeError(f"a kernel cannot take a {type(argument).__name__}")
        kinds.append(kind)
        values.append(value)
    return tuple(kinds), values


def _numba_type(kind: Any) -> types.Type:
    if isinstance(kind, np.dtype):
        return types.CPointer(HALF if kind == np.float16 else numba.from_dtype(kind))
    if isinstance(kind, str):
        return types.literal(kind)
    return {int: types.int64, float: types.float32}.get(kind) or numba.typeof(kind)


def _share(task: int, step: int, count: int) -> range:
    return range(task * step, min(task * step + step, count))


def _entry_template(arguments: Pointer, task: int, scratch: Pointer) -> None:
    invoke(arguments, task, scratch)  # type: ignore[name-defined]  # noqa: F821 (bound by `_compile`)


def _lower_in_place(context: Any, function: Callable[..., None], argument_types: tuple[Any, ...]) -> Any:
    """Add a function to the library that is being made. In one of its own it would be optimised and assembled twice."""
    from numba.core import compiler

    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.nrt = True
    flags.error_model = "numpy"
    return compiler.compile_extra(
        context.typing_context, context, function, argument_types, types.void, flags, {}, context.active_code_library
    )


@cache
def _compile(function: Callable[..., None], kinds: tuple[Any, ...]) -> Any:
    @intrinsic
    def invoke(typing_context: Any, arguments: Any, task: Any, scratch: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            unpacked, argument_types = [], [_numba_type(kind) for kind in kinds]
            for slot, kind in enumerate(argument_types):
                if isinstance(kind, types.CPointer | types.Number):
                    unpacked.append(builder.load(address_of(builder, values[0], slot, context.get_value_type(kind))))
                else:
                    unpacked.append(context.get_constant_null(kind))
            work, work_type = values[1], task
            if next(iter(inspect.signature(function).parameters.values())).annotation is range:
                work_type = types.range_state64_type
                work = context.compile_internal(builder, _share, work_type(task, task, task), [work, *unpacked[:2]])
                del unpacked[:2], argument_types[:2]
            body = _lower_in_place(context, function, (work_type, scratch, *argument_types))
            context.call_internal(builder, body.fndesc, body.signature, [work, values[2], *unpacked])

        return types.void(arguments, task, scratch), emit

    # numba's cache cannot key on a closure, so each kernel gets a renamed copy of the template.
    entry = FunctionType(_entry_template.__code__, {"__name__": __name__, "invoke": invoke})
    entry.__qualname__ = function.__name__
    cached = KernelCache(entry, function.__module__, *(getattr(kind, "__name__", None) or str(kind) for kind in kinds))
    kernel: Any = CFunc(entry, (_ENTRY.args, _ENTRY.return_type), locals={}, options={})
    kernel._cache = cached
    kernel.compile()
    return kernel


def kernel_address(function: Callable[..., None], *arguments: Any) -> int:
    """Where the kernel is, compiled for arguments like these."""
    return _compile(function, _kinds_and_values(arguments)[0]).address


def record(function: Callable[..., None], tasks: int, *arguments: Any, after: int = 0) -> bytes:
    """One line of a tape, which starts `after` so many tasks have ended. The caller keeps the arrays alive."""
    kinds, values = _kinds_and_values(arguments)
    return _layout(kinds).pack(_compile(function, kinds).address, tasks, after, *values)


@cache
def _layout(kinds: tuple[Any, ...]) -> struct.Struct:
    slots = ["f4x" if kind is float else "q" for kind in kinds]
    return struct.Struct("=qqq" + "".join(slots) + "8x" * (RECORD_SLOTS - 3 - len(slots)))


@cache
def _scratch() -> np.ndarray:
    return memory.empty((vars(numba.config)["NUMBA_NUM_THREADS"], SCRATCH_FLOATS))


def run(tape: bytes) -> None:
    records = np.frombuffer(tape, np.int64).reshape(-1, RECORD_SLOTS)
    counters = np.zeros((1 + len(records), _CACHE_LINE_SLOTS), np.int64)  # tasks ended; then those claimed, by line
    with _launching:
        _run_on_threads(records, counters, _scratch(), numba.get_num_threads())


def _emit_call(builder: ir.IRBuilder, address: ir.Value, arguments: ir.Value, task: ir.Value, scratch: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_INT64.as_pointer(), _INT64, SINGLE.as_pointer()])
    builder.call(builder.inttoptr(address, kind.as_pointer()), [arguments, task, scratch])


_call = instructions(types.void)(_emit_call)


@instructions(types.void)
def call_kernel(builder: ir.IRBuilder, address: ir.Value, task: ir.Value, scratch: ir.Value, pointer: Any) -> None:
    """From one kernel, call another whose only run-time argument is a pointer."""
    argument = cgutils.alloca_once_value(builder, builder.ptrtoint(builder.bitcast(pointer, BYTE.as_pointer()), _INT64))
    _emit_call(builder, address, argument, task, scratch)


def _type_pointer_to(typing_context: Any, array: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit


_pointer_to: Any = intrinsic(_type_pointer_to)


@instructions(types.int64)
def _take_next(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", counter, _INT64(1), "acq_rel")


@instructions(types.int64)
def _poll(builder: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    if IS_X86:
        call_llvm(builder, "x86.sse2.pause", ir.VoidType())
    return builder.load_atomic(counter, "acquire", 8)


@njit(parallel=True, nogil=True)
def _run_on_threads(records: np.ndarray, counters: np.ndarray, scratch: np.ndarray, threads: int) -> None:
    """Threads claim tasks as they come free, so one that starts late, or never, holds nothing up."""
    for thread in prange(threads):
        ended, seen = _pointer_to(counters[0]), 0
        for line in range(len(records)):
            fields, claimed = _pointer_to(records[line]), _pointer_to(counters[1 + line])
            while seen < fields[2]:
                seen = _poll(ended)
            task = _take_next(claimed)
            while task < fields[1]:
                _call(fields[0], at(fields, 3), task, _pointer_to(scratch[thread]))
                seen = _take_next(ended) + 1
                task = _take_next(claimed)


_run_on_threads._cache = KernelCache(_run_on_threads.py_func)  # type: ignore[attr-defined]
