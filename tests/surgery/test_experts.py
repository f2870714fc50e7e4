import json

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

import engine
import surgery
from surgery.cli import main
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.provenance.replay import replay
from surgery.provenance.verify import verify
from surgery.support.errors import SurgeryError
from surgery.views.diff import diff
from surgery.views.inspection import inspect
from testkit import llama_cpp
from testkit.blueprint import header_writer
from tests.support.tiny import TOKENS, tolerance

WITH_EXPERTS = ("llama-experts", "qwen3moe", "gemma4-moe", "granitemoe", "granitemoe-shared")


def one_each(blocks):
    """Another expert in each block."""
    return [f"expert:{block}.{block % 4}" for block in range(blocks)]


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def imatrix(path, counts, *, width=192, kind="imatrix"):
    writer = header_writer({"general.type": kind, "imatrix.datasets": ["/home/someone/calibration.txt"]})
    for block, values in filter(lambda pair: len(pair[1]), enumerate(counts)):
        name = f"blk.{block}.ffn_down_exps.weight"
        writer.add_tensor(f"{name}.in_sum2", np.ones((len(values), width), np.float32))
        writer.add_tensor(f"{name}.counts", np.array(values, np.float32)[:, None])
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def experts_json(path, model, **changes):
    document = {
        "schema_version": "gguf-surgery.experts.v1",
        "model": {"name": model.name, "sha256": ModelFile.open(model).sha256()},
        "corpus": {"name": "prose.txt", "fingerprint": ""},
        "rankings": [{"block": block, "ranking": np.roll(range(4), block).tolist()} for block in range(4)],
        "rows": [{"kept": 3, "kld": 0.01, "passes": True}, {"kept": 2, "kld": 0.2, "passes": False}],
    }
    path.write_text(json.dumps(document | changes))
    return path


@pytest.mark.parametrize("variant", WITH_EXPERTS)
def test_a_sliced_file_is_the_parent_with_those_experts_barred_here_and_in_llama_cpp(tiny, tmp_path, variant):
    parent = tiny(variant)
    cuts = one_each(6 if variant == "gemma4-moe" else 4)
    child = surgery.remove(parent, cuts, tmp_path / "child.gguf")
    barred, written = engine.load(parent, "cpu", without=cuts), engine.load(child.path, "cpu")
    expected = barred.logits(TOKENS)

    np.testing.assert_array_equal(written.logits(TOKENS), expected)
    np.testing.assert_array_equal(written.session(8).decode(5), barred.session(8).decode(5))
    assert not np.allclose(engine.load(parent, "cpu").logits(TOKENS), expected, atol=0.1)
    np.testing.assert_allclose(llama_cpp.logits(child.path, TOKENS), expected, rtol=0, atol=tolerance(variant))
    assert child.record["recipe"]["form"] == "stock"
    assert verify(ModelFile.open(child.path), ModelFile.open(parent)).ok
    assert replay(tmp_path / "SURGERY.json", parent, tmp_path / "again.gguf").sha256 == child.sha256


def test_every_surviving_byte_is_kept_and_diff_and_inspect_say_so(tiny, tmp_path):
    parent = tiny("granitemoe", tensor_type="Q4_K", width=256)
    child = surgery.remove(parent, one_each(4), tmp_path / "child.gguf")
    before, after = ({t.name: t.data for t in gguf.GGUFReader(path).tensors} for path in (parent, child.path))
    report = diff(ModelFile.open(parent), ModelFile.open(child.path))

    assert before.keys() == after.keys()
    for name, data in before.items():
        lost = [int(name.split(".")[1])] if "_exps" in name or "gate_inp" in name else []
        np.testing.assert_array_equal(after[name], np.delete(data, lost, axis=0))
    assert report["experts_lost"] == [{"block": block, "experts": [block]} for block in range(4)]
    assert {group["change"] for group in report["tensors"]} == {"sliced"}
    assert "3 of A's 4 experts" in command("diff", parent, child.path).stdout
    assert inspect(ModelFile.open(parent))["shape"]["expert_bytes"] == child.record["bytes_freed"]
    assert "without 4 experts" in command("verify", child.path, "--parent", parent).stdout


def test_diff_does_not_call_other_experts_a_slice(tiny, tmp_path):
    child = surgery.remove(tiny("granitemoe", seed=1), one_each(4), tmp_path / "child.gguf")

    assert not diff(ModelFile.open(tiny("granitemoe")), ModelFile.open(child.path))["experts_lost"]


def test_verify_names_a_changed_byte_of_a_kept_expert(tiny, tmp_path):
    child = surgery.remove(tiny("granitemoe"), one_each(4), tmp_path / "child.gguf").path
    data, (_, offset) = bytearray(child.read_bytes()), ModelFile.open(child).place("blk.2.ffn_up_exps.weight")
    data[offset + 9] ^= 1
    child.write_bytes(data)

    assert "blk.2.ffn_up_exps" in verify(ModelFile.open(child), ModelFile.open(tiny("granitemoe"))).difference


@pytest.mark.parametrize("form", ["declared", "stock"])
@pytest.mark.parametrize("cut", ["attn:3", "mlp:3", "block:3"])
@pytest.mark.parametrize("variant", ["granitemoe", "gemma4-moe"])
def test_experts_go_together_with_sublayers(tiny, tmp_path, variant, cut, form):
    experts = [name for name in one_each(6 if "gemma" in variant else 4) if cut == "attn:3" or ":3." not in name]
    child = surgery.remove(tiny(variant), [cut, *experts], tmp_path / "child.gguf", form=form)
    expected = engine.load(tiny(variant), "cpu", without=[cut, *experts]).logits(TOKENS)

    np.testing.assert_array_equal(engine.load(child.path, "cpu").logits(TOKENS), expected)
    assert verify(ModelFile.open(child.path), ModelFile.open(tiny(variant))).ok
    if form == "stock":
        np.testing.assert_allclose(llama_cpp.logits(child.path, TOKENS), expected, rtol=0, atol=tolerance(variant))


def test_keep_experts_follows_an_experts_json_and_records_its_row(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    evidence = experts_json(tmp_path / "experts.json", tiny("granitemoe"))
    result = command("remove", "-m", tiny("granitemoe"), "--keep-experts", 2, "--evidence", evidence, "--json")
    record = json.loads(result.stdout)

    assert record["output"] == "granitemoe-2of4experts-removed.gguf"
    assert record["recipe"]["cuts"][:4] == ["expert:0.2", "expert:0.3", "expert:1.1", "expert:1.2"]
    assert [row["kld"] for row in record["evidence"]["rows"]] == [0.2]
    assert "chosen on prose.txt" in result.stderr
    assert "does not pass" in result.stderr


def test_other_experts_than_those_measured_get_no_row(tiny, tmp_path):
    evidence = experts_json(tmp_path / "experts.json", tiny("granitemoe"))
    result = surgery.remove(tiny("granitemoe"), "expert:0-3.0", evidence=evidence, dry_run=True)

    assert result.record["evidence"]["rows"] == []
    assert "did not measure" in result.cautions()[-1]


def test_keep_experts_follows_the_counts_of_an_imatrix(tiny, tmp_path):
    counts = imatrix(tmp_path / "imatrix.gguf", [[9, 1, 5, 7], [0, 3, 3, 3], [2, 8, 1, 9], [4, 4, 5, 3]])
    result = surgery.remove(tiny("granitemoe"), keep_experts=np.int64(3), evidence=counts, dry_run=True)

    assert result.record["recipe"]["cuts"] == ["expert:0.1", "expert:1.0", "expert:2.2", "expert:3.3"]
    assert result.record["evidence"]["corpus"] == {"name": "calibration.txt"}


@pytest.mark.parametrize(
    ("evidence", "cause"),
    [
        (lambda path, tiny: None, "needs --evidence"),
        (lambda path, tiny: experts_json(path, tiny("qwen3moe")), "measures another model"),
        (lambda path, tiny: experts_json(path, tiny("granitemoe"), rankings=[]), "does not rank every expert"),
        (lambda path, tiny: imatrix(path.with_name("a.gguf"), [[1, 2, 3, 4]] * 4, width=64), "of another model"),
        (lambda path, tiny: imatrix(path.with_name("a.gguf"), [[1, 2, 3, 4, 5]] * 4), "of another model"),
        (lambda path, tiny: imatrix(path.with_name("a.gguf"), [[1, 2, 3, 4]] * 5), "of another model"),
        (lambda path, tiny: imatrix(path.with_name("a.gguf"), [[1, 2, 3, 4]] * 3), "block 3 apart"),
        (lambda path, tiny: imatrix(path.with_name("a.gguf"), [[2, 2, 2, 2]] * 4), "block 0 apart"),
        (lambda path, tiny: tiny("granitemoe"), "not an importance matrix"),
        (lambda path, tiny: (old := path.with_name("imatrix.dat")).write_bytes(bytes(9)) and old, "older imatrix"),
    ],
)
def test_unfit_evidence_is_refused(tiny, tmp_path, evidence, cause):
    with pytest.raises(SurgeryError, match=cause):
        surgery.remove(tiny("granitemoe"), keep_experts=3, evidence=evidence(tmp_path / "e.json", tiny), dry_run=True)


@pytest.mark.parametrize(
    ("variant", "cuts", "form", "cause"),
    [
        ("llama", "expert:0.1", "stock", "has no experts"),
        ("granitemoe", "expert:1.1", "stock", "block 1 would keep 3 experts and block 0 4"),
        ("granitemoe", "expert:0-3.0,expert:2.1", "stock", "one count for all"),
        ("granitemoe", "expert:0-3.0-2", "stock", "each token uses 2"),
        ("granitemoe", "expert:0-3.4", "stock", "numbered 0 to 3"),
        ("granitemoe", "expert:0-4.1", "stock", "no experts in block 4"),
        ("granitemoe", "expert:0-3.1,expert:2.1", "stock", "expert:2.1 is listed twice"),
        ("granitemoe", "expert:0-3.1,mlp:2", "stock", "cut twice"),
        ("granitemoe", "expert:0-3.1", "zeroed", "cannot lose experts"),
        ("granitemoe", "expert:3", "stock", "Write expert:3.7"),
        ("granitemoe", "expert:3-1.0", "stock", "rising range"),
        ("granitemoe", "expert:0-999999999.0-999999999", "stock", "out of range"),
    ],
)
def test_impossible_slices_are_refused(tiny, variant, cuts, form, cause):
    with pytest.raises(SurgeryError, match=cause):
        plan(ModelFile.open(tiny(variant)), cuts, form)


def unknown_architecture(path, extra=None):
    """Laid out as deepseek2 is: a dense block, grouped routing with a bias, and a prediction head with experts."""
    keys = {"block_count": 3, "embedding_length": 32, "feed_forward_length": 64, "attention.head_count": 2}
    keys |= {"expert_count": 12, "expert_used_count": 2, "expert_group_count": 3, "expert_group_used_count": 2}
    keys |= {"nextn_predict_layers": 1}
    writer = header_writer({"general.architecture": "novel"} | {f"novel.{key}": value for key, value in keys.items()})
    shapes = {"blk.0.attn_kv_a_mqa.weight": (8, 32), "blk.0.ffn_down.weight": (32, 64)} | (extra or {})
    for block in (1, 2):
        shapes |= {f"blk.{block}.ffn_gate_inp.weight": (12, 32), f"blk.{block}.exp_probs_b.bias": (12,)}
        shapes |= {f"blk.{block}.ffn_down_exps.weight": (12, 32, 192), f"blk.{block}.ffn_down_exps.bias": (12, 32)}
        shapes |= {f"blk.{block}.ffn_down_shexp.weight": (12, 32)}
    for name, shape in shapes.items():
        writer.add_tensor(name, np.arange(np.prod(shape), dtype=np.float32).reshape(shape))
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return ModelFile.open(path)


def test_an_architecture_that_cannot_be_cut_still_loses_experts_equally_from_each_group(tmp_path, capsys):
    model = unknown_architecture(tmp_path / "novel.gguf")
    counts = imatrix(tmp_path / "imatrix.gguf", [[], range(12, 0, -1)])
    child = ModelFile.open(surgery.remove(model, (), tmp_path / "child.gguf", keep_experts=6, evidence=counts).path)

    assert child.data("blk.1.exp_probs_b.bias").view("<f4").tolist() == [0, 1, 4, 5, 8, 9]
    assert child.get("novel.expert_count") == child.tensors["blk.2.ffn_down_exps.bias"].shape[0] == 6
    assert child.tensors["blk.1.ffn_down_shexp.weight"].shape == (12, 32)
    assert "prediction head in block 2" in capsys.readouterr().err
    assert verify(child, model).ok


@pytest.mark.parametrize(
    ("cuts", "extra", "cause"),
    [
        ("expert:1-2.0-2", None, "would keep 1, 4, 4 experts"),
        ("expert:1-2.0", None, "a multiple of 3"),
        ("expert:1-2.0-2,expert:1-2.4-6,expert:1-2.8-10", None, "at least 6"),
        ("expert:1-2.0,expert:1-2.4,expert:1-2.8", {"blk.1.ffn_gate_tid2eid.weight": (9, 2)}, "how blk.1.ffn_gate_tid"),
        ("expert:1-2.0,expert:1-2.4,expert:1-2.8,attn:0", None, "is not supported"),
    ],
)
def test_broken_groups_and_unknown_routing_are_refused(tmp_path, cuts, extra, cause):
    with pytest.raises(SurgeryError, match=cause):
        plan(unknown_architecture(tmp_path / "novel.gguf", extra), cuts)
