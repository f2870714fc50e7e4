import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ablation.corpus import read_corpus
from ablation.corpus.documents import MAX_BYTES
from surgery.support.errors import SurgeryError

TEXTS = ("  Indented, naïve\n\nsecond\u2028paragraph", "中文 <|im_end|>")
CHAT = [{"role": "user", "content": "Hi\nthere"}, {"role": "assistant", "content": "Hello"}]


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, compression="zstd")
    return sink.getvalue().to_pybytes()


@pytest.fixture
def write(tmp_path):
    def file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return file


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text,
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: f"\n \t\n{text}\n  \n\n",
    ],
)
def test_the_way_a_file_was_saved_changes_nothing(write, resave):
    assert read_corpus([write("a.txt", resave(TEXTS[0]))]).documents == TEXTS[:1]
    assert read_corpus([write("a.jsonl", resave(lines(*TEXTS)))]).documents == TEXTS
    assert read_corpus([write("a.parquet", parquet(text=list(map(resave, TEXTS))))]).documents == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("a.jsonl", lines(*({"id": "x", "text": text} for text in [TEXTS[0], "", None, TEXTS[1]])), None),
        ("a.JSONL", lines(*({"Content": text, "n": 1} for text in TEXTS)), None),
        ("a.ndjson", lines(*({"text": text} for text in TEXTS)), None),
        ("a.jsonl", lines(*({"text": "no", "body": text} for text in TEXTS)), "body"),
        ("a.jsonl", "".join("\ufeff" + json.dumps({"text": text}, indent=2) for text in TEXTS), None),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=2), None),
        ("a.parquet", parquet(id=[1, 2, 3], text=[TEXTS[0], None, TEXTS[1]]), None),
        ("a.parquet", parquet(title=["a", "b"], body=TEXTS), "body"),
    ],
    ids=range(8),
)
def test_every_format_gives_the_documents_and_hash_of_plain_files(write, name, content, field):
    plain = read_corpus([write("1.txt", TEXTS[0]), write("2.md", TEXTS[1])])
    corpus = read_corpus([write(name, content)], text_field=field)

    assert (corpus.documents, corpus.sha256, corpus.name, corpus.model_written) == (TEXTS, plain.sha256, name, False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines({"id": 1, "messages": CHAT})),
        ("a.jsonl", lines(CHAT)),
        ("a.json", lines([CHAT])),
        ("a.jsonl", lines([m | {"role": f" {m['role'].title()}"} for m in CHAT])),
        ("a.jsonl", lines([{"from": "human", "value": "Hi\r\nthere"}, {"from": "gpt", "value": "Hello"}])),
        ("a.jsonl", lines([m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT])),
        ("a.parquet", parquet(id=[1], conversations=[[m | {"tool_calls": None} for m in CHAT]])),
    ],
    ids=range(7),
)
def test_conversations_in_each_layout(write, name, content):
    assert read_corpus([write(name, content)]).documents == (CHAT,)


def test_the_hash_follows_content_order_and_boundaries(write):
    corpora = [["ab", "c"], ["a", "bc"], ["c", "ab"], ["abc"], [CHAT], [json.dumps(CHAT, sort_keys=True)]]
    assert len({read_corpus([write("a.jsonl", lines(*records))]).sha256 for records in corpora}) == len(corpora)


def test_a_folder_is_read_in_name_order_without_hidden_or_binary_files(write, tmp_path, monkeypatch):
    for name, content in {
        "b.py": "two",
        "a.txt": "one",
        "empty.txt": "\n",
        "sub/c.jsonl": lines("three"),
        ".git/config": "hidden",
        ".notes.txt": "hidden",
        "logo.png": b"\x89PNG\0",
        "settings.json": lines(["half read", {"a": 1, "b": 2}]),
    }.items():
        write(f"notes/{name}", content)
    monkeypatch.chdir(tmp_path / "notes")
    corpus = read_corpus([Path()])

    assert corpus.documents == ("one", "two", "three")
    assert (corpus.name, corpus.skipped) == ("notes", ("logo.png", "settings.json"))


def test_a_bad_text_file_in_a_folder_is_not_passed_over(write):
    write("notes/a.txt", "fine")
    with pytest.raises(SurgeryError, match=r"b\.txt is not UTF-8"):
        read_corpus([write("notes/b.txt", "café".encode("cp1252")).parent])


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.txt", "\ufeff \r\n", None, "corpus a.txt is empty"),
        ("a.txt", "one\ncafé au lait".encode("cp1252"), None, r"not UTF-8 text \(line 2\)"),
        ("a.txt", "one".encode("utf-16"), None, "UTF-16"),
        ("a.jsonl.gz", gzip.compress(b"{}"), None, "compressed"),
        ("a.txt", "one", "body", "--text-field names a field"),
        ("a.jsonl", lines("a", "b") + '{"text": "cut', None, "not valid JSON at line 3"),
        ("a.jsonl", "[" * 100_000, None, "nested too deeply"),
        ("a.jsonl", lines("a") + "\n" + lines({"q": "a", "r": "b"}), None, "line 3 .* only 'q', 'r'.*--text-field"),
        ("a.jsonl", lines({"text": "a"}), "body", "no field 'body', only 'text'"),
        ("a.jsonl", lines({"text": "a", "messages": CHAT}), None, "both 'text' and 'messages'"),
        ("a.jsonl", lines({"text": "a"}, {"id": "b"}), None, "line 2 .* no field 'text', only 'id'"),
        ("a.jsonl", lines([{"role": "", "content": "a"}]), None, "no role"),
        ("a.jsonl", lines({"text": 5}), None, "holds 5, which is neither text"),
        ("a.jsonl", '{"text": "\\ud83d"}', None, "line 1 .* surrogate"),
        ("a.jsonl", lines([{"role": "user", "parts": ["a"]}]), None, "no 'content'"),
        ("a.jsonl", lines([{"role": "user", "content": [{"type": "image"}]}]), None, "content is not text"),
        ("a.parquet", parquet(q=["a"], r=["b"]), None, "only 'q', 'r'"),
        ("a.parquet", parquet(text=["a"])[:-9], None, "not a whole Parquet file"),
    ],
    ids=range(18),
)
def test_refusals_name_the_cause(write, name, content, field, message):
    with pytest.raises(SurgeryError, match=message):
        read_corpus([write(name, content)], text_field=field)


def test_a_missing_path_is_refused(tmp_path):
    with pytest.raises(SurgeryError, match="absent does not exist"):
        read_corpus([tmp_path / "absent"])


def test_a_corpus_is_read_whole_up_to_64_mib_of_text_however_it_is_stored(write):
    half, more = write("half.txt", b"a" * (MAX_BYTES // 2)), write("more.txt", "b")
    whole = read_corpus([half, half])

    assert (len(whole.documents), whole.large) == (2, None)
    for paths in ([half, half, more], [write("large/a.log", b"a" * (MAX_BYTES + 1)).parent]):
        assert read_corpus(paths).large.size == MAX_BYTES + 1


def test_no_paths_means_the_starter_corpus():
    corpus = read_corpus([])

    assert corpus.model_written
    assert len(set(corpus.documents)) >= 24
    assert not any(document.startswith("# Starter corpus") for document in corpus.documents)
