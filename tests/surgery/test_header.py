import struct
import tracemalloc

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surgery.model_file import ModelFile
from surgery.model_file.header import NUMBER_FORMATS, encode_header, read_header
from surgery.support.errors import SurgeryError
from tests.support import raw_gguf as raw
from tests.support.raw_gguf import ARRAY, STRING, UINT8, UINT32, array, entry, header, key, string


@pytest.mark.parametrize("variant", ["llama", "gemma4-e", "apertus"])
def test_keys_and_tensors_are_what_gguf_reads(tiny, variant):
    path = tiny(variant, tensor_type="Q4_0")
    model, reader = ModelFile.open(path), gguf.GGUFReader(path)

    theirs = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    assert {name: model.get(name) for name in model.fields} == theirs
    ours = {name: (t.type, t.shape, model.data(name).tobytes()) for name, t in model.tensors.items()}
    assert ours == raw.read(path)[1]
    assert not model.data("token_embd.weight").flags.writeable


def values(depth=2):
    """(type, bytes) of any GGUF value."""

    def of(kind, depth):
        if kind == STRING:
            return st.binary(max_size=12).map(string)
        if kind == ARRAY:
            return kinds(depth - 1).flatmap(
                lambda item: st.lists(of(item, depth - 1), max_size=4).map(lambda v: array(item, len(v), b"".join(v)))
            )
        size = struct.calcsize(NUMBER_FORMATS[kind])
        return st.binary(min_size=size, max_size=size)

    def kinds(depth):
        return st.sampled_from([kind for kind in range(13) if kind != ARRAY or depth > 0])

    return kinds(depth).flatmap(lambda kind: st.tuples(st.just(kind), of(kind, depth)))


@given(st.dictionaries(st.binary(min_size=1, max_size=8), values(), max_size=6))
def test_any_keys_round_trip_to_the_same_bytes(keys):
    original = header([key(name, *value) for name, value in keys.items()], alignment=1)

    fields = read_header(original, "f").fields

    assert encode_header(fields, [], 32) == original
    for field in fields.values():
        assert isinstance(field.value, list) == (field.count is not None)
        if field.count is not None:
            assert field.select(range(field.count)) == field


@given(st.integers(0, 300), st.dictionaries(st.integers(0, 299), st.sampled_from([0, 10, 46, 63, 64, 256, 257])))
def test_a_long_array_of_strings_ends_where_it_should_whatever_their_lengths(count, lengths):
    texts = [("\n\0." * 100)[: lengths.get(index, index % 64)] for index in range(count)]
    tokens = key("tokens", ARRAY, array(STRING, count, b"".join(map(string, texts))))
    original = header([tokens, key("next", STRING, string("key"))], alignment=1)

    fields = read_header(original, "f").fields

    assert {name: field.value for name, field in fields.items()} == {"tokens": texts, "next": "key"}
    with pytest.raises(SurgeryError, match="truncated"):
        read_header(original[: 24 + len(tokens) - 1], "f")


SOUND = header(
    [key("a", STRING, string("text")), key("b", ARRAY, array(STRING, 2, string("x") + string("yz")))],
    [entry("t", [32, 2], 8), entry("u", [8], 0, 96)],
) + bytes(128)


@settings(max_examples=400)
@given(st.lists(st.tuples(st.integers(0, len(SOUND) - 129), st.binary(min_size=1, max_size=8)), min_size=1, max_size=3))
def test_a_corrupted_header_is_refused_or_still_describes_bytes_inside_the_file(edits):
    damaged = bytearray(SOUND)
    for at, patch in edits:
        damaged[at : at + len(patch)] = patch
    try:
        parsed = read_header(bytes(damaged), "f")
    except SurgeryError:
        return
    assert all(field.value is not None for field in parsed.fields.values())
    assert all(parsed.offsets[name] + t.nbytes <= len(damaged) for name, t in parsed.tensors.items() if t.nbytes)


def test_every_truncation_is_called_one():
    assert read_header(SOUND, "f").tensors["t"].shape == (2, 32)
    for length in range(1, len(SOUND)):
        with pytest.raises(SurgeryError, match="truncated") as refusal:
            read_header(SOUND[:length], "f")
        if length >= len(SOUND) - 128:
            assert f" {len(SOUND) - length} bytes are missing" in str(refusal.value)


def nested(depth):
    return array(ARRAY, 1) * depth + array(UINT8, 0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PK\x03\x04 an archive", "not a GGUF"),
        (b"<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (header(version=1), "version 1"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (struct.pack("<4sIQQ", b"GGUF", 3, 1 << 60, 0), "1,152,921,504,606,846,976 tensors"),
        (struct.pack("<4sIQQ", b"GGUF", 3, 0, 10**8), "100,000,000 keys"),
        (struct.pack("<4sIQQQ", b"GGUF", 3, 0, 1, 1 << 32), "name of key 0"),
        (header([key("k", STRING, struct.pack("<Q", 1 << 32))]), "key k runs to"),
        (header([key("k", ARRAY, array(STRING, 2, struct.pack("<Q", (1 << 64) - 1)))]), "key k runs to"),
        (header([key("k", ARRAY, array(UINT32, 10**9))]), "key k runs to"),
        (header([key("k", ARRAY, array(STRING, 10**8))]), "100,000,000 items"),
        (header([key("k", ARRAY, array(ARRAY, 10**6))]), "1,000,000 items"),
        (header([key("k", ARRAY, nested(2000))]), "nests"),
        (header([key("k", 13, b"")]), "value type 13"),
        (header([key("k", UINT8, b"1")] * 2), "key k appears twice"),
        (header([key("general.alignment", UINT32, bytes(4))]), "general.alignment"),
        (header([], [entry("t", [8])] * 2), "tensor t appears twice"),
        (header([], [entry("t", [1] * 5)]), "5 dimensions"),
        (header([], [entry("t", [8], 999)]), "tensor t .* type 999, which is of a fork"),
        (header([], [entry("t", [8], 43)]), "type F8_E4M3 .* --outtype bf16"),
        (header([], [entry("t", [64], 42)]), "type Q2_0 .*llama-quantize --allow-requantize"),
        (header([], [entry("t", [32], 31)]), "type Q4_0_4_4 .* Use a file in Q4_0"),
        (header([], [entry("t", [33], 8)]), "rows of 33"),
        (header([], [entry("t", [1 << 40, 1 << 40])]), "claims to end"),
        (header([], [entry("t", [8], 0, 4)]), "alignment"),
        (header([], [entry("t", [16]), entry("u", [16], 0, 32)]), "t and u overlap by 32 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named_in_little_memory_however_large_the_file(tmp_path, content, cause):
    path = tmp_path / "model.gguf"
    with path.open("wb") as file:
        file.write(content)
        file.truncate(8 << 30)  # a hole: the absurd counts would fit in it

    tracemalloc.start()
    try:
        with pytest.raises(SurgeryError, match=cause):
            ModelFile.open(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
