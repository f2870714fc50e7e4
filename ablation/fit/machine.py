"""`--budget auto`: the memory that this machine has free, less what is left for the system."""

import json
import os
import platform
import subprocess
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from ablation.documents.fit import GoalRecord
from ablation.fit.options import FitOptions, budget_of
from engine.host import available_memory
from surgery import provenance
from surgery.anatomy.budget import Budget
from surgery.support.atomic import write_json
from surgery.support.cache import cache_dir
from surgery.support.console import human_bytes, say
from surgery.support.errors import SurgeryError
from surgery.support.hashing import hashed_name
from surgery.support.validation import parse

_MIB, _GIB = 1 << 20, 1 << 30
_LEAST_GPU = 2 * _GIB  # free. Less is an integrated GPU's share of the RAM, or a card that is in use.
_LEFT_ON_A_GPU = 256 * _MIB  # for a desktop to grow into
_STILL_NEAR = 0.85  # of today's budget, down to which an earlier run's is kept
_AMD_CARDS = Path("/sys/class/drm")


@dataclass(frozen=True)
class Gpu:
    name: str
    free: int


@dataclass(frozen=True)
class Machine:
    ram: int  # free, within any limit on this process
    gpus: list[Gpu]  # those with memory of their own
    shared: int | None  # the most of the RAM that Apple's GPU may use

    @property
    def gpu(self) -> Gpu | None:
        return max((gpu for gpu in self.gpus if gpu.free >= _LEAST_GPU), key=lambda gpu: gpu.free, default=None)

    @property
    def budget(self) -> Budget:
        left = min(self.ram // 4, max(_GIB, self.ram // 10))
        ram = min(self.ram - left, self.shared or self.ram)
        return Budget(max(1, ram // _MIB) * _MIB, (self.gpu.free - _LEFT_ON_A_GPU) // _MIB * _MIB if self.gpu else None)

    def is_near(self, budget: Budget) -> bool:
        """Whether it is still free, and leaves little unused."""
        pools = [(budget.ram, self.budget.ram, min(self.ram, self.shared or self.ram))]
        if self.gpu:
            pools.append((budget.vram, self.budget.vram, self.gpu.free))
        is_alike = bool(budget.vram) == bool(self.gpu)
        return is_alike and all(then and now and _STILL_NEAR * now <= then <= free for then, now, free in pools)

    def in_words(self, budget: Budget) -> str:
        found = f"This machine has {human_bytes(self.ram)} of RAM free"
        ram, left = human_bytes(budget.ram or 0), human_bytes(self.ram - (budget.ram or 0))
        if self.gpu and budget.vram:
            which = f", the freest of {len(self.gpus)} GPUs" if len(self.gpus) > 1 else ""
            return (
                f"{found}, and {human_bytes(self.gpu.free)} on {self.gpu.name}{which}. The budget is "
                f"{human_bytes(budget.vram)} of the GPU and {ram} of RAM, which leaves "
                f"{human_bytes(self.gpu.free - budget.vram)} and {left} for the system."
            )
        if self.shared:
            found += f", and its GPU may use up to {human_bytes(self.shared)} of RAM"
        elif self.gpus:
            found += f", and too little on {self.gpus[0].name} to count"
        else:
            found += ", and no GPU was found (name one with --vram)"
        return f"{found}. The budget is {ram}, which leaves {left} for the system."


def read_machine() -> Machine:
    """Before a model is opened, which takes memory of both kinds."""
    return Machine(available_memory(), [*_nvidia_gpus(), *_amd_gpus()], _apple_limit())


def with_budget_of(machine: Machine, options: FitOptions, out: Path) -> FitOptions:
    """Free memory is never the same twice, so a fit goes on with the budget that it began with, if that is near."""
    note = cache_dir() / "budgets" / f"{hashed_name(ascii(str(out.resolve())))}.json"
    earlier = _earlier_budget(out, note)
    budget = earlier if earlier and machine.is_near(earlier) else machine.budget
    say(machine.in_words(budget) + (" That is as in the last run." if budget is earlier else ""))
    assert budget.ram
    if budget.vram:
        options = replace(options, budget=(), vram=budget.vram, ram=budget.ram)
    else:
        options = replace(options, budget=budget.ram)
    with suppress(OSError, SurgeryError):  # the cache may be read-only
        note.parent.mkdir(parents=True, exist_ok=True)
        write_json(note, options.goals[0], sync=False)
    return options


def _earlier_budget(out: Path, note: Path) -> Budget | None:
    """From the model's record, or until it is written from the note."""
    with suppress(OSError, ValueError, SurgeryError):
        if out.exists():
            records = [record for record in provenance.records_beside(out) if record["child"]["name"] == out.name]
            goal = records[-1].get("fit", {}).get("goal") if records else None
        else:
            goal = json.loads(note.read_bytes())
        return budget_of(parse(GoalRecord, goal))
    return None


def _nvidia_gpus() -> list[Gpu]:
    """One that shares the RAM gives no figure."""
    listing = _output_of("nvidia-smi", "--query-gpu=index,uuid,memory.free,name", "--format=csv,noheader,nounits")
    visible, gpus = os.environ.get("CUDA_VISIBLE_DEVICES"), []
    chosen = [word.strip() for word in (visible or "").split(",") if word.strip()]
    for line in listing.splitlines():
        if len(fields := line.split(", ", 3)) == 4 and fields[2].isdecimal():
            index, uuid, free, name = fields
            if visible is None or any(word == index or uuid.startswith(word) for word in chosen):
                gpus.append(Gpu(name, int(free) * _MIB))
    return gpus


def _amd_gpus() -> list[Gpu]:
    """By Linux's amdgpu driver."""
    gpus = []
    for device in sorted({path.parent.resolve() for path in _AMD_CARDS.glob("card*/device/mem_info_vram_total")}):
        with suppress(OSError, ValueError):
            total, used = (int((device / f"mem_info_vram_{part}").read_text()) for part in ("total", "used"))
            gpus.append(Gpu(f"an AMD GPU of {human_bytes(total)}", total - used))
    return gpus


def _apple_limit() -> int | None:
    """What the user has set, or else the share that Metal recommends."""
    if (platform.system(), platform.machine()) != ("Darwin", "arm64"):
        return None
    chosen, total = _output_of("sysctl", "-n", "iogpu.wired_limit_mb").strip(), psutil.virtual_memory().total
    if chosen.isdecimal() and int(chosen):
        return int(chosen) * _MIB
    return total * 3 // 4 if total > 36 * _GIB else total * 2 // 3


def _output_of(*command: str) -> str:
    """Nothing, if the program is missing or fails."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
