"""A program or a script written against df4a597 keeps working."""

import json
import pkgutil
import shutil
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

import ablation
import engine
import surgery
from tests.released import inputs

RELEASE = Path(__file__).with_name("df4a597")
INTERFACE = json.loads((RELEASE / "interface.json").read_bytes())
# Generating takes the fastest path that adds a KLD under 1e-4. docs/engine.md tells how to get the released behaviour.
NEW_DEFAULTS = {("gguf-engine run", "--activations"): "int16"}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("cuda", [False, True], ids=["all but cuda", "cuda"])
def test_every_module_imports_with_the_names_that_it_exported(cuda):
    if cuda and not find_spec("numba_cuda"):
        pytest.skip("needs the cuda-check extra")
    modules = {name: import_module(name) for name in INTERFACE["modules"] if name.startswith("engine.cuda") == cuda}

    wanted = [(module, name) for module in modules for name in INTERFACE["exported"].get(module, ())]
    assert [(module, name) for module, name in wanted if not hasattr(modules[module], name)] == []


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_documented_name_takes_the_calls_that_it_took(name):
    found = pkgutil.resolve_name(name)
    if (then := INTERFACE["signatures"][name]) is None:
        return
    now = {parameter[0]: parameter for parameter in inputs.parameters(found)}

    positional = [parameter for parameter, kind, *_ in then if kind in POSITIONAL]
    assert [parameter for parameter, kind, *_ in now.values() if kind in POSITIONAL][: len(positional)] == positional
    for parameter, kind, *default in then:
        if not kind.startswith("VAR_"):  # what `**options` took is in the next test
            assert now[parameter][1] in (kind, "POSITIONAL_OR_KEYWORD")
            assert now.pop(parameter)[2:] == default or not default
    assert [new for new, kind, *default in now.values() if not default and not kind.startswith("VAR_")] == []


def test_the_documented_keywords_and_attributes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE / "files", tmp_path / "files", ignore=shutil.ignore_patterns("*.json")))
    shared = {"corpus": ["text.txt"], "text_field": None, "positions": 64, "ctx": 32, "seed": 1, "passages": 1}
    shared |= {"max_kld": 0.04, "min_margin_top1": 0.5, "memory": 1 << 26, "scheduler": None}
    shared |= {"device": "cpu", "device_options": {"precision": "float32"}}
    goal = {"maximize": "kv", "saving": "25%", "form": "stock", "repair": "linear", "kv_ctx": 64, "kv_cache": "window"}
    narrowed, probes = {"blocks": range(1, 2), "error_rate": 0.1}, {"task": "task.jsonl", "recall_ctx": 0}
    assert [sorted(shared), sorted(goal)] == [sorted(names) for names in INTERFACE["keywords"].values()]

    sweep = {"out": "m", "reference": None, "kinds": "attn", "exhaustive": True, "kv_ctx": 64, "kv_cache": "full"}
    rows = ablation.run_map("parent.gguf", **sweep, **narrowed, **shared)
    child = surgery.remove("parent.gguf", rows.cut.iloc[0], "child.gguf", evidence=rows.attrs["path"], kv_ctx=64)
    score = ablation.run_score(child.path, "parent.gguf", **probes, **shared)
    search = {"folder": "s", "shortlist": 2, "fit_positions": 96, "held_out_positions": 32}
    found = ablation.run_search("parent.gguf", "found.gguf", **search, **goal, **narrowed, **probes, **shared)
    envelope, model = surgery.read_envelope(child.path), engine.load(child.path, "cpu")
    parent = import_module("surgery.model_file").ModelFile.open("parent.gguf")

    assert child.record["child"]["sha256"] == child.sha256 == envelope.document["artifact"]["sha256"]
    assert child.record["kv_bytes_freed"] == rows.kv_bytes_freed.iloc[0] == found["choice"]["kv_bytes_freed"]
    assert import_module("surgery.plan").plan(parent, "attn:1").bytes_freed == child.plan.bytes_freed > 0
    assert (score["positions"], score["bar"]["max_kld"], score["protocol"]["seed"]) == (64, 0.04, 1)
    assert (found["protocol"]["fit_positions"], found["protocol"]["shortlist"]) == (96, 2)
    assert (envelope.verdict, envelope.bar_met, envelope.failed_checks) == ("experimental", True, ())
    assert (envelope.blocks_load, envelope.problem) == (False, None)
    assert [str(cut) for cut in model.removed] == ["attn:1"]
    assert list(model.tokenizer.suppressed_ids) == []


@pytest.mark.parametrize("words", INTERFACE["commands"])
def test_a_command_takes_the_flags_that_it_took(words):
    program, *name = words.split()
    group = pkgutil.resolve_name(INTERFACE["programs"][program])
    now = inputs.flags(group.commands[name[0]] if name else group)

    for flag, then in INTERFACE["commands"][words].items():
        today = now.pop(flag)
        default = NEW_DEFAULTS.get((words, flag), then["default"])
        assert (today["values"], today["default"]) == (then["values"], default), flag
        assert today["required"] <= then["required"] and today["repeatable"] >= then["repeatable"], flag
        assert not today["choices"] or set() < set(then["choices"]) <= set(today["choices"]), flag
    assert [flag for flag, usage in now.items() if usage["required"]] == []
