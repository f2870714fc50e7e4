"""Datasets as they are published, folders as they are kept, and files that unpack to far more than the limit."""

import gzip
import json
import os
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ablation.corpus import read_corpus
from ablation.corpus.documents import MAX_BYTES, MAX_VALUES, ToolConversation
from ablation.corpus.large import LargeFile
from surgery.support.errors import SurgeryError

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SYSTEM = {"role": "system", "content": "Be brief"}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
FUNCTION = {"name": "f", "arguments": {"n": 1}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
POOLS = []  # a memory pool must outlive its buffers
RESULT = {"role": "tool", "content": '{"r": 2}'}


@pytest.fixture
def write(tmp_path):
    def file(name, *records, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            table = records[0] if isinstance(records[0], pa.Table) else pa.Table.from_pylist(records)
            pq.write_table(table, path, compression="zstd", **options)
        elif isinstance(records[0], bytes):
            path.write_bytes(records[0])
        else:
            path.write_text("\n".join(map(json.dumps, records)))
        return path

    return file


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "expected", "warning"),
    [
        ({"messages": [CHAT[0], CHAT[1] | {"role": "Bot"}]}, CHAT, "role 'bot', which is read as 'assistant'"),
        ({"messages": json.dumps(CHAT), "tools": "[]"}, CHAT, None),
        ({"system": "Be brief", "conversations": CHAT}, [SYSTEM, *CHAT], None),
        ({"system": "Be brief", "messages": [SYSTEM, *CHAT]}, [SYSTEM, *CHAT], None),
        ({"messages": CHAT, "tools": [TOOL]}, ToolConversation(CHAT, [TOOL]), None),
        ({"messages": CHAT, "functions": json.dumps([TOOL["function"]])}, ToolConversation(CHAT, [TOOL]), None),
        ({"messages": [{"role": "assistant", "content": None, "function_call": FUNCTION}]}, [CALLING], None),
        ({"messages": [CALLING | {"tool_calls": json.dumps([FUNCTION])}]}, [CALLING], None),
        ({"conversations": [{"from": "function_call", "value": json.dumps(FUNCTION)}]}, [CALLING], "'function_call'"),
        ({"conversations": [{"from": "observation", "value": '{"r": 2}'}]}, [RESULT], "read as 'tool'"),
        ({"messages": [RESULT | {"content": {"r": 2}}]}, [RESULT], None),
        ({"instruction": "Hi", "input": "", "output": "Hello"}, CHAT, "a user's message and the reply"),
        (
            {"instruction": "Hi", "input": "you", "output": "Hello"},
            [CHAT[0] | {"content": "Hi\n\nyou"}, CHAT[1]],
            "reply",
        ),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT, None),
        ({"prompt": "The sky", "completion": " is blue"}, "The sky is blue", "joined as plain text"),
        ({"content": "Why?", "answer": "Because of it. " * 200}, "Why?", "not read, in 'answer'"),
        ({"messages": CHAT, "documents": [{"text": "A source. " * 200}]}, CHAT, "not read, in 'documents'"),
        ({"text": "Q: Why not? A: So.", "question": "Why not?"}, "Q: Why not? A: So.", None),
    ],
    ids=range(18),
)
def test_a_record_is_read_whole_and_any_guess_is_said(write, suffix, record, expected, warning):
    corpus = read_corpus([write(f"a.{suffix}", record)])

    assert corpus.documents == (expected,)
    assert [warning in found for found in corpus.warnings] == [True] * bool(warning)


def test_content_parts_of_every_kind(write):
    parts = [
        {"type": "thinking", "thinking": "t"},
        {"type": "text", "text": "b"},
        {"type": "tool_use", "id": "7", "name": "f", "input": {"n": 1}},
    ]
    result = {"type": "tool_result", "tool_use_id": "7", "content": [{"type": "text", "text": "r"}]}
    messages = [{"role": "assistant", "content": parts}, {"role": "user", "content": [result]}]
    calls = [{"id": "7", "type": "function", "function": FUNCTION}]

    assert read_corpus([write("a.jsonl", messages)]).documents[0] == [
        {"role": "assistant", "content": "b", "reasoning_content": "t", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "7", "content": "r"},
    ]


def test_parquet_adds_no_arguments_to_a_call(write):
    other = CALLING | {"tool_calls": [{"type": "function", "function": {"name": "g", "arguments": {"m": 2}}}]}
    assert read_corpus([write("a.parquet", {"messages": [CALLING, other]})]).documents == ([CALLING, other],)


def test_tools_are_part_of_the_hash(write):
    records = [{"messages": CHAT, "tools": tools} for tools in ([], [TOOL], [TOOL, TOOL])]
    assert len({read_corpus([write("a.jsonl", record)]).sha256 for record in records}) == 3


def test_the_advice_to_name_a_field_works_for_wrapped_records(write):
    path = write("a.json", {"version": 1, "data": [{"text": "a"}, {"messages": CHAT}]})
    with pytest.raises(SurgeryError, match=r"only 'version', 'data'\. Name the field"):
        read_corpus([path])
    assert read_corpus([path], text_field="data").documents == ("a", CHAT)


@pytest.mark.parametrize(
    "table",
    [
        'id,text\n1,"a, ""b""\nc"\n2,d\n',
        '\ufeffID;Text\r\n1;"a, ""b""\r\nc"\r\n\r\n2;d',
        'An export\n\ntext\tid\n"a, ""b""\nc"\t1\nd\t2\n',
    ],
)
def test_a_table_is_plain_text_until_a_column_is_named(write, table):
    path = write("a.csv", table.encode())

    assert "--text-field" in read_corpus([path]).warnings[0]
    assert read_corpus([path], text_field="text").documents == ('a, "b"\nc', "d")


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.csv", b"id,text\n1,a, b\n", "text", "not a valid table at line 2"),
        ("a.csv", b'id,text\n1,"a\n', "text", "not a valid table"),
        ("a.csv", b"id,body\n1,a\n", "text", "no column 'text'"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", None, "Git LFS pointer"),
        ("a.jsonl", {"messages": CHAT, "tools": "f(n)"}, None, "tools that are not a list of JSON objects"),
    ],
)
def test_refusals_name_the_cause(write, name, content, field, message):
    with pytest.raises(SurgeryError, match=message):
        read_corpus([write(name, content)], text_field=field)


@pytest.mark.parametrize(
    ("name", "records", "warning"),
    [
        ("a.txt", [{"text": "a"}], "looks like JSON records"),
        ("a.txt", [{"id": 1, "text": "a"}], "looks like JSON records"),
        ("xaa", [{"level": "info"}], "looks like JSON records"),
        ("xaa", [b"Plain words."], "no known ending, and is read as plain text"),
        ("a.jsonl", CHAT, "single messages"),
    ],
)
def test_text_that_was_probably_meant_otherwise_is_pointed_out(write, name, records, warning):
    (found,) = read_corpus([write(name, *records)]).warnings
    assert warning in found


@pytest.mark.parametrize(
    ("record", "field", "expected"),
    [({"id": 1, "text": "é" * 5000}, None, "é" * 5000), ({"id": 1, "body": "a"}, "body", "a"), (CHAT, None, CHAT)],
    ids=["text", "field", "chat"],
)
def test_records_are_known_without_their_ending(write, record, field, expected):
    path = write("parts/xaa", record, record)

    for given in (path, path.parent):
        corpus = read_corpus([given], text_field=field)
        assert corpus.documents == (expected, expected)
        assert corpus.warnings == ("xaa has no known ending, and is read as JSON records.",)
    assert LargeFile(path, "xaa", field, print).layout == "json"


def test_parquet_is_known_without_its_ending(write, tmp_path):
    assert read_corpus([write("a.parquet", {"text": "a"}).rename(tmp_path / "blob")]).documents == ("a",)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_records_are_read_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "63")
    threading.Thread(target=pipe.write_text, args=['{"id": 1, "body": "a"}\n'], daemon=True).start()

    assert read_corpus([pipe], text_field="body").documents == ("a",)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.json", b'[{"text": "a long enough text"', "train.json is not valid JSON"),
        ("data/00.json", b'[{"q": "a long enough text"}]', "only 'q'"),
        ("train.jsonl.gz", gzip.compress(b"{}"), "Unpack it"),
        ("export.csv", "café,\n".encode("cp1252") * 1000, "not UTF-8"),
    ],
    ids=range(4),
)
def test_a_folder_is_not_reduced_to_its_readme(write, name, content, message):
    folder = write("set/README.md", b"About it").parent
    write(f"set/{name}", content)
    with pytest.raises(SurgeryError, match=f"{message}.*move it out of the folder"):
        read_corpus([folder])


def test_whatever_a_folder_passes_over_is_said_without_its_location_or_contents(write, tmp_path):
    folder = write("set/a.txt", b"text " * 9).parent
    write("set/sub/settings.json", [["secret"]])
    (folder / "link").symlink_to(folder / "sub")
    link, settings = read_corpus([folder]).warnings

    assert link.startswith("link is passed over")
    assert "record 1 of sub/settings.json holds a list" in settings
    assert str(tmp_path) not in settings and "secret" not in settings


def test_a_users_files_with_the_names_of_our_results_are_read(write):
    files = {"map.csv": b"a,b", "map.json": b'{"text": "c"}', "report.html": b"<p>d"}
    *_, last = (write(f"set/{name}", content) for name, content in files.items())
    assert read_corpus([last.parent]).documents == ("a,b", "c", "<p>d")


def test_each_document_remembers_its_path(write):
    paths = [
        write("a/x.jsonl", "1", "2"),
        write("empty.txt", b""),
        write("b/x.jsonl", "3"),
        write("c/y.txt", b"4").parent,
    ]
    corpus = read_corpus(paths)

    assert [corpus.sources[corpus.source_of(index)] for index in range(4)] == ["x.jsonl", "x.jsonl", "x.jsonl (3)", "c"]
    assert corpus.warnings == ("empty.txt holds no text.",)


def test_json_that_is_all_structure_is_refused_before_it_is_parsed(write, monkeypatch):
    monkeypatch.setattr("ablation.corpus.json_values.MAX_VALUES", 1000)
    with pytest.raises(SurgeryError, match=r"the record at byte 0 .* over the limit of 1,000 JSON objects"):
        read_corpus([write("a.json", b'{"data": [' + b"{}," * MAX_VALUES)])


def repeated(count):
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), ["a" * 2**19])


def one_long_conversation():
    messages = pa.StructArray.from_arrays([pa.repeat("user", 4000), repeated(4000)], ["role", "content"])
    return pa.ListArray.from_arrays([0, 4000], messages)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (lambda: repeated(4000), {"store_schema": False}),
        (one_long_conversation, {"store_schema": False}),
        (lambda: pa.repeat("a" * 2**20, 130), {"use_dictionary": False}),
        (lambda: pa.nulls(MAX_VALUES + 1, pa.string()), {}),
    ],
    ids=["copies", "copies in one row", "one large page", "empty rows"],
)
def test_a_small_parquet_file_is_refused_before_it_is_unpacked(write, column, options):
    path = write("a.parquet", pa.table({"text": column()}), **options)
    usual, counting = pa.default_memory_pool(), pa.proxy_memory_pool(pa.default_memory_pool())
    POOLS.append(counting)
    pa.set_memory_pool(counting)
    try:
        with pytest.raises(SurgeryError, match="over the limit"):
            read_corpus([path])
    finally:
        pa.set_memory_pool(usual)

    assert path.stat().st_size < 200_000
    assert counting.max_memory() < MAX_BYTES / 4


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (pa.large_string(), {"row_group_size": 700}),
        (pa.string(), {"dictionary_pagesize_limit": 100}),
        (pa.string(), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        (pa.string(), {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"}),
    ],
    ids=str,
)
def test_every_parquet_encoding_gives_the_same_documents(write, kind, options):
    texts = [f"text {index % 2000}" for index in range(3000)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    flat = write("a.parquet", pa.table({"text": pa.array(texts, kind)}), **options)
    nested = write("b.parquet", pa.table({"messages": chats}), **options)

    assert read_corpus([flat, nested]).documents == (*texts, *chats)
