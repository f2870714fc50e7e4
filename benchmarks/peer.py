"""llama.cpp built for this machine, at its best: flash attention, an f16 cache, and no copy of its logits.

Install it with: CMAKE_ARGS=-DGGML_NATIVE=ON pip install --no-binary llama-cpp-python llama-cpp-python
"""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import llama_cpp as api
import numpy as np

_BATCH = 512


@api.llama_log_callback
def _silence(level: int, text: bytes, data: object) -> None:
    pass


def describe() -> str:
    features = [
        part.split(" = ")[0].split()[-1] for part in api.llama_print_system_info().decode().split("|") if "= 1" in part
    ]
    return f"llama-cpp-python {api.__version__} ({' '.join(features)})"


class Peer:
    def __init__(self, path: Path, context: int) -> None:
        api.llama_log_set(_silence, None)
        api.llama_backend_init()
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        settings = api.llama_context_default_params()
        settings.n_ctx, settings.n_batch, settings.n_ubatch = context, _BATCH, _BATCH
        settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
        self._context = api.llama_init_from_model(self._model, settings)
        self._batch, self._length = api.llama_batch_init(_BATCH, 0, 1), 0

    def restart(self, threads: int) -> None:
        api.llama_set_n_threads(self._context, threads, threads)
        api.llama_memory_clear(api.llama_get_memory(self._context), False)
        self._length = 0

    def feed(self, ids: Sequence[int]) -> None:
        """Append the tokens, computing the logits of every one."""
        batch = self._batch
        for start in range(0, len(ids), _BATCH):
            part = ids[start : start + _BATCH]
            batch.n_tokens = len(part)
            for i, token in enumerate(part):
                batch.token[i], batch.pos[i], batch.logits[i] = token, self._length + i, 1
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, 0
            if status := api.llama_decode(self._context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            api.llama_synchronize(self._context)
            self._length += len(part)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """Of one batch after a restart: float32 [tokens, vocabulary]."""
        assert len(ids) <= _BATCH and not self._length
        self.feed(ids)
        vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        return np.ctypeslib.as_array(api.llama_get_logits(self._context), (len(ids), vocabulary)).copy()

    def close(self) -> None:
        api.llama_batch_free(self._batch)
        api.llama_free(self._context)
        api.llama_model_free(self._model)


def quantize(source: Path, target: Path, type_name: str) -> None:
    api.llama_log_set(_silence, None)
    settings = api.llama_model_quantize_default_params()
    settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{type_name}")
    if api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantise {source} as {type_name}")
