import numpy as np

import surgery
from surgery.model_file import ModelFile
from surgery.views.diff import diff
from surgery.views.display import show_diff
from testkit.sparse import gemma4_e4b


def compare(a, b, **options):
    return diff(ModelFile.open(a), ModelFile.open(b), **options)


def test_two_e4b_files_show_at_a_glance_which_lacks_its_k_norms(tmp_path, capsys):
    files = [gemma4_e4b(tmp_path / f"{mix}.gguf", unused_kv=mix == "Q8_0", mix=mix) for mix in ("Q8_0", "Q4_0")]

    show_diff(compare(*files, compare_bytes=False))

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "blk.N.attn_k_norm.weight only in A 24-41" in lines[:7]
    assert "blk.N.ffn_up.weight Q8_0 -> Q4_0 0-41" in lines
    assert len(lines) < 25


def test_each_kind_of_difference_is_found(tiny):
    values = ModelFile.open(tiny()).data("blk.2.ffn_up.weight").view(np.float32).reshape(192, 64).copy()
    values[-1, -1] += 1
    tensors = {
        "blk.2.ffn_up.weight": values,
        "output.weight": None,
        "output_norm.weight": np.ones(3),
        "new": np.ones(1),
    }
    keys = {"attention.head_count": [4, 4, 2, 4], "rope.freq_base": float("inf"), "context_length": None}

    report = compare(tiny(), tiny(keys=keys, tensors=tensors))

    assert [(group["change"], group["tensors"]) for group in report["tensors"]] == [
        ("only_in_a", ["output.weight"]),
        ("only_in_b", ["new"]),
        ("shape", ["output_norm.weight"]),
        ("bytes", ["blk.2.ffn_up.weight"]),
    ]
    changes = {change["key"]: change for change in report["keys"]}
    assert len(changes) == 3
    assert changes["llama.context_length"]["change"] == "only_in_a"
    assert changes["llama.attention.head_count"]["items"] == {"count": 1, "first": [2]}
    assert changes["llama.rope.freq_base"]["b"]["value"] == "inf"
    assert (report["same"], compare(tiny(), tiny())["same"]) == (False, True)


def test_renumbering_shows_which_block_really_went(tiny, tmp_path):
    child = surgery.remove(tiny(), "block:1", tmp_path / "child.gguf", form="stock").path

    groups = compare(tiny(), child)["tensors"]

    assert {(group["change"], group.get("shift"), *group["blocks"]) for group in groups} == {
        ("only_in_a", None, 3),
        ("moved", 1, 1, 2),
    }
