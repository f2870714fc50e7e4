"""Loading a vocabulary and tokenising with it, beside llama.cpp: `python -m benchmarks.tokenizer MODEL.gguf`."""

import json
import random
import subprocess
import time
from pathlib import Path

import click

from ablation.corpus import read_corpus
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from testkit import llama_cpp


@click.command()
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--characters", default=1_000_000, show_default=True, help="The length of the longest texts.")
def main(model: Path, characters: int) -> None:
    """Every figure includes reading the vocabulary, so the first row is the cost of starting."""
    words = " ".join(map(str, read_corpus([]).documents)).split(" ")
    drawn = random.Random(0).choices(words, k=characters)
    letters = "".join(word for word in drawn if word.isascii() and word.isalpha())
    texts = {
        "one word": "Hello",
        "mixed text": " ".join(drawn)[:characters],
        "no spaces, a tenth": letters[: characters // 10],
        "no spaces": letters[:characters],
        "one letter": "a" * characters,
        "only spaces": " " * characters,
    }
    command = [llama_cpp.program("llama-tokenize"), "-m", model, "--stdin", "--ids"]
    command += ["--no-escape", "--no-parse-special", "--log-disable"]
    click.echo(f"{'text':20}{'characters':>12}{'ours, s':>10}{'llama.cpp, s':>14}{'time ratio':>12}  same ids")
    for name, text in texts.items():
        start = time.perf_counter()
        ours = Tokenizer.of(ModelFile.open(model)).encode(text)
        middle = time.perf_counter()
        theirs = json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)
        mine, peer = middle - start, time.perf_counter() - middle
        click.echo(f"{name:20}{len(text):12,}{mine:10.2f}{peer:14.2f}{mine / peer:12.2f}  {ours == theirs}")


if __name__ == "__main__":
    main()
