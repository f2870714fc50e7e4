import hashlib
import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surgery.provenance.envelope import read_envelope, sidecar_path
from surgery.support import hashing


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copy(tiny(), tmp_path / "model.gguf")


def document(model, **changes):
    return {
        "schema_version": "xyntetik.runner.envelope.v1",
        "artifact": {"sha256": hashlib.sha256(model.read_bytes()).hexdigest()},
        "runtime": {"version": "0.2.0", "kernel_set": {"backend": "metal"}},
        "verdict": "experimental",
        "quality": {"checks": {"kld": "pass", "margin_top1": "pass"}},
    } | changes


def read(model, content):
    sidecar_path(model).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return read_envelope(model)


def test_a_model_without_a_sidecar_has_no_envelope(model):
    assert sidecar_path(str(model)) == model.parent / "model.gguf.envelope.json"
    assert read_envelope(model) is None


@pytest.mark.parametrize("verdict", ["certified", "experimental", "outside-envelope"])
def test_another_runtime_s_verdict_is_read_and_only_outside_envelope_blocks(model, verdict):
    envelope = read(model, document(model, verdict=verdict, unknown_field=[1]))

    assert (envelope.verdict, envelope.bar_met, envelope.problem) == (verdict, True, None)
    assert envelope.blocks_load == (verdict == "outside-envelope")
    assert envelope.summary() == f"envelope {verdict}, bar met"
    assert envelope.document["unknown_field"] == [1]


@pytest.mark.parametrize(
    ("checks", "bar_met", "words"),
    [
        ({"kld": "fail", "margin_top1": "pass"}, False, "bar not met (failed: kld)"),
        ({"kld": "pass", "tools": "skipped"}, None, "bar not measured"),
        ({}, None, "bar not measured"),
    ],
)
def test_the_bar_is_met_only_when_every_check_passed(model, checks, bar_met, words):
    envelope = read(model, document(model, quality={"checks": checks}))

    assert envelope.bar_met is bar_met
    assert envelope.summary().endswith(words)
    assert not envelope.blocks_load


def test_one_changed_byte_voids_the_sidecar(model):
    sidecar = document(model, verdict="outside-envelope")
    data = bytearray(model.read_bytes())
    data[-1] ^= 1
    model.write_bytes(data)

    envelope = read(model, sidecar)
    assert "void" in envelope.summary()
    assert (envelope.verdict, envelope.bar_met, envelope.blocks_load) == (None, None, False)


def test_a_sidecar_without_a_hash_counts_and_says_so(model):
    envelope = read(model, document(model, artifact={"sha256": ""}, verdict="outside-envelope"))

    assert envelope.blocks_load
    assert "no hash" in envelope.summary()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_sidecar_saved_by_windows_tools_reads_the_same(model, encoding):
    sidecar = document(model)
    sidecar["artifact"]["sha256"] = sidecar["artifact"]["sha256"].upper()

    assert read(model, json.dumps(sidecar).encode(encoding)).summary() == "envelope experimental, bar met"


def test_an_unchanged_model_is_hashed_once(model, monkeypatch, tmp_path):
    monkeypatch.setenv("GGUF_SURGERY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hashing, "REMEMBER_FROM_BYTES", 0)
    sidecar_path(model).write_text(json.dumps(document(model)))
    stretches = []

    assert all(read_envelope(model, stretches.append).bar_met for _ in range(3))
    assert sum(stretches) == model.stat().st_size


@pytest.mark.parametrize(
    "content",
    [b"", b'{"verdict": "outs', b"\xff\xfe\xfd", b"[]", b"null", b"[" * 100_000, b" " * (1 << 20) + b"{}"],
    ids=lambda content: repr(content[:8]),
)
def test_a_damaged_sidecar_warns_and_never_blocks(model, content):
    envelope = read(model, content)

    assert "model.gguf.envelope.json is damaged" in envelope.summary()
    assert not envelope.blocks_load


@pytest.mark.parametrize(
    "change",
    [{"schema_version": "v2"}, {"artifact": "x"}, {"artifact": {"sha256": 7}}, {"quality": {"checks": ["kld"]}}],
)
def test_a_malformed_field_disarms_the_verdict(model, change):
    envelope = read(model, document(model, verdict="outside-envelope", **change))

    assert envelope.problem
    assert not envelope.blocks_load


@pytest.mark.parametrize("make", [os.mkdir, lambda path: path.symlink_to("gone")])
def test_a_sidecar_that_is_not_a_file_warns(model, make):
    make(sidecar_path(model))

    assert "not a file" in read_envelope(model).problem


def test_any_json_gives_one_printable_line(model):
    names = st.sampled_from(["checks", "sha256", "\x1b[2J\n"])
    values = st.recursive(
        st.none() | st.integers() | st.just("fail") | st.text(),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner),
        max_leaves=4,
    )

    @given(st.dictionaries(st.sampled_from(["verdict", "artifact", "quality"]), values))
    def check(changes):
        assert read(model, document(model, **changes)).summary().isprintable()

    check()
    assert "\\x1b" in read(model, document(model, quality={"checks": {"\x1b[2J": "fail"}})).summary()
