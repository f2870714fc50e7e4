"""The memory and the cores that this process may use, which in a container or a batch job are not the machine's."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROCESS = Path("/proc/self")


def available_memory() -> int:
    """The bytes that can still be taken, by the tightest limit. Cached file pages count as free."""
    return max(0, min([psutil.virtual_memory().available, *_cgroup_room(), *_slurm_room(), *_rlimit_room()]))


def return_freed_memory() -> None:
    """glibc keeps the gaps in its heap, and a pass of PyTorch leaves gigabytes of them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def ask_torch_for_huge_pages() -> None:
    """Before its first array. Faults on small pages otherwise take a third of a pass for gradients."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def cpu_quota() -> int | None:
    """The cores that a cgroup or Slurm allows, rounded up. Affinity is another limit, which numba sees by itself."""
    quotas = [int(cores)] if (cores := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal() else []
    for group in _cgroups("cpu"):
        allowed = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(allowed) == 2:  # microseconds of work, and in how many; "max" or -1 leaves only the second
            quotas.append(math.ceil(allowed[0] / allowed[1]))
    return min(filter(None, quotas), default=None)


def _cgroup_room() -> Iterator[int]:
    for group in _cgroups("memory"):
        words = _read(group / "memory.stat").split()
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        # Version 1 gives sums over the groups below as total_*, and the least limit of those above, seen or not.
        cached = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
        used = sum(_numbers(group / "memory.current", group / "memory.usage_in_bytes")) - cached
        limits = _numbers(group / "memory.max", group / "memory.high", group / "memory.limit_in_bytes")
        yield from (limit - max(0, used) for limit in (*limits, stat.get("hierarchical_memory_limit")) if limit)


def _slurm_room() -> Iterator[int]:
    """Some clusters watch a job's memory without a cgroup. Sizes are in MiB, and 0 is the whole node."""
    node, each, cores = (
        int(value) if (value := os.environ.get(f"SLURM_{name}", "")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    if allowed := node or each * cores:
        memory = psutil.Process().memory_info()
        yield (allowed << 20) - (memory.rss - getattr(memory, "shared", 0))


def _rlimit_room() -> Iterator[int]:
    """`ulimit -v` counts the mapped weights, and `ulimit -d` does not."""
    if psutil.LINUX:
        process = psutil.Process()
        memory = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield limit - used


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of each one above it, in version 1 or 2."""
    places = {}
    for line in _read(_PROCESS / "cgroup").splitlines():
        _, controllers, place = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            places["cgroup" if controllers else "cgroup2"] = PurePosixPath(place)
    for line in _read(_PROCESS / "mountinfo").splitlines():
        (_, _, _, root, mounted, *_), (kind, *_, options) = (part.split() for part in line.split(" - ", 1))
        if kind in places and (kind == "cgroup2" or controller in options.split(",")):
            # A container mounts its own group as the root, while its place may still be given from the host's.
            below = places[kind].relative_to(root) if places[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(mounted, part) for part in (below, *below.parents))


def _numbers(*files: Path) -> list[int]:
    return [int(word) for file in files for word in _read(file).split() if word.isdecimal()]


def _read(file: Path) -> str:
    with suppress(OSError):  # most files belong to one version of cgroups, and all to Linux
        return os.fsdecode(file.read_bytes())
    return ""
