"""Compares our importance matrix with `llama-imatrix`'s, on the very same windows."""

from pathlib import Path

import gguf
import numpy as np

from ablation.importance import add_importance, no_importance
from engine.network import Network
from engine.tokenizer import Tokenizer

Tensors = dict[str, np.ndarray]


def read_imatrix(path: Path) -> Tensors:
    """The sums and counts, as `gguf` reads them. Newer builds add statistics, which no quantiser needs."""
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name: np.array(tensor.data) for tensor in tensors if tensor.name.endswith((".in_sum2", ".counts"))}


def peer_command(program: str | Path, model: Path, text: Path, out: Path, ctx: int, chunks: int) -> list[str]:
    words = [program, "-m", model, "-f", text, "-o", out, "-c", ctx, "--chunks", chunks, "--no-ppl", "--no-escape"]
    return list(map(str, words))


def on_peer_windows(network: Network, text: Path, ctx: int, chunks: int, with_output: bool = False) -> Tensors:
    """`llama-imatrix` cuts the file's tokens into whole chunks, and writes BOS over the first of each."""
    tokenizer = Tokenizer.of(network.file)
    ids = np.array(tokenizer.encode(text.read_text("utf-8").removesuffix("\n"))[: chunks * ctx], np.int32)
    windows, bos = ids.reshape(chunks, ctx), tokenizer.encode("")
    windows[:, : len(bos)] = bos
    found = no_importance(network, with_output)
    for start in range(0, chunks, 2):
        add_importance(network, list(windows[start : start + 2]), ctx, found)
    sums = {f"{name}.in_sum2": importance.sums for name, importance in found.items()}
    return sums | {f"{name}.counts": importance.counts for name, importance in found.items()}


def differences(ours: Tensors, theirs: Tensors) -> dict[str, np.ndarray]:
    """For each of their tensors, each value's difference as a share of the larger of the two."""
    pairs = {name: (ours[name].reshape(values.shape), values) for name, values in theirs.items()}
    return {name: abs(a - b) / np.maximum(np.maximum(a, b), 1e-30) for name, (a, b) in pairs.items()}
