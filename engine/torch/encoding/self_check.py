"""Checks a GPU's encoder, once in a process, against the same code on the CPU."""

from dataclasses import replace
from functools import cache

import numpy as np
import torch

from engine.backend import Matrix
from engine.compiling import say_once
from engine.encoding.encoder import Encoding, HessianShape
from engine.encoding.rows import TRIES
from engine.encoding.tensor import decoded
from engine.torch.device import TorchDevice, take, upload
from engine.torch.encoding.encoder import encode_on
from engine.torch.encoding.hessians import DeviceHessians
from engine.torch.ranking import route

_EXPERTS, _ROWS, _COLUMNS, _TOKENS = 3, 16, 512, 600
_TOLERANCE = 0.15  # a last bit changes a row's later codes. Without its Hessian the error is several times as large.


@cache
def can_encode(device: TorchDevice) -> bool:
    """If not, it says why."""
    try:
        found, expected = (_error(each) for each in (device, replace(device, place=torch.device("cpu"))))
        if abs(found / expected - 1) <= _TOLERANCE:
            return True
        reason = "the GPU failed its check"
    except (RuntimeError, TypeError) as error:  # such as an operation that this device lacks
        reason = f"the GPU could not ({type(error).__name__})"
    say_once(f"Encoding on the CPU: {reason}.")
    return False


def _error(device: TorchDevice) -> float:
    """Of some experts' products, where the inputs are closely related."""
    rng = np.random.default_rng(0)
    x, mixing, scores, weights = (
        rng.standard_normal(shape, np.float32)
        for shape in ((_TOKENS, 32), (32, _COLUMNS), (_TOKENS, _EXPERTS), (_EXPERTS, _ROWS, _COLUMNS))
    )
    routing = route(upload(scores, device.place), 2, None, None)
    hessians = DeviceHessians(device, HessianShape(_EXPERTS, _COLUMNS, _COLUMNS, pooled=True))
    hessians.add(take(upload(x @ mixing, device.place), routing.sources), routing)
    encoding = Encoding(Matrix("F32", _COLUMNS, weights.view(np.uint8)), "Q4_K", hessians.factorise())
    packed = encode_on(device, encoding, TRIES, lambda function, tasks: list(map(function, tasks)))
    return float(np.square((decoded(packed, "Q4_K") - weights) @ mixing.T).sum())
