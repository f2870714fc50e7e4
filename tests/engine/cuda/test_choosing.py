"""Which back end opens, and what the user is told."""

import ctypes
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest
from packaging.requirements import Requirement

from engine import devices
from surgery.support.errors import SurgeryError


@pytest.fixture
def machine(monkeypatch):
    def having(*, gpu, extra):
        monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
        monkeypatch.setattr(devices, "_count_gpus", lambda: int(gpu))
        monkeypatch.setattr(devices, "find_spec", lambda name: extra)
        devices.say_once.cache_clear()

    return having


@pytest.mark.parametrize(("gpu", "extra"), [(False, False), (False, True), (True, False)])
def test_cuda_names_what_is_missing_and_auto_falls_back_in_one_line(machine, capsys, gpu, extra):
    machine(gpu=gpu, extra=extra)

    with pytest.raises(SurgeryError) as refusal:
        devices.open_backend("cuda")
    names = [devices.open_backend("auto").name for _ in range(2)]

    assert ("no NVIDIA GPU" in str(refusal.value), "[cuda]" in str(refusal.value)) == (not gpu, not extra)
    assert names == ["cpu", "cpu"]
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Using the CPU: " + ("the cuda extra" if gpu else "no NVIDIA GPU"))


def test_auto_leaves_a_gpu_that_cannot_be_trusted(machine, monkeypatch, capsys):
    opening = pytest.importorskip("engine.cuda.opening", reason="needs the cuda-check extra", exc_type=ImportError)
    machine(gpu=True, extra=True)

    def refuse(*options):
        raise SurgeryError("the GPU failed its check. Use --device cpu.")

    monkeypatch.setattr(opening, "open_cuda", refuse)

    assert devices.open_backend("auto", precision="tf32").describe()["precision"] == "float32"
    assert capsys.readouterr().err == "Using the CPU, in float32: the GPU failed its check.\n"
    with pytest.raises(SurgeryError, match="failed its check"):
        devices.open_backend("cuda")


def test_any_failure_to_start_cuda_is_a_reason_and_no_traceback(machine, monkeypatch, capsys):
    machine(gpu=True, extra=True)
    monkeypatch.setitem(sys.modules, "engine.cuda.opening", None)  # importing it now fails

    assert devices.open_backend("auto").name == "cpu"
    assert capsys.readouterr().err.startswith("Using the CPU: CUDA could not start (ModuleNotFoundError: import of")
    with pytest.raises(SurgeryError, match=r"cannot use --device cuda: CUDA could not start \(ModuleNotFoundError"):
        devices.open_backend("cuda")


@pytest.mark.parametrize(("status", "reason"), [(100, "no NVIDIA GPU was found"), (803, "with error 803")])
def test_a_broken_driver_is_not_called_a_missing_gpu(monkeypatch, capsys, status, reason):
    monkeypatch.delenv("NUMBA_ENABLE_CUDASIM", raising=False)
    monkeypatch.setattr(devices, "ctypes", Mock(wraps=ctypes, CDLL=lambda name: Mock(cuInit=lambda flags: status)))
    devices.say_once.cache_clear()

    assert devices.open_backend("auto").name == "cpu"
    assert capsys.readouterr().err.endswith(f"{reason}.\n")


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_the_extras_hold_numpy_to_what_numba_cuda_can_import(extra):
    extras = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    needs = {need.name: need for need in map(Requirement, extras[f"{extra}-check"])}

    assert list(needs["numpy"].specifier.filter(["2.4.6", "2.5.0"])) == ["2.4.6"]
    assert needs["numba-cuda"].extras == {extra.replace("cuda", "cu")}


def test_falling_back_imports_nothing_of_cuda():
    script = (
        "import sys; from engine import devices; devices._count_gpus = lambda: 0; devices.open_backend('auto');"
        "print([name for name in sys.modules if name.startswith(('numba.cuda', 'cuda.', 'engine.cuda', 'nvmath'))])"
    )

    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device must be auto, cpu, cuda, torch"),
        ({"precision": "half"}, "not a precision"),
        ({"device_memory": 0}, "above 0"),
        ({"device": "cpu", "precision": "tf32"}, "is for a GPU"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(SurgeryError, match=message):
        devices.open_backend(**options)
