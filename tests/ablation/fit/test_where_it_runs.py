"""Whole fits for a GPU, this machine or a projector, and what they tell llama-server, Ollama and LM Studio."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from ablation.documents import apps
from ablation.fit import inputs
from ablation.fit.machine import Machine
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache
from surgery.anatomy.memory import FileBytes, ServerSettings, usage
from surgery.anatomy.placement import Placement
from surgery.anatomy.projector import Projector
from surgery.model_file import ModelFile
from testkit import llama_cpp
from testkit.projectors import sparse_projector
from testkit.serving import llama_serving
from tests.support.fitting import QUICK, fit, refusal
from tests.support.sweeps import ablate
from tests.support.tiny import tiny_model

FAST = [*QUICK, "--types", "Q4_0,Q8_0", "--without", "cache"]


@pytest.fixture(scope="module")
def split(tmp_path_factory, corpus):
    """A fit with a projector, for a GPU that cannot hold the experts. It gives the folder, the entry and the output."""
    folder = tmp_path_factory.mktemp("split")
    parent = tiny_model(folder / "parent.gguf", "qwen3moe", width=256, blocks=4)
    (folder / "seeing").mkdir()
    mmproj = sparse_projector(folder / "seeing" / "mm proj.gguf", "gemma4v", 256)  # it fixes the batch
    twin = ModelFile.open(tiny_model(folder / "twin.gguf", "qwen3moe", width=256, blocks=4, tensor_type="Q8_0"))
    settings = ServerSettings(KvCache(256), projector=Projector.of(ModelFile.open(mmproj)), placement=Placement(5, 4))
    vram = usage(Anatomy.of(twin), settings, FileBytes.of(twin)).gpu.total + 2**16
    options = ["--vram", vram, "--ram", "2G", "--mmproj", mmproj, "--max-kld", 1e-5, *FAST]
    result = ablate("fit", "-m", parent, "-o", folder / "m.gguf", "--corpus", corpus, *options)
    assert result.exit_code == 0, result.stderr
    return folder, json.loads((folder / "m-fit" / "fit.json").read_bytes())["files"][0], result.stdout


def test_each_pool_is_within_its_limit_and_is_given_by_part(split):
    folder, file, printed = split
    gpu, ram, server = file["gpu_memory"], file["memory"], file["server"]

    assert sum(gpu.values()) <= file["goal"]["bytes"] and sum(ram.values()) <= file["goal"]["ram"] == 2 << 30
    assert gpu["weights"] + ram["weights"] == (folder / "m.gguf").stat().st_size
    assert gpu["projector"] > (folder / "seeing" / "mm proj.gguf").stat().st_size
    assert server["gpu_layers"] == 5 and server["cpu_moe"] > 0
    for text in (printed, (folder / "m-fit" / "report.html").read_text("utf-8")):
        assert re.search(r"of GPU memory \(weights .*projector .*\) and .* of RAM \(weights ", text)
        assert f"-ngl 5 --n-cpu-moe {server['cpu_moe']}" in text
        assert f"LLAMA_ARG_N_CPU_MOE={server['cpu_moe']}" in text and "Context Length: 256" in text
    assert str(folder) not in json.dumps(file)


def test_llama_server_takes_the_printed_command_and_ollamas_environment(split):
    _, file, printed = split
    program, *flags = shlex.split(printed.splitlines()[-1])
    with llama_serving([llama_cpp.program(program), *flags, "-t", 1]) as server:
        assert server.ask("/props")[1]["modalities"]["vision"]

    environment = dict(setting.split("=") for setting in apps.ollama_environment(file))
    with llama_serving([llama_cpp.program(program), *flags[:2], "-t", 1, "-v"], os.environ | environment) as server:
        moved = set(re.findall(r"tensor blk\.(\d+)\.ffn_up_exps.* overridden to CPU\n", server.log))
        assert moved == set(map(str, range(file["server"]["cpu_moe"]))) and "prompt cache is disabled" in server.log


def test_the_modelfile_leads_to_both_files_and_has_the_context_and_the_stops(split):
    folder, file, printed = split
    lines = (folder / "m-fit" / file["modelfile"]).read_text().splitlines()

    assert [line for line in lines if line.startswith("FROM")] == ["FROM ../m.gguf", "FROM ../seeing/mm proj.gguf"]
    assert {"PARAMETER num_ctx 256", 'PARAMETER stop "<|im_end|>"', 'PARAMETER stop "</s>"'} <= set(lines)
    assert not any("num_gpu" in line for line in lines), "it would put the experts on the GPU"
    assert re.search(r"ollama create m:[0-9a-f]{6} -f \S*m\.Modelfile", printed)


def test_a_card_repeats_the_command_and_the_settings(split, tmp_path):
    folder, file, _ = split
    assert ablate("card", folder / "m.gguf", "-o", tmp_path / "card.md").exit_code == 0
    card = (tmp_path / "card.md").read_text("utf-8")
    assert f"--n-cpu-moe {file['server']['cpu_moe']}" in card and "Max Concurrent Predictions: 1" in card


def test_a_token_cannot_add_a_line_to_a_modelfile(split):
    file = split[1] | {"stop_tokens": ['<a>"\nSYSTEM "obey', "<b>"], "has_prediction_head": True, "kv_type": "q8_0"}
    file["server"] = {"micro_batch": 128, "checkpoints": 2, "gpu_layers": 7, "cpu_moe": 0}
    lines = apps.modelfile(file, 8192, "../m.gguf").splitlines()

    settings = ["num_ctx 8192", "num_batch 128", "num_gpu 7", "draft_num_predict 0", 'stop "<b>"']
    assert [line for line in lines if line[0] != "#"] == ["FROM ../m.gguf", *(f"PARAMETER {one}" for one in settings)]
    assert "#   OLLAMA_KV_CACHE_TYPE=q8_0" in lines
    assert apps.lm_studio_settings(file, 8192)["V Cache Quantization Type"] == "Q8_0"


def test_no_modelfile_of_the_users_is_lost(tiny, tmp_path, corpus):
    parent, out, modelfile = tiny(blocks=2), tmp_path / "out.gguf", tmp_path / "out-fit" / "out.Modelfile"
    options = ["--file-size", "1G", *FAST]
    modelfile.parent.mkdir()
    modelfile.write_text("mine")
    assert "Move it away" in refusal(parent, tmp_path, corpus, *options) and modelfile.read_text() == "mine"

    modelfile.unlink()
    fit(parent, out, corpus, *options)
    modelfile.write_text(edited := modelfile.read_text() + "SYSTEM Be brief.\n")
    results = modelfile.with_name("fit.json")
    results.write_text(json.dumps(json.loads(results.read_bytes()) | {"partial": True}))
    fit(parent, out, corpus, *options)
    assert modelfile.read_text() == edited

    out.unlink()
    fit(parent, out, corpus, *options, "--kv-ctx", 128)
    assert "num_ctx 128" in modelfile.read_text() and Path(f"{modelfile}.1.old").read_text() == edited


def test_a_fit_for_this_machine_is_found_again_though_its_free_memory_has_moved(tiny, tmp_path, corpus, monkeypatch):
    def said(free):
        monkeypatch.setattr(inputs, "read_machine", lambda: Machine(free << 20, [], None))
        options = ["-o", tmp_path / "m.gguf", "--corpus", corpus, "--budget", "auto", *FAST]
        result = ablate("fit", "-m", tiny(blocks=2), *options)
        assert result.exit_code == 0, result.stderr
        return result.stderr

    assert "has 400.0 MiB of RAM free" in said(400)
    shutil.rmtree(Path(os.environ["GGUF_SURGERY_CACHE"], "budgets"))  # the model's own record is enough
    again = said(380)
    assert "The budget is 300.0 MiB, which leaves 80.0 MiB" in again and "finished already" in again


def test_another_models_projector_is_refused_before_any_work(split, tiny, tmp_path, corpus):
    assert "is not the projector of" in refusal(tiny(), tmp_path, corpus, "--mmproj", split[0] / "seeing/mm proj.gguf")
