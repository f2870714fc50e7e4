"""When PyTorch is taken, on which device, and what a refusal says."""

import subprocess
import sys
from importlib import metadata
from unittest.mock import Mock

import pytest

pytest.importorskip("torch", reason="needs the torch extra")

import torch

import engine
from engine import devices
from engine.torch import opening
from surgery import SurgeryError
from tests.support.torch_devices import like_a_gpu


@pytest.fixture
def machine(monkeypatch):
    """Gives the devices that were opened. None of them is real."""

    def having(version="2.13.0+cu130", gpus=0):
        def installed(name):
            if version is None:
                raise metadata.PackageNotFoundError(name)
            return version

        opened = []
        monkeypatch.setattr(devices, "metadata", Mock(wraps=metadata, version=installed))
        devices.metadata.PackageNotFoundError = metadata.PackageNotFoundError
        monkeypatch.setattr(devices, "_count_gpus", lambda: gpus)
        monkeypatch.setattr(devices, "find_spec", lambda name: None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(opening, "_weights", lambda place, _: opened.append(str(place)) or like_a_gpu().weights)
        devices.say_once.cache_clear()
        return opened

    return having


@pytest.mark.parametrize(
    ("device", "setup", "message"),
    [
        ("torch", {"version": None}, r'the torch extra is not installed \(pip install ".\[torch\]"\)'),
        ("torch:cpu", {"version": "2.4.1"}, "PyTorch 2.4.1 is too old"),
        ("torch:mps", {"gpus": 1}, "finds no Apple GPU"),
        ("torch:cuda", {}, "finds no NVIDIA or AMD GPU"),
        ("torch:cuda:2", {"gpus": 2}, "has no cuda:2. The last GPU is cuda:1"),
        ("torch:cuda:-1", {}, "device must be auto, cpu, cuda, torch"),
        ("torch:meta", {}, "device must be auto, cpu, cuda, torch"),
    ],
)
def test_a_refusal_names_what_is_missing(machine, tiny, device, setup, message):
    machine(**setup)

    with pytest.raises(SurgeryError, match=message):
        engine.load(tiny(), device)
    assert devices.has_gradients() == ("version" not in setup)


def test_measuring_in_less_than_float32_is_refused():
    with pytest.raises(SurgeryError, match="PyTorch measures in float32"):
        devices.open_backend("torch:cpu", precision="tf32")


def test_plain_torch_says_so_when_it_takes_the_cpu(machine, capsys):
    opened = machine()

    devices.open_backend("torch")

    assert opened == ["cpu"]
    assert capsys.readouterr().err == "Using the CPU: PyTorch finds no GPU.\n"


def test_auto_takes_a_gpu_of_torch_only_when_asked_to_prefer_it(machine):
    opened = machine(gpus=1)

    assert devices.open_backend("auto").name == "cpu"
    assert devices.open_backend("cpu", prefer_torch=True).name == "cpu"
    assert devices.open_backend("auto", prefer_torch=True).name.startswith("torch")
    assert opened == ["cuda:0"]


def test_workers_take_the_gpus_in_turn_unless_one_is_named(machine):
    opened = machine(gpus=2)

    for device, rank in [("torch", 0), ("torch", 1), ("torch:cuda", 3), ("auto", 2), ("auto", 3), ("torch:cuda:0", 1)]:
        devices.open_backend(device, prefer_torch=True, rank=rank)

    assert opened == [f"cuda:{index}" for index in (0, 1, 1, 0, 1, 0)]


def test_a_gpu_that_fails_is_a_refusal_and_auto_goes_on_without_it(machine, monkeypatch, capsys):
    machine(gpus=1)
    monkeypatch.setattr(opening, "_weights", Mock(side_effect=RuntimeError("no kernel image\nfor this GPU")))

    with pytest.raises(SurgeryError, match=r"PyTorch could not start \(RuntimeError: no kernel image\)"):
        devices.open_backend("torch")
    assert devices.open_backend("auto", prefer_torch=True).name == "cpu"
    assert capsys.readouterr().err.startswith("Not using PyTorch: it could not start (RuntimeError: no kernel image).")


@pytest.mark.optional
@pytest.mark.skipif(bool(opening.find_gpu()), reason="this machine has a GPU")
def test_torch_is_not_imported_where_no_gpu_can_be():
    script = (
        "import sys; from engine import devices; devices.metadata.version = lambda name: '2.13.0';"
        "devices.open_backend('auto', prefer_torch=True); print(devices.has_gradients(), 'torch' in sys.modules)"
    )

    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True False\n"


def test_numba_does_not_leave_pytorch_with_nested_threads():
    program = """
import numba, threadpoolctl
from engine.devices import open_backend
numba.get_num_threads()
open_backend("torch:cpu")
for library in threadpoolctl.ThreadpoolController().select(prefix="libgomp").lib_controllers:
    assert not library.dynlib.omp_get_nested()
"""

    subprocess.run([sys.executable, "-c", program], check=True)
