"""Runs CUDA's tests without a GPU. The simulator needs a process of its own, since numba chooses once."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs the cuda-check extra")


def run_parity(*options):
    files = "tests/engine/test_operations.py", "tests/engine/cuda/parity.py"
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", *files]
    result = subprocess.run(
        [*command, *options],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
    return result.stdout


def test_operations_in_the_simulator():
    assert "[on_cuda-" in run_parity("-k", "cuda and not test_model")


def test_models_in_the_simulator():
    run_parity("-k", "test_model")
