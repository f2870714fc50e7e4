"""What stands in for a GPU of PyTorch's: the CPU taking a GPU's paths, and the meta device, which holds no values."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.torch.backend import TorchBackend
from engine.torch.device import TorchDevice
from engine.torch.weights import DeviceWeights


def like_a_gpu(place="cpu", budget=1 << 30, has_bfloat16=False):
    return TorchBackend(DeviceWeights(TorchDevice(torch.device(place), place, budget, False, has_bfloat16)))


def on_meta(**options):
    """Reading any value raises, except the token ids, which are given as zeros and counted in `lookups`."""
    ops = like_a_gpu("meta", **options)
    ops.lookups = []

    def download(ids):
        assert ids.dtype == torch.int32 and ids.ndim == 1
        ops.lookups.append(ids)
        return np.zeros(len(ids), np.int32)

    ops.download = download
    return ops


class OneDevice(TorchDispatchMode):
    """Refuses float64, and any operation but an upload that mixes the host's arrays with the device's."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        tensors = [x for x in tree_leaves((arguments, keywords, result)) if isinstance(x, torch.Tensor) and x.ndim]
        assert all(x.dtype != torch.float64 for x in tensors), operation
        is_upload = operation in (torch.ops.aten._to_copy.default, torch.ops.aten.lift_fresh.default)
        assert is_upload or all(x.is_meta for x in tensors), operation
        return result


class WideProducts(TorchDispatchMode):
    """Gives the CPU the products of bfloat16 with a float32 result that only a GPU has, and counts them."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation in (torch.ops.aten.mm.dtype, torch.ops.aten.bmm.dtype):
            a, b = arguments[:2]
            assert a.dtype == b.dtype == torch.bfloat16
            self.count += 1
            return a.float() @ b.float()
        return operation(*arguments, **(keywords or {}))
