"""What the driver API's documentation allows, where the usual behaviour is kinder."""

import ctypes
from collections import deque

import numpy as np
import pytest

pytest.importorskip("numba_cuda", reason="needs the cuda-check extra")

from engine.cuda import driver
from engine.cuda.device import DeviceArray


def test_a_copy_that_the_driver_reads_late_still_brings_the_values_that_were_given(monkeypatch):
    done, waiting = (driver.cu.CUresult.CUDA_SUCCESS,), (driver.cu.CUresult.CUDA_ERROR_NOT_READY,)
    queued, contexts = [], []
    calls = {
        "cuCtxSetCurrent": lambda context: contexts.append(context) or done,
        "cuMemcpyHtoDAsync": lambda *copy: queued.append(copy[:3]) or done,
        "cuEventCreate": lambda flags: (*done, object()),
        "cuEventRecord": lambda *_: done,
        "cuEventDestroy": lambda event: done,
        "cuEventQuery": lambda event: waiting if queued else done,
    }
    for name, function in calls.items():
        monkeypatch.setattr(driver.cu, name, function)
    gpu = driver.Driver.__new__(driver.Driver)
    gpu._context, gpu._queue, gpu._unread = "ours", None, deque()
    memory, values = np.zeros((3, 64), np.float32), np.empty(64, np.float32)
    rows = DeviceArray(memory.ctypes.data, memory.shape, memory.dtype)

    for row in range(3):
        values[:] = row + 1
        contexts.clear()
        gpu.copy_in(rows[row : row + 1], values)
        assert contexts, "another library may have made its own context current since the last call"
    while queued:
        ctypes.memmove(*queued.pop())
    gpu._release_read()

    assert (memory == [[1], [2], [3]]).all()
    assert not gpu._unread


@pytest.mark.parametrize(
    ("capability", "cuda_driver", "packages", "refusal"),
    [
        ((7, 0), 13, 12, None),
        ((7, 5), 13, 13, None),
        ((6, 1), 12, 12, "needs compute capability 7.0"),
        ((7, 0), 13, 13, "the GPU is too old for the installed CUDA 13 packages"),
        ((9, 0), 12, 13, "driver is too old for the installed CUDA 13 packages"),
        ((9, 0), 11, 12, "Update the driver"),
    ],
)
def test_the_gpu_the_driver_and_the_packages_must_suit_each_other(capability, cuda_driver, packages, refusal):
    if refusal is None:
        driver.check_supported("GPU", capability, True, cuda_driver, packages)
    else:
        with pytest.raises(driver.DeviceError, match=refusal):
            driver.check_supported("GPU", capability, True, cuda_driver, packages)
