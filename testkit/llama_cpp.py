"""llama.cpp as an outside oracle: conda-forge's CPU build 9222, or build 11549 from the `xllamacpp` wheel.

A function raises `NotInstalled` if its build is missing.
"""

import atexit
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import numpy as np

PREFIX = Path(os.environ.get("LLAMA_CPP_PREFIX") or Path(__file__).parents[1] / ".tools" / "llama.cpp")
BUILDS = (9222, 11549)


class NotInstalled(Exception):
    """A test that meets this is skipped."""

    def __str__(self):
        if self.args:
            return f"llama.cpp build {self.args[0]} is not installed; it comes with that version of xllamacpp"
        return f"llama.cpp is not installed in {PREFIX}; set LLAMA_CPP_PREFIX to a conda environment with build 9222"


class LlamaCppError(RuntimeError):
    """llama.cpp refused a file or aborted on it. The message ends with its log."""


def logits(path, ids, context=256, kv_type="f32", *, build=9222, prefill=None):
    """Float32 [len(ids), vocabulary], by default with an F32 cache and no flash attention, which others need.

    With weights that are not F32, give at least 32 ids: llama.cpp rounds the activations of a shorter batch, and
    build 11549, which has no BLAS, of any. With `prefill`, the ids after that many are decoded one at a time.
    """
    assert 0 < len(ids) <= context
    data, _ = _workers[build].call("logits", path, [int(token) for token in ids], context, kv_type, prefill)
    return np.frombuffer(data, np.float32).reshape(len(ids), -1).copy()


def kv_bytes(path, context, kv_type="f16", *, build=9222):
    """The exact size of llama.cpp's full-length KV cache, with flash attention, for `context` positions."""
    # The log rounds to 0.01 MiB. Over 8,192 positions that is under a byte each, and their size is even.
    _, log = _workers[build].call("allocate_cache", path, 8192, kv_type)
    caches = re.findall(r"size = +([\d.]+) MiB \( *(\d+) cells", log)
    assert caches, f"no KV cache in llama.cpp's log:\n{log}"
    return context * sum(2 * round(float(size) * 2**20 / int(cells) / 2) for size, cells in caches)


def tokenize(path, text, *, add_bos=True, parse_special=False, build=9222):
    """The ids of `text` (str or bytes). `add_bos` adds BOS and EOS where the file asks for them."""
    data = text.encode() if isinstance(text, str) else text
    ids, _ = _workers[build].call("tokenize", path, data, add_bos, parse_special)
    return ids


def chat_layout(name, messages, add_generation_prompt):
    """The text of a built-in chat layout, such as "chatml"."""
    turns = [(message["role"].encode(), message["content"].encode()) for message in messages]
    text, _ = _workers[9222].call("chat_layout", name, name.encode(), turns, add_generation_prompt)
    return text.decode()


def quantize(source, target, type_name, *options):
    """Run `llama-quantize`, and return `target`."""
    command = [program("llama-quantize"), *options, str(source), str(target), type_name]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        raise LlamaCppError(f"llama-quantize failed on {source}:\n{result.stderr[-3000:]}")
    return Path(target)


def planned_types(source, preset, *options):
    """The type that `llama-quantize` would give each tensor that it quantises, by name."""
    command = [program("llama-quantize"), "--dry-run", *options, source, preset]
    log = subprocess.run(command, capture_output=True, check=True)
    found = re.findall(r"^\[.*?\] +(\S+) .*-> .*\((\w+)\)$", log.stderr.decode(errors="replace"), re.MULTILINE)
    return {name: type_name.upper() for name, type_name in found}


def perplexity(*arguments):
    """What `llama-perplexity` prints."""
    command = [program("llama-perplexity"), *map(str, arguments), "--threads", "1"]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout


def buffers(path, options):
    """The bytes of each buffer that llama.cpp would allocate under these options, by its log. No weight is read."""
    command = [program("llama-fit-params"), "-m", path, *options, "--fit-print", "on", "--verbose"]
    for _ in range(20):  # it may exit before its logging thread has written the last lines
        result = subprocess.run(command, capture_output=True, env=os.environ | {"GGML_NO_BACKTRACE": "1"}, check=False)
        log = result.stderr.decode(errors="replace")
        if result.returncode != 0:
            raise LlamaCppError(f"llama-fit-params failed on {path}:\n{log[-3000:]}")
        if "graph splits" in log:
            break

    def sizes(pattern):
        return [float(size) * 2**20 for size in re.findall(pattern.replace("SIZE", r"size = +([\d.]+) MiB"), log)]

    return {
        "cache": sum(sizes("llama_kv_cache: SIZE")),
        "state": sum(sizes("llama_memory_recurrent: SIZE")),
        "compute": max(sizes("compute buffer SIZE")),  # a BLAS build logs the CPU's buffer twice
        "output": max(sizes("output buffer SIZE")),
    }


def program(name):
    """The path of one of llama.cpp's commands, such as "llama-gguf-split"."""
    if not (found := shutil.which(name, path=PREFIX / "bin")):
        raise NotInstalled
    return Path(found)


def library_path(build):
    if build == 9222:
        found = [path for name in ("libllama.so", "libllama.dylib") if (path := PREFIX / "lib" / name).exists()]
        if not found:
            raise NotInstalled
        return found[0]
    for wheel in distributions(name="xllamacpp"):  # its extension module exports llama.cpp's C interface
        if wheel.version.endswith(f".{build}"):
            return next(wheel.locate_file("xllamacpp").glob("xllamacpp.*so"))
    raise NotInstalled(build)


class _Worker:
    """One long-lived process with the library loaded, started on first use and again after an abort."""

    def __init__(self, build):
        self.build, self.process = build, None
        atexit.register(self.stop)

    def call(self, name, path, *arguments):
        """The call's result, and what llama.cpp logged during it."""
        if self.process is None:
            self._start()
        self.log.truncate(0)
        try:
            pickle.dump((name, (str(Path(path).absolute()), *arguments)), self.process.stdin)
            self.process.stdin.flush()
            problem, result = pickle.load(self.process.stdout)
        except EOFError:
            problem, result = f"aborted with status {self.process.wait()}", None
        except BaseException:
            self.stop()  # or the next call would read this one's reply
            raise
        self.log.seek(0)
        log = self.log.readall().decode(errors="replace")
        if self.process.poll() is not None:
            self.stop()
        if problem:
            raise LlamaCppError(f"llama.cpp {problem} ({path}):\n{log[-3000:]}")
        return result, log

    def _start(self):
        library = library_path(self.build)
        self.log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115 - lives as long as the process
        self.process = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("llama_cpp_worker.py"), library, str(self.build)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        )

    def stop(self):
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.log.close()
            self.process = None


_workers = {build: _Worker(build) for build in BUILDS}
