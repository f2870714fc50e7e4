"""`--budget auto`, on made-up machines."""

from types import SimpleNamespace

import pytest

from ablation.fit import machine
from ablation.fit.machine import Gpu, Machine, read_machine, with_budget_of
from ablation.fit.options import FitOptions
from surgery.anatomy.budget import Budget
from surgery.support.errors import SurgeryError

MIB, GIB = 1 << 20, 1 << 30
NVIDIA = "0, GPU-aa11, 11800, NVIDIA GeForce RTX 3060\n1, GPU-bb22, 23900, NVIDIA RTX A5000, rev. 2\n"


@pytest.fixture(autouse=True)
def programs(monkeypatch, tmp_path):
    """What each program prints, on a Linux machine with 30 GiB free and no GPU."""
    printed = {}
    monkeypatch.setattr(machine, "_output_of", lambda program, *_: printed.get(program, ""))
    monkeypatch.setattr(machine, "available_memory", lambda: 30 * GIB)
    monkeypatch.setattr(machine, "_AMD_CARDS", tmp_path / "drm")
    monkeypatch.setattr(machine.platform, "system", lambda: "Linux")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("GGUF_SURGERY_CACHE", str(tmp_path / "cache"))
    return printed


def test_with_no_gpu_there_is_one_pool_and_some_is_left():
    found = read_machine()
    assert found.budget == Budget(27 * GIB)
    assert "no GPU was found" in found.in_words(found.budget) and "leaves 3.0 GiB" in found.in_words(found.budget)
    assert [Machine(free * GIB, [], None).budget.ram / GIB for free in (2, 8)] == [1.5, 7]


@pytest.mark.parametrize(("visible", "free"), [(None, 23900), ("0", 11800), ("GPU-aa", 11800), ("", 0), ("-1", 0)])
def test_the_freest_visible_nvidia_card_is_counted(programs, monkeypatch, visible, free):
    programs["nvidia-smi"] = NVIDIA
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert read_machine().budget == Budget(27 * GIB, (free - 256) * MIB if free else None)


@pytest.mark.parametrize("line", ["0, GPU-cc, [N/A], NVIDIA GB10", "0, GPU-cc, 900, NVIDIA T400", "No devices"])
def test_a_gpu_that_shares_the_ram_or_is_full_gives_one_pool(programs, line):
    programs["nvidia-smi"] = line
    assert read_machine().budget == Budget(27 * GIB)


def test_an_amd_card_is_read_from_its_driver_and_an_integrated_one_is_passed_over(tmp_path):
    for card, total, used in (("card0", 512 * MIB, 0), ("card1", 16 * GIB, GIB)):
        (device := tmp_path / "drm" / card / "device").mkdir(parents=True)
        (device / "mem_info_vram_total").write_text(f"{total}\n")
        (device / "mem_info_vram_used").write_text(f"{used}\n")
    assert read_machine().budget.vram == 15 * GIB - 256 * MIB


@pytest.mark.parametrize(("total", "chosen", "budget"), [(36, "0", 24), (48, "0", 27), (36, "26624\n", 26)])
def test_a_mac_has_one_pool_within_what_its_gpu_may_use(programs, monkeypatch, total, chosen, budget):
    programs["sysctl"] = chosen
    monkeypatch.setattr(machine.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(machine.platform, "machine", lambda: "arm64")
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(total=total * GIB))
    assert read_machine().budget == Budget(budget * GIB)


def test_a_rerun_keeps_its_budget_until_the_machine_has_really_changed(tmp_path, capsys):
    def goal(ram, vram, out="a.gguf"):
        found = Machine(int(ram * GIB), [Gpu("a card", int(vram * GIB))], None)
        return with_budget_of(found, FitOptions("m.gguf", budget="auto"), tmp_path / out).goals[0]

    first = goal(30, 12)
    assert first == {"kind": "vram", "bytes": 12 * GIB - 256 * MIB, "ram": 27 * GIB}
    assert "12.0 GiB on a card" in capsys.readouterr().err
    assert goal(28.5, 11.9) == goal(32, 12.5) == first != goal(28.5, 11.9, "b.gguf")
    assert "as in the last run" in capsys.readouterr().err
    assert goal(30, 11)["bytes"] < 11 * GIB and goal(60, 11)["ram"] == 54 * GIB


@pytest.mark.parametrize(
    ("goal", "message"),
    [
        ({"budget": ["auto", "4G"]}, "makes one file"),
        ({"budget": "auto", "vram": "4G"}, "one or the other"),
        ({"ram": "4G"}, "Give --vram too"),
        ({"budget": "auto", "ladder": True}, "makes one file"),
        ({"vram": "auto"}, "is not a size"),
    ],
)
def test_goals_that_contradict_each_other_are_refused(goal, message):
    with pytest.raises(SurgeryError, match=message):
        FitOptions("m.gguf", **goal)
