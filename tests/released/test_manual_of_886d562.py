"""Every Python name, import path and keyword that the manual showed at 886d562 still works."""

import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest

import ablation
import engine
import surgery
from ablation.corpus import read_corpus
from ablation.windows import cut_windows
from engine.generation.chat import ChatTemplate, chat_prompt, chat_text
from engine.sampling import Sampler, Sampling
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.plan.edits import Requantise
from tests.support.tiny import tiny_model

FILES = Path(__file__).with_name("df4a597") / "files"

# A `run_` function takes its command's options.
TEXT = {"corpus": ["text.txt"], "text_field": None, "parse_special": False, "positions": 64, "ctx": 32, "seed": 1}
TEXT |= {"allow_zeros": False, "memory": 1 << 26, "device": "cpu", "device_options": {"precision": "float32"}}
BAR = {"max_kld": 0.04, "min_margin_top1": 0.5}
SCORES = TEXT | BAR | {"passages": 1, "scheduler": None}
KV = {"kv_ctx": 64, "kv_cache": "window"}
NARROWED = {"blocks": range(1, 2), "error_rate": 0.1}
PROBES = {"task": "task.jsonl", "recall_ctx": 0}
FIT = {"types": "Q4_0,Q8_0", "without": "cuts", "reference": None, "folder": "f", "fit_positions": 96, "passages": 1}
FIT |= TEXT | BAR | KV | {"presets": False, "keep_work": True}
MAP = SCORES | KV | NARROWED | {"out": "m", "reference": None, "kinds": "attn", "exhaustive": True}
SEARCH = {"maximize": "kv", "saving": "25%", "form": "stock", "repair": "linear", "min_build": 9222, "folder": "s"}
SEARCH |= SCORES | KV | NARROWED | PROBES | {"shortlist": 2, "fit_positions": 96, "held_out_positions": 32}
EXPERTS = {"out": "e", "keep": [2], "rank_by": "reap", "fit_positions": 96, "scheduler": None}
CALLS = [
    ("run_fit", {"out": "out.gguf", "file_size": ["4.5G", 1 << 30], **FIT}),
    ("run_fit", {"out": "out.gguf", "budget": "4.5G", **FIT}),
    ("run_score", {"reference": "absent.gguf", "kv_type": "f16", "held_out_by": "me", **SCORES, **PROBES}),
    ("run_experts", TEXT | BAR | EXPERTS),
    ("run_imatrix", {"out": "i.gguf", "process_output": True, "overwrite": True, **TEXT}),
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "files", ignore=shutil.ignore_patterns("*.json")))


def test_a_map_a_cut_a_score_and_a_search():
    rows = ablation.run_map(model="parent.gguf", **MAP)
    child = surgery.remove(
        model="parent.gguf", cuts=rows.cut.iloc[0], output="child.gguf", evidence=rows.attrs["path"], **KV
    )
    score = ablation.run_score(child.path, "parent.gguf", **PROBES, **SCORES)
    found = ablation.run_search(model="parent.gguf", out="found.gguf", **SEARCH)
    envelope = surgery.read_envelope(child.path)

    assert {"cut", "kld", "margin_top1", "kv_bytes_freed", "passes"} <= set(ablation.read_map(path="m").columns)
    assert child.record["child"]["sha256"] == child.sha256 == envelope.document["artifact"]["sha256"]
    assert child.record["kv_bytes_freed"] == rows.kv_bytes_freed.iloc[0] == found["choice"]["kv_bytes_freed"]
    assert (score["positions"], score["bar"]["max_kld"], score["protocol"]["seed"]) == (64, 0.04, 1)
    assert score.keys() >= {"kld", "kld_low", "kld_high", "passes", "held_out"}
    assert (found["protocol"]["fit_positions"], found["protocol"]["shortlist"]) == (96, 2)
    assert found["frontier"][0].keys() >= {"cuts", "repair", "saving", "kld", "passes"}
    assert (envelope.verdict, envelope.bar_met, envelope.failed_checks) == ("experimental", True, ())
    assert (envelope.blocks_load, envelope.problem) == (False, None) and "experimental" in envelope.summary()


@pytest.mark.parametrize(("name", "keywords"), CALLS)
def test_the_other_commands_take_their_keywords(name, keywords):
    """A wrong keyword is refused before any work, and so before the model is looked for."""
    with pytest.raises(surgery.SurgeryError, match=r"absent\.gguf"):
        getattr(ablation, name)(model="absent.gguf", **keywords)
    with pytest.raises(surgery.SurgeryError, match="no_such_keyword"):
        getattr(ablation, name)(model="absent.gguf", no_such_keyword=1, **keywords)


def test_a_comparison_takes_its_keywords():
    surgery.remove("parent.gguf", "attn:1", "child.gguf")
    options = {"out": "c", "kv_type": ["f16"], "skip_unusable": True, **SCORES, **KV}

    rows = ablation.run_compare(models=["child.gguf"], reference="parent.gguf", **options)

    assert "child.gguf" in list(rows.model) and "differences" in rows.attrs


def test_plans_repairs_new_types_and_replays():
    parent, name = ModelFile.open("parent.gguf"), "blk.3.ffn_down.weight"
    edit = Requantise(name, "F16", np.zeros(parent.tensors[name].shape, np.float16).view(np.uint8))
    replay = pkgutil.resolve_name("surgery.provenance.replay:replay")

    smaller = surgery.remove("parent.gguf", [edit, "attn:1"], "smaller.gguf", form="stock")
    repaired = surgery.remove("parent.gguf", "attn:2", "repaired.gguf", repairs={2: np.eye(32)})
    again = replay("SURGERY.json", "parent.gguf", "again.gguf", child="repaired.gguf", repairs={2: np.eye(32)})

    assert ModelFile.open(smaller.path).tensors[name].type.name == "F16"
    assert again.sha256 == repaired.sha256 and repaired.record["recipe"]["repaired"] == [2]
    assert plan(parent, "attn:1", "stock").bytes_freed > 0
    assert "ffn_down" in plan(parent, [edit], "stock").tensor_type_file()


def test_a_loaded_model():
    model = engine.load("parent.gguf", device="cpu", without=["attn:1"], device_memory=None, precision="float32")
    ids = model.tokenize("The capital of France is")
    logits = model.logits(ids)
    sampler = Sampler(Sampling(temperature=0, top_k=0, top_p=1, seed=0, min_p=0), suppressed_ids=())

    assert (len(logits), logits.dtype) == (len(ids), np.float32)
    assert sampler.choose(logits[-1]) == logits[-1].argmax()
    assert isinstance(model, engine.Model) and model.session(context=8, kv_type="f16", activations="int16")


def test_the_tokenizer_and_the_chat_template():
    template = {"tokenizer.chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}
    model_file = ModelFile.open(tiny_model(Path("chat.gguf"), blocks=1, keys=template))
    tokenizer, messages = Tokenizer.of(model_file), [{"role": "user", "content": "Hello"}]
    ids, decoder = tokenizer.encode("Hello", add_bos=False, add_eos=None, parse_special=False), tokenizer.decoder()

    assert list(tokenizer.encode_with_offsets("Hello")[0]) == ids
    assert "".join(map(decoder.push, ids)) + decoder.finish() == tokenizer.decode(ids)
    assert b"".join(map(tokenizer.piece, ids)).strip() == b"Hello"
    assert tokenizer.stop_ids and not tokenizer.suppressed_ids and tokenizer.fingerprint
    assert chat_prompt(model_file, tokenizer, messages, tools=None)[-len(ids) :] == ids
    assert "Hello" in chat_text(model_file, tokenizer, messages)
    assert ChatTemplate(model_file, tokenizer).lay_out(messages)


def test_a_corpus_and_its_windows():
    model_file, corpus = ModelFile.open("parent.gguf"), read_corpus([Path("text.txt")])
    windows = cut_windows(corpus, Tokenizer.of(model_file), ctx=32, seed=0, model_file=model_file)
    used = windows.at_least(64).take(64)

    assert 0 < len(windows.without(used.fingerprint())) < len(windows)
    assert list(used.by_source()["text.txt"]) == list(used) and len(windows.split(2)) == 2
    assert corpus.documents and not (corpus.large or corpus.warnings or windows.warnings)
