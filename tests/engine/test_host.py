"""Limits, from files laid out as the kernel's cgroup documentation gives them."""

import os
import platform
from types import SimpleNamespace

import numba
import psutil
import pytest

from ablation.sweep.sizing import default_memory
from engine import devices, host

GIB = 1 << 30
UNLIMITED_V1 = (1 << 63) - 4096


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """With 512 GiB free."""
    monkeypatch.setattr(host, "_PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=512 * GIB))
    for name in [name for name in os.environ if name.startswith("SLURM_")] + ["NUMBA_NUM_THREADS"]:
        monkeypatch.delenv(name, raising=False)

    def having(cgroup, mounts, files):
        lines = [
            f"36 27 0:33 {root} {tmp_path / at} rw shared:9 - {kind} cgroup {use}" for root, at, kind, use in mounts
        ]
        for name, text in {"cgroup": cgroup, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return having


def test_without_limits_the_machine_is_ours(machine):
    assert (host.available_memory(), host.cpu_quota()) == (512 * GIB, None)


def test_version_2_takes_the_tightest_of_nested_groups_and_counts_the_page_cache_as_free(machine):
    job = {"memory.max": 16 * GIB, "memory.high": "max", "memory.current": 15 * GIB, "cpu.max": "250000 100000"}
    job["memory.stat"] = f"anon {2 * GIB}\nfile {13 * GIB}\nshmem {GIB}\nactive_file {5 * GIB}\ninactive_file {7 * GIB}"
    step = {"memory.max": "max", "memory.high": 15 * GIB, "memory.current": GIB, "cpu.max": "max 100000"}
    files = {f"fs/job/{name}": text for name, text in job.items()}
    files |= {f"fs/job/step/{name}": text for name, text in step.items()}
    machine("0::/job/step", [("/", "fs", "cgroup2", "rw")], files)

    assert (host.available_memory(), host.cpu_quota()) == (13 * GIB, 3)
    assert default_memory(SimpleNamespace(ops=devices.open_backend("cpu"))) == 13 * GIB // 2


@pytest.mark.parametrize(("quota", "cores"), [(50_000, 1), (-1, None)])
def test_version_1_in_a_container_that_sees_only_its_own_group(machine, quota, cores):
    machine(
        "4:memory:/docker/abc\n3:cpuset:/other\n2:cpu,cpuacct:/docker/abc\n0::/",
        [("/docker/abc", "m", "cgroup", "rw,memory"), ("/docker/abc", "c", "cgroup", "rw,cpu,cpuacct")],
        {
            "m/memory.limit_in_bytes": UNLIMITED_V1,
            "m/memory.usage_in_bytes": 5 * GIB,
            "m/memory.stat": f"inactive_file 0\nhierarchical_memory_limit {8 * GIB}\ntotal_inactive_file {4 * GIB}",
            "c/cpu.cfs_quota_us": quota,
            "c/cpu.cfs_period_us": 100_000,
        },
    )

    assert (host.available_memory(), host.cpu_quota()) == (7 * GIB, cores)


@pytest.mark.parametrize(
    ("variables", "allowed"),
    [({"MEM_PER_NODE": "65536"}, 64), ({"MEM_PER_CPU": "8192", "CPUS_ON_NODE": "4"}, 32), ({"MEM_PER_NODE": "0"}, 512)],
)
def test_slurms_allowance_holds_without_a_cgroup(machine, monkeypatch, variables, allowed):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)

    assert allowed * GIB - psutil.Process().memory_info().rss <= host.available_memory() <= allowed * GIB


@pytest.mark.skipif(not psutil.LINUX, reason="other systems do not enforce it")
@pytest.mark.parametrize(("kind", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_ulimit_leaves_what_is_not_yet_used(machine, kind, used):
    process, kind = psutil.Process(), getattr(psutil, kind)
    before = process.rlimit(kind)
    process.rlimit(kind, (getattr(process.memory_info(), used) + 4 * GIB, before[1]))
    try:
        assert host.available_memory() == pytest.approx(4 * GIB, rel=0.05)
    finally:
        process.rlimit(kind, before)


def test_threads_keep_to_the_quota_unless_their_number_was_set(machine, monkeypatch):
    asked = []
    monkeypatch.setattr(devices, "numba", SimpleNamespace(get_num_threads=lambda: 64, set_num_threads=asked.append))
    for cores in ("128", "4"):
        monkeypatch.setenv("SLURM_CPUS_ON_NODE", cores)
        devices.open_backend("cpu")
    monkeypatch.setenv("NUMBA_NUM_THREADS", str(numba.config.NUMBA_NUM_THREADS))
    devices.open_backend("cpu")

    assert asked == [4]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps them")
def test_gaps_in_the_heap_go_back_to_the_system():
    kept = [b"x" * 50_000 + bytes([number % 256]) for number in range(4000)][::20]
    before = psutil.Process().memory_info().rss
    host.return_freed_memory()
    assert before - psutil.Process().memory_info().rss > 10 * sum(map(len, kept))
