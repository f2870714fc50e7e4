"""Reading a corpus and cutting its windows, as the corpus grows: `python -m benchmarks.corpus MODEL.gguf`."""

import csv
import hashlib
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import click
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from ablation.corpus import read_corpus
from ablation.windows import cut_windows
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile

_FORMATS = ("txt", "jsonl", "json", "csv", "parquet")


def batches(mebibytes: int) -> Iterator[list[str]]:
    """About 1 MiB of different documents in each."""
    words, rng = " ".join(map(str, read_corpus([]).documents)).split(" "), random.Random(0)
    lines = [" ".join(rng.choices(words, k=40)) for _ in range(50_000)]
    count = 2**20 * len(lines) // (16 * len("\n".join(lines).encode()))
    for _ in range(mebibytes):
        yield ["\n".join(rng.choices(lines, k=16)) for _ in range(count)]


def write(path: Path, mebibytes: int) -> None:
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
            group: list[str] = []
            for number, texts in enumerate(batches(mebibytes), 1):
                group += texts
                if number % 64 == 0 or number == mebibytes:
                    writer.write_table(pa.table({"text": group}))
                    group = []
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        file.write({".csv": "text\n", ".json": "["}.get(path.suffix, ""))
        for texts in batches(mebibytes):
            if path.suffix == ".csv":
                csv.writer(file).writerows([text] for text in texts)
            elif path.suffix == ".txt":
                file.writelines(f"{text}\n\n" for text in texts)
            else:
                file.writelines(
                    json.dumps({"text": text}) + ("," if path.suffix == ".json" else "\n") for text in texts
                )
        file.write("null]" if path.suffix == ".json" else "")


def measure(model: Path, path: Path) -> tuple[list[float], int]:
    """CPU seconds to open, cut and hash it, and for the peer, a plain SHA-256. Then the most bytes of memory."""
    file = ModelFile.open(model)
    tokenizer, times = Tokenizer.of(file), [time.process_time()]
    corpus = read_corpus([path], text_field="text" if path.suffix == ".csv" else None)
    times.append(time.process_time())
    cut_windows(corpus, tokenizer, 512, 0, file).take(None)
    times.append(time.process_time())
    assert corpus.sha256
    times.append(time.process_time())
    with path.open("rb") as stored:
        hashlib.file_digest(stored, "sha256")
    times.append(time.process_time())
    return [end - start for start, end in pairwise(times)], _peak_memory()


def _peak_memory() -> int:
    if sys.platform == "linux":  # `getrusage` would give the parent's, if that is higher
        status = Path("/proc/self/status").read_text()
        return 1024 * int(status.split("VmHWM:")[1].split()[0])
    return psutil.Process().memory_info().rss


@click.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--mib", "sizes", multiple=True, type=int, default=(200, 2000), show_default=True, help="Of text.")
@click.option("--format", "formats", multiple=True, type=click.Choice(_FORMATS), default=_FORMATS)
def main(model: Path, sizes: tuple[int, ...], formats: tuple[str, ...]) -> None:
    """Each row is a new process, at the default positions. The ratio is its time over one SHA-256 of the file."""
    click.echo(f"{'format':10}{'MiB':>7}{'open, s':>10}{'windows, s':>12}{'hash, s':>10}{'ratio':>8}{'peak MiB':>10}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GGUF_SURGERY_CACHE"] = folder
        for suffix in formats:
            for size in sizes:
                write(path := Path(folder, f"corpus.{suffix}"), size)
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    (opening, cutting, hashing, peer), peak = pool.submit(measure, model, path).result()
                path.unlink()
                ratio = (opening + cutting + hashing) / peer
                click.echo(
                    f"{suffix:10}{size:7,}{opening:10.2f}{cutting:12.2f}{hashing:10.2f}{ratio:8.1f}{peak >> 20:10,}"
                )


if __name__ == "__main__":
    main()
