"""llama.cpp's logits, with the input of each GELU on the way. It runs as a script, since llama.cpp may abort."""

import ctypes
import pickle
import subprocess
import sys
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

from testkit import llama_cpp_worker as worker


class Tensor(ctypes.Structure):
    """`ggml_tensor` of build 9222."""

    _fields_ = [
        *[("type", c_int32), ("buffer", c_void_p), ("shape", c_int64 * 4), ("strides", c_size_t * 4)],
        *[("op", c_int32), ("op_params", c_int32 * 16), ("flags", c_int32), ("sources", c_void_p * 10)],
        *[("view_source", c_void_p), ("view_offset", c_size_t), ("data", c_void_p)],
    ]

    def rows(self):
        shape, strides = self.shape[::-1], self.strides[::-1]
        size = 4 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
        return np.ndarray(shape, np.float32, ctypes.string_at(self.data, size), 0, strides).reshape(-1, shape[-1])


def logits_and_gelu_inputs(path, ids):
    """Float32 [len(ids), vocabulary], and a list of float32 [rows, width]."""
    from testkit import llama_cpp

    prefix = llama_cpp.program("llama-quantize").parents[1]
    command = [sys.executable, "-m", __name__, next(prefix.glob("lib/libllama.[sd][oy]*")), path, *map(str, ids)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    assert result.returncode == 0, result.stderr[-3000:].decode(errors="replace")
    logits, inputs = pickle.loads(result.stdout)
    return np.frombuffer(logits, np.float32).reshape(len(ids), -1), inputs


def main(library_path, path, *ids):
    library, inputs = ctypes.CDLL(library_path), []
    for name, (result, *arguments) in (worker.SIGNATURES | {"ggml_op_desc": (c_char_p, c_void_p)}).items():
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    library.llama_backend_init()

    @ctypes.CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
    def watch(node, is_asking, _):
        """If we want every node, ggml asks about each just before computing it: GELU then overwrites its input."""
        if is_asking and library.ggml_op_desc(node) in (b"GELU", b"GEGLU"):
            inputs.append(Tensor.from_address(Tensor.from_address(node).sources[0]).rows())
        return True

    defaults = library.llama_context_default_params()
    defaults.cb_eval = ctypes.cast(watch, c_void_p)
    library.llama_context_default_params = lambda: defaults
    pickle.dump((worker.logits(library, path, list(map(int, ids)), 256, "f32"), inputs), sys.stdout.buffer)


if __name__ == "__main__":
    main(*sys.argv[1:])
