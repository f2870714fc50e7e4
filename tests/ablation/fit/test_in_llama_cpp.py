"""A file that a fit or a score calls good must be good in llama.cpp, where its users run it."""

import gguf
import numpy as np
import pytest
from scipy.special import log_softmax

import ablation
import surgery
from ablation.fit.inputs import check_inputs
from ablation.fit.options import FitOptions
from ablation.measuring import verdict
from ablation.probes.overflow import Peak, overflow
from surgery.model_file import ModelFile
from testkit import llama_cpp
from tests.support.fitting import QUICK, SHORT, fit, refusal, scaled, size_at, tensors_of
from tests.support.sweeps import ablate
from tests.support.tiny import TOKENS, tiny_model

ROUNDING_BUILD = 11549  # it has no BLAS, which would skip the rounding
LOOSE = {"ctx": 64, "positions": 256, "recall_ctx": 0, "held_out_by": "me", "min_margin_top1": 0.5}


@pytest.fixture(autouse=True)
def few_positions_certify(monkeypatch):
    monkeypatch.setattr(verdict, "CERTIFYING_POSITIONS", 256)


def kld_in_llama_cpp(parent, child, windows):
    total = 0
    for ids in windows:
        theirs, ours = (log_softmax(llama_cpp.logits(file, ids, build=ROUNDING_BUILD), 1) for file in (parent, child))
        total += (np.exp(theirs) * (theirs - ours)).sum()
    return total / sum(map(len, windows))


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    """Its MLPs' hidden values pass float16's range, as Gemma's do."""
    factors = {f"blk.{i}.ffn_{part}.weight": k for i in range(7) for part, k in (("up", 600), ("gate", 40))}
    return scaled(tmp_path_factory.mktemp("huge") / "huge.gguf", "gemma3", factors)


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """Two channels that no weight reads set the step for their neighbours."""
    path, options, tensors = tmp_path_factory.mktemp("loud") / "loud.gguf", {"width": 256, "blocks": 2}, {}
    for name, values in tensors_of(tiny_model(path, **options)).items():
        if "ffn_norm" in name or "ffn_gate" in name or "ffn_up" in name:
            values[..., [3, 9]] = 150 if "norm" in name else 0
            tensors[name] = values
    return tiny_model(path, tensors=tensors, **options)


@pytest.mark.parametrize("type_name", ["Q4_1", "Q5_1", "F16"])
def test_a_score_reports_what_gives_nan_in_llama_cpp(huge, corpus, tmp_path, type_name):
    child = llama_cpp.quantize(huge, tmp_path / "child.gguf", type_name, "--pure")
    assert not np.isfinite(llama_cpp.logits(child, TOKENS, build=ROUNDING_BUILD)).all()

    scored = ablation.run_score(child, huge, corpus=corpus, **LOOSE, max_kld=1)

    assert scored["exact"]["passes"] and not scored["passes"] and scored["verdict"] == "experimental"
    assert {(found["tensor"].split(".")[2], found["type"]) for found in scored["overflows"]} == {
        ("ffn_down", type_name)
    }
    assert "may give NaN" in scored["not_certified_because"][0]
    assert surgery.read_envelope(child).failed_checks == ("float16_range",)


def test_so_it_does_for_values_that_the_cache_cannot_hold(tiny, corpus, tmp_path):
    child = scaled(tmp_path / "child.gguf", "llama", {"blk.1.attn_v.weight": 2**16, "blk.1.attn_output.weight": 2**-16})
    assert not np.isfinite(llama_cpp.logits(child, TOKENS, kv_type="f16")).all()

    scored = ablation.run_score(child, tiny(), corpus=corpus, **LOOSE)

    assert scored["kld"] < 1e-6 and not scored["passes"]
    assert [found["tensor"] for found in scored["overflows"]] == ["the KV cache"]


@pytest.mark.parametrize("types", [[], ["--types", "Q4_1,Q5_1"]])
def test_a_fit_bars_the_types_that_would_overflow(huge, corpus, tmp_path, types):
    (file,) = fit(huge, tmp_path / "m.gguf", corpus, "--file-size", size_at(huge, 6), *QUICK, *types)["files"]

    assert {tensor["type"] for tensor in file["tensors"] if "ffn_down" in tensor["name"]} <= {"IQ4_NL", "Q8_0"}
    assert file["held_out"]["overflows"] == [] and any("were barred" in warning for warning in file["warnings"])
    assert np.isfinite(llama_cpp.logits(tmp_path / "m.gguf", TOKENS, build=ROUNDING_BUILD)).all()


def test_an_f16_parent_that_overflows_does_not_keep_that_type(huge, corpus, tmp_path):
    parent = llama_cpp.quantize(huge, tmp_path / "parent.gguf", "F16")
    fit(parent, tmp_path / "m.gguf", corpus, "--file-size", "1G", *QUICK)
    assert np.isfinite(llama_cpp.logits(tmp_path / "m.gguf", TOKENS, build=ROUNDING_BUILD)).all()


@pytest.mark.parametrize(
    ("type_name", "peak", "where"),
    [
        *((name, Peak(2e3, 4e4), "CUDA") for name in ("Q4_K", "Q5_K", "Q4_0", "Q2_K")),
        *((name, Peak(1e6, 1e6), None) for name in ("Q6_K", "IQ4_XS", "Q8_0", "BF16")),
        ("Q4_1", Peak(2e3, 3e4), None),
        ("F16", Peak(2e3, 4e4), None),
        ("Q8_0", Peak(5e6, 5e6), "CPU and CUDA"),
        ("Q6_K", Peak(5e6, 5e6), "CUDA"),
    ],
)
def test_each_type_has_its_own_limit(type_name, peak, where):
    assert (overflow("t", type_name, peak) or {}).get("where") == where


def test_no_score_certifies_what_llama_cpps_rounding_ruins(loud, corpus, tmp_path):
    child = llama_cpp.quantize(loud, tmp_path / "child.gguf", "Q6_K", "--pure")

    scored = ablation.run_score(child, loud, corpus=corpus, **LOOSE)

    assert scored["kld"] == scored["exact"]["kld"] < 0.01 and scored["llama_cpp"]["kld"] > 0.05
    assert scored["not_certified_because"] == ["it misses the bar as llama.cpp rounds activations"]
    assert not scored["passes"] and "kld" in surgery.read_envelope(child).failed_checks


def test_a_fit_prices_that_rounding_and_leads_with_llama_cpps_figure(loud, corpus, tmp_path):
    size, out = size_at(loud, 6.6), tmp_path / "m.gguf"
    document = fit(loud, out, corpus, "--file-size", size, *QUICK)
    inputs = check_inputs(
        FitOptions(loud, out, file_size=size, corpus=corpus, positions=256, fit_positions=1024, ctx=64)
    )
    windows, measured = [window.ids for window in inputs.text.held_out.windows], document["files"][0]["held_out"]
    blind = llama_cpp.quantize(loud, tmp_path / "blind.gguf", "Q6_K", "--pure")

    assert measured["kld"] == measured["llama_cpp"]["kld"] > 1.5 * measured["exact"]["kld"]
    assert measured["kld"] == pytest.approx(kld_in_llama_cpp(loud, out, windows), rel=0.1)
    assert measured["kld"] < kld_in_llama_cpp(loud, blind, windows) / 3
    assert document["runtime"] == measured["runtime"]


def test_a_parent_that_llama_cpp_refuses_is_refused_before_the_work(tiny, tmp_path, corpus):
    parent = tiny(keys={"rope.dimension_count": 8})
    with pytest.raises(llama_cpp.LlamaCppError):
        llama_cpp.logits(parent, TOKENS)
    assert "llama.cpp would not run a fit of" in refusal(parent, tmp_path, corpus, *QUICK)


def test_the_oldest_build_is_named(tiny, tmp_path, corpus):
    parent = tiny("gemma3", keys={"attention.sliding_window_pattern": [True, False] * 3 + [True]})
    options = ["--corpus", corpus, "--file-size", "1G", "--without", "types", *QUICK]
    assert "from build 11549" in ablate("fit", "-m", parent, "-o", tmp_path / "a.gguf", *options).stdout
    assert "from build 9222" in ablate("fit", "-m", tiny(), "-o", tmp_path / "b.gguf", *options).stdout


def test_an_ollama_blobs_vision_tensors_keep_their_bytes(tiny, tmp_path, corpus):
    vision = dict.fromkeys(["v.blk.0.attn_q.weight", "mm.fc.weight"], np.random.default_rng(0).normal(size=(32, 64)))
    parent = tiny("gemma3", tensors=vision)

    (file,) = fit(parent, tmp_path / "m.gguf", corpus, "--file-size", size_at(parent, 6), *QUICK)["files"]

    for name in vision:
        np.testing.assert_array_equal(ModelFile.open(tmp_path / "m.gguf").data(name), ModelFile.open(parent).data(name))
    assert file["command"] == [] and "Only Ollama" in file["runs_in"]
    assert any("keep their bytes" in warning for warning in file["warnings"])


def test_a_prediction_head_gets_eight_bits(tiny, tmp_path, corpus):
    parent = tiny("qwen35moe-mtp")
    (file,) = fit(parent, tmp_path / "m.gguf", corpus, "--file-size", size_at(parent, 7), *QUICK)["files"]
    last = max(tensor["block"] or 0 for tensor in file["tensors"])

    assert {tensor["type"] for tensor in file["tensors"] if tensor["block"] == last} == {"Q8_0"}
    assert file["bytes"] - file["memory"]["weights"] == sum(t["bytes"] for t in file["tensors"] if t["block"] == last)
    assert any("prediction head" in warning for warning in file["warnings"])


@pytest.mark.parametrize(("type_name", "value"), [("F32", np.nan), ("F16", np.inf), ("BF16", np.nan)])
def test_a_nan_is_refused_though_the_text_never_reads_it(tiny, tmp_path, corpus, type_name, value):
    table, kind = tensors_of(tiny())["token_embd.weight"], gguf.GGMLQuantizationType[type_name]
    table[317, 5] = value
    parent = tiny(tensors={"token_embd.weight": (gguf.quantize(table, kind), kind)})
    assert "row 317 of token_embd.weight" in refusal(parent, tmp_path, corpus, *QUICK)


def test_a_weight_beyond_float16_gets_no_type_with_float16_scales(tiny, tmp_path, corpus):
    table = tensors_of(tiny())["token_embd.weight"]
    table[317, 5] = 1e7
    parent = tiny(tensors={"token_embd.weight": table})
    (file,) = fit(parent, tmp_path / "m.gguf", corpus, "--file-size", size_at(parent, 8), *QUICK)["files"]
    assert {tensor["name"]: tensor["type"] for tensor in file["tensors"]}["token_embd.weight"] == "BF16"


@pytest.mark.parametrize(("type_name", "width", "expected"), [("F32", 100, "F16"), ("BF16", 172, "BF16")])
def test_rows_that_no_block_divides_are_fitted_beside_the_presets(tiny, tmp_path, corpus, type_name, width, expected):
    parent = tiny(tensor_type=type_name, blocks=2, keys={"feed_forward_length": width}, tensors=mlps(width, type_name))
    size = parent.stat().st_size * (2 if type_name == "F32" else 3) // 6

    document = fit(parent, tmp_path / "m.gguf", corpus, "--file-size", size, *SHORT)

    assert {tensor["type"] for tensor in document["files"][0]["tensors"] if "ffn_down" in tensor["name"]} == {expected}
    assert document["presets"] and np.isfinite(llama_cpp.logits(tmp_path / "m.gguf", TOKENS)).all()


def mlps(width, type_name):
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[type_name]
    shapes = {"gate": (width, 64), "up": (width, 64), "down": (64, width)}
    return {
        f"blk.{block}.ffn_{part}.weight": (gguf.quantize(random.normal(0, 0.1, shape).astype(np.float32), kind), kind)
        for block in range(2)
        for part, shape in shapes.items()
    }
