"""Corpora that are sampled. The size at which that starts is lowered here, so that the files stay small."""

import csv
import json
import os
import random
import re
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ablation.corpus import json_values, large, read_corpus, reading
from ablation.corpus import parquet as parquet_files
from ablation.corpus.documents import PASSAGE_BYTES
from ablation.search.run import split_for_search
from ablation.settings import Settings
from ablation.study import Study
from ablation.windows import cut_windows, cutting
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError
from tests.support.vocabularies import CHATML, write_vocabulary


def document(number, words):
    """Every word says where it stands."""
    rng = random.Random(number)
    return "".join(f"{number}é{word}" + rng.choice([" "] * 20 + ["\n", ' "中", ']) for word in range(words)) + "end"


TEXTS = [document(number, 6000 if number % 50 == 7 else 1 + number * 37 % 200) for number in range(150)]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes"}] for text in TEXTS]


def json_lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


def table(path):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([("text", "id"), *((text, number) for number, text in enumerate(TEXTS))])


def folder(path):
    path.mkdir()
    for number, text in enumerate(["", *TEXTS]):
        (path / f"{number:03}.txt").write_text(text, "utf-8")


def parquet(records=RECORDS, **options):
    return lambda path: pq.write_table(pa.Table.from_pylist(records), path, **options)


SMALL_PAGES = {"data_page_size": 4096, "dictionary_pagesize_limit": 4096, "write_batch_size": 8}


LAYOUTS = {
    "a.txt": "\r\n".join(TEXTS),
    "unbroken.txt": re.sub(r"\s", "。", "".join(TEXTS)),
    "a.jsonl": "\ufeff" + json_lines(RECORDS, ensure_ascii=False).replace("\n", "\r\n\n"),
    "indented.jsonl": json_lines(RECORDS, indent=1),
    "array.json": json.dumps(RECORDS, ensure_ascii=False),
    "arrays.json": "\ufeff" + json_lines([RECORDS[:70], [], RECORDS[70:]], indent=1),
    "wrapped.jsonl": json_lines({"text": RECORDS[first : first + 50]} for first in (0, 50, 100)),
    "chats.jsonl": json_lines(CHATS),
    "chats.json": json.dumps([{"messages": chat} for chat in CHATS]),
    "a.csv": table,
    "one group.parquet": parquet(**SMALL_PAGES),
    "chats.parquet": parquet([{"messages": chat} for chat in CHATS], **SMALL_PAGES),
    "many groups.parquet": parquet(row_group_size=7, use_dictionary=False),
    "folder": folder,
}


@pytest.fixture
def write(tmp_path):
    def file(name, content=None):
        content, path = LAYOUTS[name] if content is None else content, tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return file


@pytest.fixture
def sampled(monkeypatch):
    monkeypatch.setattr(parquet_files, "_BATCH_BYTES", 1 << 14)
    monkeypatch.setattr(json_values, "_BLOCK", 999)
    monkeypatch.setattr(cutting, "PASSAGE_BYTES", 2048)
    monkeypatch.setattr(cutting, "_PASSAGES_IN_A_DRAW", 6)
    monkeypatch.setattr(cutting, "_LEAST_IN_A_DRAW", 6)
    monkeypatch.setattr(cutting, "DEFAULT_POSITIONS", 100)

    def read(*paths, **options):
        with monkeypatch.context() as patch:
            patch.setattr(reading, "MAX_BYTES", 0)
            return read_corpus(paths, **options)

    return read


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    file = ModelFile.open(write_vocabulary(tmp_path_factory.mktemp("vocabulary") / "v.gguf", template=CHATML))
    tokenizer = Tokenizer.of(file)
    return lambda corpus, ctx=128, seed=0: cut_windows(corpus, tokenizer, ctx, seed, file)


def contents(windows):
    return [window.ids.tobytes() for window in windows]


def words(windows):
    """Those that are whole in a window."""
    return {word for window in windows for word in re.findall(r"(?<=\s)\d+é\d+(?=\s)", windows.text_of(window))}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_passages_hold_all_the_text_once_in_whatever_order_they_are_read(write, sampled, name):
    path, field = write(name), "text" if name.endswith(".csv") else None
    whole, corpus = read_corpus([path], text_field=field).documents, sampled(path, text_field=field).large
    count = -(-corpus.size // 5000)
    passages = corpus.read(range(count), 5000, {})
    documents = [document for number in range(count) for _, document in passages[number]]

    for numbers in ([count - 1], range(0, count, 3), range(1, count, 7)):
        assert corpus.read(numbers, 5000, {}) == {number: passages[number] for number in numbers}
    if name.startswith("chats"):
        assert tuple(documents) == whole
    else:
        assert "".join("".join(documents).split()) == "".join("".join(whole).split())
        assert {text for text in whole if len(text.encode()) <= PASSAGE_BYTES} <= set(documents)
        assert name == "unbroken.txt" or " ".join(documents).split() == " ".join(whole).split()
        assert name.endswith(".parquet") or max(len(text.encode()) for text in documents) < 6100


def test_a_row_group_is_not_gathered_in_a_dictionary(write, sampled, monkeypatch):
    corpus, sizes, usual = sampled(write("chats.parquet")).large, [], parquet_files._rows
    monkeypatch.setattr(
        parquet_files, "_rows", lambda batch: sizes.append(batch.get_total_buffer_size()) or usual(batch)
    )
    corpus.read([corpus.size // 1000], 1000, {})

    assert 0 < max(sizes) < corpus.size / 10


def test_every_part_of_the_text_is_as_likely_to_be_scored(write, sampled, cut):
    """A third is in long documents, and a third is stored among twice as many bytes that are not read."""
    rng = random.Random(0)

    def text(letters, size):
        return " ".join("".join(rng.choices(letters, k=7)) for _ in range(size // 8))

    records = [{"text": text("jk", 200)} for _ in range(200)] + [{"text": text("qw", 20_000)} for _ in range(2)]
    padded = [{"text": text("xz", 200), "id": "0" * 400} for _ in range(200)]
    corpus = sampled(write("a.jsonl", json_lines(records)), write("b.jsonl", json_lines(padded)))
    letters, by_path = Counter(), Counter()
    for seed in range(40):
        windows = cut(corpus, seed=seed)
        letters.update("".join(map(windows.text_of, windows)))
        by_path.update({name: part.positions for name, part in windows.by_source().items()})

    total = sum(letters[letter] for letter in "jqx")
    assert [letters[letter] / total for letter in "jqx"] == pytest.approx([1 / 3] * 3, abs=0.08)
    assert by_path["b.jsonl"] / by_path.total() == pytest.approx(letters["x"] / total, abs=0.03)


@pytest.mark.parametrize("name", ["a.jsonl", "chats.jsonl"])
def test_a_larger_request_reads_more_and_extends_a_smaller_one(write, sampled, cut, name):
    corpus = sampled(write(name))
    few = cut(corpus)
    asked = few.positions + 20_000
    more = few.take(asked)

    assert asked <= more.positions < asked + 128
    assert contents(more[: len(few)]) == contents(few) != contents(cut(corpus, seed=1))
    assert contents(cut(corpus).at_least(asked - 15_000).take(asked)) == contents(more)
    assert words(few) < words(more)
    for small, grown in zip(few.split(3), more.split(3), strict=True):
        assert contents(grown[: len(small)]) == contents(small)
    assert "only a random sample of it is read" in few.warnings[0]


def test_a_search_gets_as_much_text_as_each_part_asks_for(write, sampled, tiny, monkeypatch):
    monkeypatch.setattr(reading, "MAX_BYTES", 0)
    study = Study(tiny("llama"), None, Settings(corpus=[write("a.jsonl")], positions=5000, ctx=64, device="cpu"))
    before = study.windows.positions
    parts = split_for_search(study, 20_000, None)[0]

    assert 20_000 <= before < 40_000
    assert [part.positions // 1000 for part in (parts.calibration, parts.select, parts.held_out.windows)] == [20, 5, 5]
    assert sum("only a random sample" in warning for warning in study.warnings) == 1


def test_text_outside_the_sample_is_not_kept(write, sampled, cut, monkeypatch):
    corpus, read, usual = sampled(write("a.jsonl")), [], large.documents_in
    monkeypatch.setattr(large, "documents_in", lambda place, *rest: read.append(place) or usual(place, *rest))

    assert cut(corpus)
    assert 0 < len(read) < len(TEXTS) / 5


def test_used_text_stays_held_out_even_if_it_was_the_whole_first_sample(write, sampled, cut):
    used = cut(sampled(write("a.jsonl"))).take(30_000)
    # Where the text is divided in other places, a few words at the edge of a passage are too short to recognise.
    for name, ctx, seed, missed in [("a.jsonl", 128, 0, 0), ("a.txt", 600, 1, 8)]:
        windows = cut(sampled(write(name)), ctx, seed)
        unused = windows.without(used.fingerprint())

        assert words(unused)
        assert len(words(unused.take(40_000)) & words(used)) <= missed
        assert len(words(windows.take(40_000)) & words(used)) > 50


def test_asking_for_more_than_there_is_gives_its_size(write, sampled, cut):
    path = write("a.jsonl", json_lines(RECORDS[8:30] * 2))
    windows = cut(sampled(path))
    everything = windows.at_least(10**6)

    assert everything.repeated_documents == 22
    assert everything.positions == pytest.approx(cut(read_corpus([path])).positions, abs=20)
    with pytest.raises(SurgeryError, match=f"has {everything.positions:,} positions once repeats are dropped"):
        windows.take(10**6)


def test_the_hash_follows_the_bytes_and_how_they_are_read(write, sampled):
    content = json_lines({"text": "a", "other": letter} for letter in "bc")
    first, renamed = sampled(write("a.jsonl", content)).sha256, sampled(write("b.jsonl", content)).sha256
    others = [
        sampled(write("a.txt", content)).sha256,
        sampled(write("a.jsonl", content), text_field="other").sha256,
        sampled(write("a.jsonl", content.replace("c", "d"))).sha256,
    ]

    assert first == renamed
    assert len({first, *others}) == 4


def test_a_guess_about_a_later_record_is_told(write, sampled, cut):
    late = [{"prompt": text, "completion": "!"} for text in TEXTS[8:12]]
    corpus = sampled(write("a.jsonl", json_lines([{"text": "a", "id": "0" * PASSAGE_BYTES}, *late])))

    assert not corpus.warnings
    assert "a.jsonl has 'prompt' and 'completion', which are joined" in cut(corpus).at_least(10**6).warnings[1]


START = json_lines(RECORDS[8:50])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", json_lines([{"body": "a"}]), "line 1 of .* has no field 'text'"),
        ("a.jsonl", START + '{"text": "cut', "is not valid JSON at line 43, column 10"),
        ("a.jsonl", START.encode() + b'"\xe9"', f"is not UTF-8 text .byte {len(START) + 1:,}"),
        ("a.jsonl", START + json.dumps("a" * 300_000), "over the limit of .* a record of its own"),
        ("a.json", json.dumps({"text": RECORDS}), "the record at byte 0 .* over the limit"),
        ("a.json", json.dumps(RECORDS)[:-9], r"is not valid JSON at line 1, column \d{6} .Unterminated"),
        ("a.json", json.dumps(RECORDS).replace('"id": 99', "id: 99"), "is not valid JSON at .*Expecting property"),
        ("a.csv", "text\n" + "a\n" * 9000 + "a,b\n", "not a valid table at line 9002 .2 cells"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_bad_records_are_refused_by_their_place(write, sampled, monkeypatch, name, content, message):
    monkeypatch.setattr(json_values, "MAX_BYTES", 100_000)
    with pytest.raises(SurgeryError, match=message):
        corpus = sampled(write("first.txt", "a"), write(name, content), text_field="text" if "csv" in name else None)
        corpus.large.read([0], 10**6, {})


@pytest.mark.parametrize("indent", [None, 1])
def test_json_gives_the_same_records_and_errors_wherever_its_blocks_end(write, monkeypatch, indent):
    records = [{"text": 'é\\"\n' * number, "id": [None, -1.5e10, True]} for number in range(1, 5)]
    sound = json.dumps(records, indent=indent)
    whole = read_corpus([write("a.json", sound)]).documents
    for end in range(1, len(sound)):
        monkeypatch.setattr(json_values, "_BLOCK", 1 + end % 23)
        with pytest.raises(json.JSONDecodeError) as expected:
            json.loads(sound[:end])
        with pytest.raises(SurgeryError, match=f"line {expected.value.lineno}, column {expected.value.colno} "):
            read_corpus([write("cut.json", sound[:end])])
        assert read_corpus([write("a.json", sound)]).documents == whole


def test_a_file_that_changes_is_refused(write, sampled, cut):
    corpus = sampled(write("a.txt"))
    write("a.txt", "shorter")
    with pytest.raises(SurgeryError, match="changed while it was being read"):
        cut(corpus)


def test_a_corpus_past_the_limit_is_refused_at_once(write, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CORPUS_BYTES", 2**27)
    os.truncate(path := write("a.txt"), 2**27 + 1)
    with pytest.raises(SurgeryError, match=r"with .*a\.txt the corpus is over the limit"):
        read_corpus([path])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a pipe with a path")
def test_a_pipe_cannot_be_sampled(write, sampled, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SurgeryError, match="pipe can only be read once"):
        sampled(write("a.txt"), tmp_path / "pipe")
