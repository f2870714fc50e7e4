"""Serves pickled calls into libllama from stdin. It is its own process because llama.cpp aborts on some files.

The structures mirror llama.h of builds 9222 and 11549; they pass by value, and each build lays them out differently.
"""

import ctypes
import os
import pickle
import sys
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_float, c_int32, c_size_t, c_void_p
from functools import lru_cache
from pathlib import Path

KV_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q8_0": 8}


def _fields(*groups):
    return [(name, kind) for kind, names in groups for name in names.split()]


class ModelParams(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "devices tensor_buft_overrides"),
        (c_int32, "n_gpu_layers split_mode main_gpu"),
        (c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
        (c_bool, "vocab_only use_mmap use_direct_io use_mlock check_tensors use_extra_bufts no_host no_alloc"),
    )


class ContextParams(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_threads n_threads_batch"),
        (c_int32, "ctx_type rope_scaling_type pooling_type attention_type flash_attn_type"),
        (c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow"),
        (c_int32, "yarn_orig_ctx"),
        (c_float, "defrag_thold"),
        (c_void_p, "cb_eval cb_eval_user_data"),
        (c_int32, "type_k type_v"),
        (c_void_p, "abort_callback abort_callback_data"),
        (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        (c_void_p, "samplers"),
        (c_size_t, "n_samplers"),
    )


class ModelParams11549(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "devices tensor_buft_overrides"),
        (c_int32, "n_gpu_layers split_mode load_mode lazy_mode main_gpu"),
        (c_void_p, "tensor_split progress_callback progress_callback_user_data kv_overrides"),
        (c_bool, "vocab_only check_tensors use_extra_bufts no_host no_alloc load_mtp"),
    )


class ContextParams11549(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "n_ctx n_batch n_ubatch n_seq_max n_rs_seq n_outputs_max n_outputs_max_per_seq"),
        (c_int32, "n_threads n_threads_batch ctx_type rope_scaling_type pooling_type attention_type flash_attn_type"),
        (c_float, "rope_freq_base rope_freq_scale yarn_ext_factor yarn_attn_factor yarn_beta_fast yarn_beta_slow"),
        (c_int32, "yarn_orig_ctx"),
        (c_float, "defrag_thold"),
        (c_void_p, "cb_eval cb_eval_user_data"),
        (c_int32, "type_k type_v"),
        (c_size_t, "moe_cache_size"),
        (c_void_p, "abort_callback abort_callback_data"),
        (c_bool, "embeddings offload_kqv no_perf op_offload swa_full kv_unified"),
        (c_void_p, "samplers"),
        (c_size_t, "n_samplers"),
        (c_void_p, "ctx_other"),
    )


LAYOUTS = {9222: {}, 11549: {ModelParams: ModelParams11549, ContextParams: ContextParams11549}}


class Batch(ctypes.Structure):
    _fields_ = _fields((c_int32, "n_tokens"), (c_void_p, "token embd pos n_seq_id seq_id logits"))


SIGNATURES = {
    "llama_backend_init": (None,),
    "llama_model_default_params": (ModelParams,),
    "llama_context_default_params": (ContextParams,),
    "llama_model_load_from_file": (c_void_p, c_char_p, ModelParams),
    "llama_init_from_model": (c_void_p, c_void_p, ContextParams),
    "llama_model_get_vocab": (c_void_p, c_void_p),
    "llama_vocab_n_tokens": (c_int32, c_void_p),
    "llama_tokenize": (c_int32, c_void_p, c_char_p, c_int32, c_void_p, c_int32, c_bool, c_bool),
    "llama_chat_apply_template": (c_int32, c_char_p, c_void_p, c_size_t, c_bool, c_char_p, c_int32),
    "llama_decode": (c_int32, c_void_p, Batch),
    "llama_get_logits": (c_void_p, c_void_p),
    "llama_free": (None, c_void_p),
    "llama_model_free": (None, c_void_p),
}


class Refused(Exception):
    pass


class Model:
    def __init__(self, library, path, vocab_only=False):
        self.library = library
        params = library.llama_model_default_params()
        # Repacked weights would always be multiplied with rounded activations.
        params.n_gpu_layers, params.vocab_only, params.use_extra_bufts = 0, vocab_only, False
        self.handle = library.llama_model_load_from_file(os.fsencode(path), params)
        if not self.handle:
            raise Refused("refused to load the model")
        self.vocabulary = library.llama_model_get_vocab(self.handle)

    def __del__(self):
        self.library.llama_model_free(self.handle)

    @contextmanager
    def context(self, **settings):
        params = self.library.llama_context_default_params()
        for name, value in {"n_threads": 1, "n_threads_batch": 1, "swa_full": True, **settings}.items():
            setattr(params, name, value)
        context = self.library.llama_init_from_model(self.handle, params)
        if not context:
            raise Refused("could not create a context")
        try:
            yield context
        finally:
            self.library.llama_free(context)


def _cache(kv_type, flash):
    return {"type_k": KV_TYPES[kv_type], "type_v": KV_TYPES[kv_type], "flash_attn_type": int(flash)}


def logits(library, path, ids, length, kv_type, prefill=None):
    """The first `prefill` ids, by default all, are one batch; the rest go one at a time."""
    model, first, rows = Model(library, path), prefill or len(ids), []
    with model.context(n_ctx=length, n_batch=first, n_ubatch=first, **_cache(kv_type, kv_type != "f32")) as ctx:
        for part in (ids[:first], *([token] for token in ids[first:])):
            count = len(part)
            tokens, wanted = (c_int32 * count)(*part), (ctypes.c_int8 * count)(*[1] * count)
            batch = Batch(n_tokens=count, token=ctypes.addressof(tokens), logits=ctypes.addressof(wanted))
            if library.llama_decode(ctx, batch) != 0:
                raise Refused("could not decode the tokens")
            size = count * library.llama_vocab_n_tokens(model.vocabulary) * ctypes.sizeof(c_float)
            rows.append(ctypes.string_at(library.llama_get_logits(ctx), size))
    return b"".join(rows)


def allocate_cache(library, path, length, kv_type):
    # Without flash attention, V is padded to the widest block's.
    with Model(library, path).context(n_ctx=length, n_batch=32, n_ubatch=32, **_cache(kv_type, True)):
        pass


@lru_cache(maxsize=2)
def _vocabulary(library, path, *file_identity):
    return Model(library, path, vocab_only=True)


def tokenize(library, path, text, add_special, parse_special):
    stat = Path(path).stat()
    model = _vocabulary(library, path, stat.st_ino, stat.st_size, stat.st_ctime_ns)
    ids = (c_int32 * (3 * len(text) + 8))()  # a space can become three byte tokens
    count = library.llama_tokenize(model.vocabulary, text, len(text), ids, len(ids), add_special, parse_special)
    if count < 0:
        raise Refused("could not tokenise the text")
    return ids[:count]


def chat_layout(library, _, name, turns, add_prompt):
    messages, text = (c_char_p * 2 * len(turns))(*turns), ctypes.create_string_buffer(1 << 16)
    if library.llama_chat_apply_template(name, messages, len(turns), add_prompt, text, len(text)) < 0:
        raise Refused("has no such layout")
    return text.value


def serve(library_path, build):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the library prints belongs in the log
    library = ctypes.CDLL(library_path)
    for name, kinds in SIGNATURES.items():
        result, *arguments = (LAYOUTS[build].get(kind, kind) for kind in kinds)
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    library.llama_backend_init()

    calls = {call.__name__: call for call in (logits, allocate_cache, tokenize, chat_layout)}
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = None, calls[name](library, *arguments)
        except Refused as refusal:
            reply = str(refusal), None
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
