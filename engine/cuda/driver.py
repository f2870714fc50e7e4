"""A `Device` on real hardware, through NVIDIA's bindings of the CUDA driver and cuBLAS."""

import ctypes
import math
import os
import struct
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from nvmath import CudaDataType
from nvmath.bindings import cublas

from engine.cuda import compiler
from engine.cuda.device import UPLOAD_BYTES, DeviceArray, Event, Launch
from engine.options import PRECISIONS
from surgery.support.errors import SurgeryError

_OLDEST_CAPABILITY = {12: (7, 0), 13: (7, 5)}  # by the version of CUDA
# cuBLAS reads these, and then computes otherwise than it is asked to.
_CUBLAS_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION", "CUBLAS_EMULATION_STRATEGY")
_REDUCED_PRECISION_CAPABILITY = (8, 0)
_OVERLAPPING_DRIVER = 12030  # CUDA 12.3, whose graphs have edges of more than one kind
_PINNED_BUFFERS = 2  # the host fills one while the bus carries the other
_WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper; its size can change cuBLAS's choice, so it is fixed
_UNUSED_SHARE, _UNUSED_BYTES = 0.03, 256 << 20  # left for code, graphs, a display, and gaps in the pool
_ONE_AND_ZERO = np.array([1, 0], np.float32)
_add_dependencies = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)  # CUDA 13 drops the suffix


class DeviceError(SurgeryError):
    """The driver or cuBLAS refused a call."""


def _checked(function: Callable[..., Any], *arguments: Any) -> Any:
    """A binding returns its status and then its results."""
    status, *results = function(*arguments)
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"the GPU has no memory left for {function.__name__}")
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"the GPU failed in {function.__name__} with {status.name}. --device cpu avoids it.")
    return results[0] if len(results) == 1 else results


@contextmanager
def _cublas_errors() -> Iterator[None]:
    try:
        yield
    except cublas.cuBLASError as error:
        if error.status == cublas.Status.ALLOC_FAILED:
            raise MemoryError("the GPU has no memory left for cuBLAS") from error
        raise DeviceError(f"cuBLAS failed with {cublas.Status(error.status).name}. --device cpu avoids it.") from error


def _parameters(arguments: Sequence[Any]) -> np.ndarray:
    """The driver's table of pointers to a kernel's arguments, followed by the arguments, in slots of 8 bytes."""
    layout = "".join("f4x" if isinstance(value, float) else "q" for value in arguments)
    values = (
        a.address if isinstance(a, DeviceArray) else 0 if a is None or isinstance(a, str) else a for a in arguments
    )
    table, count = np.empty(2 * len(arguments), np.uint64), len(arguments)
    first = table.ctypes.data + 8 * count
    struct.pack_into(f"={count}Q{layout}", table.data, 0, *range(first, first + 8 * count, 8), *values)
    return table


def check_supported(name: str, capability: tuple[int, int], has_pools: bool, driver: int, packages: int) -> None:
    """`driver` and `packages` are major versions of CUDA. A driver runs the code of its own and of earlier ones."""
    if capability < _OLDEST_CAPABILITY[12] or not has_pools:
        raise DeviceError(
            f"the {name} is not supported: it needs compute capability 7.0 and a driver mode with memory pools."
        )
    if driver < 12:
        raise DeviceError(f"the NVIDIA driver is for CUDA {driver}, and 12 or later is needed. Update the driver.")
    if driver < packages or capability < _OLDEST_CAPABILITY[packages]:
        older = "the NVIDIA driver" if driver < packages else f"the {name}"
        raise DeviceError(f"{older} is too old for the installed CUDA {packages} packages, but the cuda12 extra works.")


class Driver:
    """One of the GPUs that CUDA_VISIBLE_DEVICES shows. It is made for the life of the process."""

    product_rows, expert_rows = 512, 64
    precisions: Sequence[str]

    def __init__(self, index: int = 0) -> None:
        attribute = cu.CUdevice_attribute
        _checked(cu.cuInit, 0)
        gpu = _checked(cu.cuDeviceGet, index)
        name = _checked(cu.cuDeviceGetName, 256, gpu).partition(b"\0")[0].decode()
        major, minor, processors, has_pools = (
            _checked(cu.cuDeviceGetAttribute, wanted, gpu)
            for wanted in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED,
            )
        )
        self._capability, self.processors = (major, minor), processors
        self.precisions = PRECISIONS if self._capability >= _REDUCED_PRECISION_CAPABILITY else PRECISIONS[:1]
        driver = _checked(cu.cuDriverGetVersion)
        self._overlaps = self._capability >= compiler.OVERLAPPING and driver >= _OVERLAPPING_DRIVER
        check_supported(name, self._capability, has_pools, driver // 1000, cu.CUDA_VERSION // 1000)
        self._context = _checked(cu.cuDevicePrimaryCtxRetain, gpu)
        self._queue, self._uploads = (
            self._call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)) for _ in range(2)
        )
        self._pool = self._call(cu.cuDeviceGetDefaultMemPool, gpu)
        # By default the pool gives its memory back at every wait.
        keep = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        self._call(cu.cuMemPoolSetAttribute, self._pool, keep, cu.cuuint64_t((1 << 64) - 1))
        self._functions: dict[tuple[Any, ...], Any] = {}
        self._dead: deque[tuple[Any, Any]] = deque()  # to destroy later, as a finaliser may run on any thread
        self._unread: deque[tuple[Event, np.ndarray]] = deque()  # host arrays that a queued copy may still need
        self._staging = int(self._call(cu.cuMemAlloc, UPLOAD_BYTES))
        self._pinned = deque(  # each with the event of its last being read
            (self.host_array((UPLOAD_BYTES,), np.dtype(np.uint8)), self._event(self._uploads))
            for _ in range(_PINNED_BUFFERS)
        )
        with _cublas_errors():
            self._cublas = cublas.create()
            cublas.set_stream(self._cublas, int(self._queue))  # first, since it resets the workspace
            cublas.set_workspace(self._cublas, int(self._call(cu.cuMemAlloc, _WORKSPACE_BYTES)), _WORKSPACE_BYTES)
            library = cublas.get_version(self._cublas)
        overrides = "".join(f", {key}={os.environ[key]}" for key in _CUBLAS_VARIABLES if key in os.environ)
        self.description = f"{name} (sm_{major}{minor}, {processors} SMs, cuBLAS {library}{overrides})"
        free, _ = self._call(cu.cuMemGetInfo)
        self.usable_bytes = max(0, int(free * (1 - _UNUSED_SHARE)) - _UNUSED_BYTES)

    def _enter_context(self) -> None:
        """The current context belongs to the calling thread, where another library, such as torch, may change it."""
        _checked(cu.cuCtxSetCurrent, self._context)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._enter_context()
        return _checked(function, *arguments)

    def _event(self, stream: Any) -> Event:
        event = self._call(cu.cuEventCreate, int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._call(cu.cuEventRecord, event, stream)
        return event

    def host_array(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Pinned, so that the bus can reach it by itself."""
        self._destroy_dead()
        size = math.prod(shape) * dtype.itemsize
        address = int(self._call(cu.cuMemHostAlloc, size, 0))
        memory = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(memory, self._dead.append, (cu.cuMemFreeHost, address))
        return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)

    def _destroy_dead(self) -> None:
        while self._dead:
            self._call(*self._dead.pop())

    def allocate(self, size: int) -> int:
        try:
            return int(self._call(cu.cuMemAllocAsync, size, self._queue))
        except MemoryError:  # the pool may be holding enough, in pieces
            self._call(cu.cuStreamSynchronize, self._queue)
            self._call(cu.cuMemPoolTrimTo, self._pool, 0)
            return int(self._call(cu.cuMemAllocAsync, size, self._queue))

    def free(self, address: int) -> None:
        self._call(cu.cuMemFreeAsync, address, self._queue)

    def copy_in(self, target: DeviceArray, values: np.ndarray) -> None:
        """The driver may read even pageable memory after it returns, so it gets a copy that lasts until it has."""
        self._release_read()
        values = np.array(values, target.dtype, order="C").reshape(target.shape)
        self._call(cu.cuMemcpyHtoDAsync, target.address, values.ctypes.data, values.nbytes, self._queue)
        self._unread.append((self.mark(), values))

    def _release_read(self) -> None:
        self._enter_context()
        while self._unread and cu.cuEventQuery(self._unread[0][0])[0] == cu.CUresult.CUDA_SUCCESS:
            self._call(cu.cuEventDestroy, self._unread.popleft()[0])

    def copy_out(self, source: DeviceArray, values: np.ndarray) -> np.ndarray:
        try:
            self._call(cu.cuMemcpyDtoHAsync, values.ctypes.data, source.address, values.nbytes, self._queue)
        finally:  # even after Ctrl-C, `values` must not be freed while the GPU writes to it
            self._call(cu.cuStreamSynchronize, self._queue)
        self._release_read()
        return values

    def _function(self, launch: Launch) -> Any:
        key = launch.kernel, tuple(map(compiler.kind_of, launch.arguments))
        if key not in self._functions:
            module = self._call(cu.cuModuleLoadData, compiler.machine_code(*key, self._capability))
            self._functions[key] = self._call(cu.cuModuleGetFunction, module, launch.kernel.__name__.encode())
        return self._functions[key]

    def _launch_on(self, stream: Any, launch: Launch) -> None:
        table, geometry = _parameters(launch.arguments), (launch.blocks, 1, 1, launch.threads, 1, 1)
        self._call(cu.cuLaunchKernel, self._function(launch), *geometry, 0, stream, table.ctypes.data, 0)

    def launch(self, launch: Launch) -> None:
        self._launch_on(self._queue, launch)

    def _gemm(self, function: Any, shape: tuple[int, ...], arrays: Sequence[int], precision: str, *count: int) -> None:
        """cuBLAS is column-major, so it is asked for out.T = weights @ x.T."""
        (rows, depth, width), (x, weights, out), one = shape, arrays, _ONE_AND_ZERO.ctypes.data
        kind = CudaDataType.CUDA_R_16BF if precision == "bfloat16" else CudaDataType.CUDA_R_32F
        compute = cublas.ComputeType.COMPUTE_32F_FAST_TF32 if precision == "tf32" else cublas.ComputeType.COMPUTE_32F
        self._enter_context()
        with _cublas_errors():
            function(
                *(self._cublas, cublas.Operation.T, cublas.Operation.N, width, rows, depth),
                *(one, weights, kind, depth, x, kind, depth),
                *(one + 4, out, CudaDataType.CUDA_R_32F, width, *count, compute, cublas.GemmAlgo.DEFAULT),
            )

    def multiply(self, x: DeviceArray, weights: DeviceArray, out: DeviceArray, precision: str) -> None:
        self._gemm(cublas.gemm_ex, (*x.shape, len(weights)), (x.address, weights.address, out.address), precision)

    def multiply_each(
        self, x: DeviceArray, weights: DeviceArray, owners: np.ndarray, out: DeviceArray, precision: str
    ) -> None:
        sides = (x, np.arange(len(x))), (weights, owners), (out, np.arange(len(x)))
        addresses = np.array([side.address + side.nbytes // len(side) * rows for side, rows in sides], np.int64)
        table = DeviceArray(self.allocate(addresses.nbytes), addresses.shape, addresses.dtype)
        try:
            self.copy_in(table, addresses)
            lists = [table[side:].address for side in range(len(sides))]
            self._gemm(cublas.gemm_batched_ex, (*x.shape[1:], out.shape[2]), lists, precision, len(x))
        finally:
            self.free(table.address)

    def _add_node(self, plan: Any, kernel: Any, earlier: list[Any]) -> Any:
        """Where it can, a kernel starts early and waits by itself, which hides the time of its launch."""
        if not self._overlaps:
            return self._call(cu.cuGraphAddKernelNode, plan, earlier, len(earlier), kernel)
        node, edge = self._call(cu.cuGraphAddKernelNode, plan, [], 0, kernel), cu.CUgraphEdgeData()
        edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        for other in earlier:
            self._call(_add_dependencies, plan, [other], [node], [edge], 1)
        return node

    def graph(self, launches: Sequence[Launch], needs: Sequence[Sequence[int]]) -> Callable[[], None]:
        self._destroy_dead()
        plan, nodes = self._call(cu.cuGraphCreate, 0), list[Any]()
        try:
            for launch, earlier in zip(launches, needs, strict=True):
                node, table = cu.CUDA_KERNEL_NODE_PARAMS(), _parameters(launch.arguments)
                node.func, node.kernelParams = self._function(launch), table.ctypes.data
                node.gridDimX, node.gridDimY, node.gridDimZ = launch.blocks, 1, 1
                node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
                nodes.append(self._add_node(plan, node, [nodes[i] for i in earlier]))
            ready = self._call(cu.cuGraphInstantiate, plan, 0)
        finally:
            cu.cuGraphDestroy(plan)

        def replay() -> None:
            self._call(cu.cuGraphLaunch, ready, self._queue)

        weakref.finalize(replay, self._dead.append, (cu.cuGraphExecDestroy, ready))
        return replay

    def mark(self) -> Event:
        return self._event(self._queue)

    def _wait_on(self, stream: Any, event: Event) -> None:
        self._call(cu.cuStreamWaitEvent, stream, event, 0)
        self._call(cu.cuEventDestroy, event)  # the driver keeps it for as long as the wait needs it

    def wait(self, event: Event) -> None:
        self._wait_on(self._queue, event)

    def upload(self, after: Event, parts: Iterable[tuple[np.ndarray, Callable[[DeviceArray], Launch]]]) -> Event:
        self._wait_on(self._uploads, after)
        for rows, place in parts:
            self._pinned.rotate()
            pinned, last_read = self._pinned[0]
            self._call(cu.cuEventSynchronize, last_read)
            pinned[: rows.size].reshape(rows.shape)[...] = rows
            self._call(cu.cuMemcpyHtoDAsync, self._staging, pinned.ctypes.data, rows.size, self._uploads)
            self._call(cu.cuEventRecord, last_read, self._uploads)
            self._launch_on(self._uploads, place(DeviceArray(self._staging, rows.shape, rows.dtype)))
        return self._event(self._uploads)
