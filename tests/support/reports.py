"""Names and text that would be markup, a formula or a command if they were not escaped."""

import json
from pathlib import Path

from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from tests.support.sweeps import ablate

PAYLOAD = "<b id=x>\x1b[2J\u202e</b>"
PARENT = "=1+1 <img id=x src=x> $(touch x) ``|[a](b) '\x1b[2J.gguf"
CHILD = "-@<i id=x>*a* _b_ www.a.b ```.gguf"
CORPUS = '"><script id=x>{{7*7}}.txt'
TASK = "<p id=x>|.jsonl"
OPTIONS = ("--corpus", CORPUS, "--ctx", 64, "--positions", 1024, "--device", "cpu")


def succeed(*arguments):
    result = ablate(*arguments)
    assert result.exit_code == 0, result.stderr
    assert "\x1b[2J" not in result.output
    return result


def card_tokens(path):
    blocks = (
        MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(ModelCard(Path(path).read_text("utf-8")).text)
    )
    return [token for block in blocks for token in block.children or [block]]


def edit(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document))
