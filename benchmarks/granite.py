"""The real mixture of experts beside llama.cpp: its logits whole, quantised, and with a quarter of its experts gone.

llama.cpp rounds the activations that meet experts which are not F32, and that changes its routing. So it is given each
file expanded to F32, which holds exactly the same weights. Needs 7 GB of free disk.
"""

import tempfile
from pathlib import Path

import numpy as np

import engine
import surgery
from benchmarks.common import GRANITE, model_file
from surgery.sources.locate import locate
from surgery.support.console import show, show_table
from testkit import llama_cpp

TEXT = (
    "In 1889 the tower wasn't meant to stay: it was 312 m tall, and called useless.\n\n"
    "def f(x):\n\treturn x**2  # 東京\nThe capital of France is Paris, and the capital of Italy is"
)
CUTS = [f"expert:{block}.{(block + 4 * step) % 32}" for block in range(24) for step in range(8)]


def differences(path: Path, ids: list[int], scratch: Path) -> list[str]:
    """The largest difference in logits from llama.cpp's, on the expanded file and on the file itself."""
    ours = engine.load(path, "cpu").logits(ids)
    expanded = llama_cpp.quantize(path, scratch / f"{path.stem}-F32.gguf", "F32", "--allow-requantize")
    try:
        return [f"{np.abs(llama_cpp.logits(file, ids) - ours).max():.1e}" for file in (expanded, path)]
    finally:
        expanded.unlink()


def main() -> None:
    quantised = model_file("granite", "Q4_K_M")
    barred = engine.load(quantised, "cpu", without=CUTS)
    ids = barred.tokenize(TEXT)
    with tempfile.TemporaryDirectory(dir=quantised.parent) as folder:
        sliced = surgery.remove(quantised, CUTS, Path(folder, "granite-Q4_K_M-24-experts.gguf")).path
        rows = [[path.name, *differences(path, ids, Path(folder))] for path in (locate(GRANITE), quantised, sliced)]
        show_table(["file", "llama.cpp on it as F32", "llama.cpp on it as it is"], rows, [1, 2])
        is_same = np.array_equal(engine.load(sliced, "cpu").logits(ids), barred.logits(ids))
    show(f"On {len(ids)} tokens. The same ids as llama.cpp's: {llama_cpp.tokenize(quantised, TEXT) == ids}.")
    show(f"The sliced file equals its parent with those experts barred, bit for bit: {is_same}.")


if __name__ == "__main__":
    main()
