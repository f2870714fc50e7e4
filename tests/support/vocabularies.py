"""Small vocabularies of each kind, and text that is hard to tokenise."""

import random
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache
from itertools import pairwise

import gguf
from gguf import TokenType

from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile

ASCII_PARTS = [
    *["the", "The", "THE", "cat", "camelCase", "HTTPServer", "it", "I", "a", "s", "t", "'s", "'S", "'re", "'LL", "'d"],
    *["0", "7", "12", "345", "6789", "!", "?!", ".", "...", "$", "+", "<", ">", "|", "/", "_", "`", "'", "\x1c", "\0"],
    *[" "] * 12,
    *["  ", "    ", "\n", "\n", "\n\n", "\r\n", "\t"],
]
CASELESS_PARTS = [*ASCII_PARTS, "中文", "の", "שלום", "🙂", "²", "٣", "\u00a0", "\u3000", "\u0085", "…", "▁"]
ALL_PARTS = [*CASELESS_PARTS, "é", "É", "e\u0301", "Привет", "ΩΜΈΓΑ", "ǅ", "हिन्दी", "\u200d"]
CONTROLS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
USER_DEFINED = ["<think>", "k>and<longer>"]  # they overlap, so the order of matching shows
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def mixed_texts(count, parts=ALL_PARTS, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(parts, k=rng.randint(1, 25))) for _ in range(count)]


def write_vocabulary(path, kind="gpt2", *, extra=(), without=(), name="test", template=None, header=(), **keys):
    """A GGUF with no tensors. `extra` is (spelling, type) pairs, and `keys` go under `tokenizer.ggml.`.

    `header` has keys by their full names.
    """
    alphabet, merges = _trained(kind == "gpt2")
    table = dict.fromkeys(CONTROLS, TokenType.CONTROL) | {"<unk>": TokenType.UNKNOWN}
    table |= dict.fromkeys(USER_DEFINED, TokenType.USER_DEFINED)
    if kind != "gpt2":
        table |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    # Merges do not make all of these, so some are reached only by looking up a whole word.
    pairs = ["Ġ" + first + second for first in ASCII_PARTS[:10] for second in ASCII_PARTS[:10]]
    whole = pairs if kind == "gpt2" else ["\n" * count for count in range(2, 7)]
    for token in [*alphabet, *map("".join, merges), *whole]:
        table.setdefault(token, TokenType.NORMAL)
    table = {token: token_type for token, token_type in (table | dict(extra)).items() if token not in without}
    values = {
        "model": kind,
        "tokens": list(table),
        "token_type": [int(token_type) for token_type in table.values()],
        "scores": [-float(index // 3) for index in range(len(table))],  # with ties
        "merges": None if kind == "llama" else [" ".join(pair) for pair in merges],
        "pre": "gpt-2" if kind == "gpt2" else None,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | keys
    values = {f"tokenizer.ggml.{key}": value for key, value in values.items()} | dict(header)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture", "llama"))
    writer.add_name(name)
    writer.add_context_length(64)
    writer.add_embedding_length(32)
    writer.add_block_count(1)
    if template is not None:
        writer.add_chat_template(template)
    add = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32, list: writer.add_array}
    for key, value in values.items():
        if value is not None:
            add[type(value)](key, value)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def tokenizer_of(path):
    return Tokenizer.of(ModelFile.open(path))


def follow_advice(message, model, folder, **words):
    """Run the `gguf-new-metadata` command that a message quotes, with `words` filled in. Returns the new file."""
    name, *arguments = message.split("`")[1].split()
    assert name == "gguf-new-metadata"
    shutil.copy(model, folder / "OLD.gguf")
    command = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", *(words.get(word, word) for word in arguments)]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, stdin=subprocess.DEVNULL)
    return folder / "NEW.gguf"


@cache
def _trained(byte_level):
    """BPE learnt without any pre-tokenizer, so that a word boundary in the wrong place changes the ids."""
    text = "".join(mixed_texts(400, seed=1))
    if byte_level:
        letters = gguf.vocab.bytes_to_unicode()
        alphabet, symbols = list(letters.values()), [letters[byte] for byte in text.encode()]
    else:
        symbols = [c for c in text.replace(" ", "▁") if c not in "🙂文\0"]  # those fall back to bytes
        alphabet = sorted(set(symbols))
    merges, line = [], f" {'  '.join(symbols)} "
    for _ in range(30):
        symbols = line.split("  ")
        symbols[0], symbols[-1] = symbols[0][1:], symbols[-1][:-1]
        for (left, right), _ in Counter(pairwise(symbols)).most_common(60):
            if (left, right) not in merges:
                merges.append((left, right))
            line = line.replace(f" {left}  {right} ", f" {left}{right} ")
    return alphabet, merges
