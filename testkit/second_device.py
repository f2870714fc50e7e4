"""llama.cpp with a second device and no GPU: its RPC server on this machine's loopback stands in for one.

It needs a build with shared libraries and -DGGML_RPC=ON, which conda-forge's is not.
"""

import os
import re
import socket
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from surgery.anatomy.memory import ServerMemory, Usage
from testkit.llama_cpp import LlamaCppError
from testkit.serving import llama_serving, running, wait_until

Buffers = dict[str, dict[str, float]]  # MiB, by pool and by part
ROUNDING = 0.02  # MiB, of the log, which may give a part as several buffers

# A GPU borrows weights from RAM for a batch of 32 tokens or more, and RPC never does. Preloaded, this gives every
# device the rule of CUDA's back end, so that llama.cpp's scheduler plans the buffers that a GPU would get.
_OFFLOADING = """
#include <stdint.h>
#include <string.h>
struct tensor { int type; void *buffer; int64_t ne[4]; };
const char *ggml_op_desc(const struct tensor *);
_Bool ggml_backend_offload_op(void *backend, const struct tensor *op) {
    const char *name = ggml_op_desc(op);
    if (!strcmp(name, "GET_ROWS")) return 0;
    if (!strcmp(name, "MUL_MAT")) return op->ne[1] >= 32;
    if (!strcmp(name, "MUL_MAT_ID") || !strcmp(name, "ROPE")) return op->ne[2] >= 32;
    return op->ne[1] * op->ne[2] * op->ne[3] >= 32;
}
"""


@contextmanager
def rpc_device(program: Path, threads: int = 1) -> Iterator[tuple[subprocess.Popen, list[str]]]:
    """Its process, and the flags that give it to llama.cpp."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with running([program, "-H", "127.0.0.1", "-p", port, "-t", threads]) as (process, log):

        def is_listening() -> bool:
            if process.poll() is not None:
                raise LlamaCppError(f"{program} ended with {process.returncode}:\n{log.read_text()[-2000:]}")
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        wait_until(is_listening)
        yield process, ["--rpc", f"127.0.0.1:{port}"]


def offloading(folder: Path) -> dict[str, str]:
    """An environment in which the second device borrows weights as a GPU does. It needs Linux and a C compiler."""
    library = folder / "offloading.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-o", library, "-"], input=_OFFLOADING, text=True, check=True)
    return os.environ | {"LD_PRELOAD": str(library)}


def planned(program: Path, path: Path, flags: Sequence[str], env: dict[str, str] | None = None) -> Buffers:
    """By llama-fit-params, which allocates nothing, and cuts the weights and the cache down to whole MiB."""
    command = [program, "-m", path, *flags, "--fit-print", "on", "--verbose"]
    for _ in range(20):  # it may exit before its logging thread has written the last lines
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env, check=False)
        if result.returncode != 0:
            raise LlamaCppError(f"llama-fit-params failed on {path}:\n{result.stderr[-3000:]}")
        if "splits" in result.stderr:
            break
    buffers = _logged(result.stderr)
    for device, weights, cache in re.findall(r"^(\S+) (\d+) (\d+) \d+ $", result.stdout, re.MULTILINE):
        buffers[_pool(device)] |= {"weights": int(weights), "cache": int(cache)}
    return buffers


def loaded(command: Sequence[object], env: dict[str, str] | None = None) -> Buffers:
    """By the log of llama-server, once it has loaded the model."""
    with llama_serving([*command, "--no-warmup", "--verbose"], env) as server:
        return _logged(server.log)


def counted(usage: Usage) -> Buffers:
    """Our own count of the same buffers."""

    def parts(pool: ServerMemory) -> dict[str, float]:
        sizes = {"weights": pool.weights, "cache": pool.cache + pool.state, "compute": pool.compute}
        return {part: size / 2**20 for part, size in sizes.items()}

    return {name: parts(pool) for name, pool in (("ram", usage.ram), ("gpu", usage.gpu)) if pool}


def is_under(ours: Usage, theirs: Buffers) -> bool:
    """llama.cpp logs the rotations of a quantised cache with the cache, and we count them with the compute buffer."""
    for pool, parts in counted(ours).items():
        spare = {part: size + ROUNDING - theirs[pool][part] for part, size in parts.items()}
        if min(spare["weights"], spare["compute"], spare["compute"] + spare["cache"]) < 0:
            return True
    return False


def _logged(log: str) -> Buffers:
    """The cache includes any recurrent state."""
    parts = {"model": "weights", "KV": "cache", "RS": "cache", "compute": "compute"}
    buffers = {pool: dict.fromkeys(parts.values(), 0.0) for pool in ("ram", "gpu")}
    for device, kind, size in re.findall(r"(\S+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB", log):
        pool, part = buffers[_pool(device)], parts[kind]
        pool[part] = max(pool[part], float(size)) if part == "compute" else round(pool[part] + float(size), 2)
    return buffers


def _pool(device: str) -> str:
    return "gpu" if device.startswith("RPC") else "ram"
