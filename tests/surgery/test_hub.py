"""`hf:` names, through the real client against a small Hub on this machine."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from surgery.model_file import ModelFile
from surgery.sources.hub import check_room
from surgery.support.errors import SurgeryError
from testkit import llama_cpp
from tests.support.commands import run
from tests.support.hub import COMMIT, NEWER, MockHub
from tests.support.raw_gguf import typed_gguf
from tests.support.safetensors_model import safetensors_model
from tests.support.sweeps import corpus_file, graded_model
from tests.support.tiny import TOKENS

# The client reads its address and cache folder when it is imported, so it gets a process of its own.
CLIENT = """
import contextlib, json, sys
from surgery.support.errors import SurgeryError
from surgery.sources.locate import locate, locate_all, open_header, open_model, pinned_name, source_of
from surgery.cli import main
def described(file, hashed):
    from engine.network import Network
    from engine.reference.backend import ReferenceBackend
    from engine.tokenizer import Tokenizer
    from surgery.plan import plan
    return {
        "name": file.path.name, "size": file.size, "child": plan(file, "attn:1", "stock").size,
        "ids": Tokenizer.of(file).encode("the model"), "steps": len(Network(file, ReferenceBackend()).steps),
        "general": {key: file.get(key) for key in file.fields if key.startswith("general.")},
        "sha256": file.sha256() if hashed else None,
    }
for spec in sys.argv[1:]:
    try:
        match spec.split():
            case ["all", spec]:
                print(json.dumps([path.name for path in locate_all(spec)]))
            case ["header" | "open" as way, spec]:
                file, missing = open_header(spec) if way == "header" else (open_model(spec), 0)
                print(json.dumps({"missing": missing, **described(file, way == "open")}))
            case ["pinned", spec]:
                print(json.dumps(pinned_name(spec)))
            case ["elsewhere", repo, file]:  # as another program that shares the client's cache does
                import huggingface_hub
                print(json.dumps(huggingface_hub.hf_hub_download(repo, file)))
            case ["surgery", *arguments]:
                with contextlib.redirect_stdout(sys.stderr):
                    main(arguments, standalone_mode=False)
            case _:
                print(json.dumps({"path": str(locate(spec)), "source": source_of(spec)}))
    except SurgeryError as error:
        print(json.dumps({"error": str(error)}))
"""


class Hub(MockHub):
    def locate(self, *specs, **variables):
        env = self.environment(self.root) | variables
        done = subprocess.run([sys.executable, "-c", CLIENT, *specs], env=env, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        self.said = done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture
def hub(tmp_path, tiny):
    safetensors_model(tmp_path / "Tiny", tiny("llama"), shards=2)
    (tmp_path / "GGUF" / "Q4").mkdir(parents=True)
    for number in (1, 2):
        (tmp_path / "GGUF" / "Q4" / f"m-0000{number}-of-00002.gguf").write_text(f"shard {number}")
    with Hub(tmp_path).serving() as server:
        yield server


def test_a_repository_is_converted_once_and_then_needs_neither_the_hub_nor_its_cache(hub, tiny):
    (first,) = hub.locate("hf:me/Tiny")
    shutil.rmtree(hub.root / ".client")
    hub.requests.clear()

    assert hub.locate("hf:me/Tiny") == [first]
    assert hub.requests == []
    assert first["source"] == f"me/Tiny@{COMMIT}"
    np.testing.assert_array_equal(llama_cpp.logits(first["path"], TOKENS), llama_cpp.logits(tiny("llama"), TOKENS))


def test_an_import_by_an_earlier_release_is_kept_and_named_but_not_used(hub):
    (older := hub.root / ".cache" / "imported" / "v1" / "me--Tiny@main" / COMMIT / "Tiny.gguf").parent.mkdir(
        parents=True
    )
    older.write_text("older")
    (hub.root / "Tiny" / "generation_config.json").write_text('{"temperature": 0.5}')
    hub.main = NEWER

    (found,) = hub.locate("hf:me/Tiny")

    assert ModelFile.open(found["path"]).get("general.sampling.temp") == 0.5
    assert (found["source"], older.read_text()) == (f"me/Tiny@{COMMIT}", "older")
    assert str(older) in hub.said


def test_any_shard_brings_them_all_and_they_then_work_offline(hub):
    specs = ["hf:me/GGUF/Q4/m-00002-of-00002.gguf", f"hf:me/GGUF@{COMMIT}/Q4/m-00001-of-00002.gguf"]
    found = hub.locate(*specs)
    first = Path(found[0]["path"])
    hub.requests.clear()

    assert found == [{"path": str(first), "source": f"me/GGUF@{COMMIT}"}] * 2
    assert [first.read_text(), first.with_name("m-00002-of-00002.gguf").read_text()] == ["shard 1", "shard 2"]
    assert hub.locate(*specs) == found
    assert hub.requests == []


def test_each_refusal_names_its_cause_before_any_weights_are_downloaded(hub, tiny):
    safetensors_model(hub.root / "huge", tiny("llama"))
    safetensors_model(hub.root / "other", tiny("llama"), config={"model_type": "bert"})
    safetensors_model(hub.root / "odd", tiny("llama"), config={"intermediate_size": 128})
    (hub.root / "huge" / "m-Q8_0.gguf").touch()
    causes = {
        "hf:me/absent": "no public model me/absent",
        "hf:me/gated/m.gguf": "is gated",
        "hf:me/Tiny@v9": "no revision v9",
        "hf:me/GGUF/m.gguf": "no file m.gguf",
        "hf:me/GGUF": "such as hf:me/GGUF/Q4/m-00001-of-00002.gguf",
        "hf:me/GGUF:Q8_0": "has no Q8_0 model. Name one, such as hf:me/GGUF/Q4/m-00001",
        "hf:me/Tiny:Q8_0": "holds no GGUF model. To convert it, write hf:me/Tiny.",
        "hf:me/huge:Q8_0": "free. Make room",
        "hf:me/huge": "the download takes 524288.0 TiB",
        "hf:me/other": "cannot import me/other: its model_type is bert",
        "hf:me/odd": "--outfile odd.gguf --remote me/odd`",
    }

    for cause, result in zip(causes.values(), hub.locate(*causes), strict=True):
        assert cause in result["error"]
    assert not [*hub.root.glob(".client/**/*.safetensors"), *hub.root.glob(".client/**/*.gguf")]


CARD = "---\nlicense: other\nlicense_name: mine\nbase_model:\n- big-lab/Tiny-base\n---\n# Tiny\n"


def test_a_repository_opens_without_a_copy_and_with_the_keys_of_its_card(hub):
    (hub.root / "Tiny" / "README.md").write_text(CARD)
    (opened,) = hub.locate("open hf:me/Tiny")
    assert not list(hub.root.glob(".cache/**/*.gguf"))

    assert ModelFile.open(hub.locate("hf:me/Tiny", HF_HUB_OFFLINE="1")[0]["path"]).sha256() == opened["sha256"]
    assert list(opened["general"].values())[2:] == [
        *("Tiny", "other", "mine", 1, "Tiny Base", "Big Lab", "https://huggingface.co/big-lab/Tiny-base")
    ]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_header_is_read_without_the_weights_and_says_what_the_model_does(hub, tiny, has_ranges):
    long = tiny("llama-rope-freqs", width=256, keys={"general.description": "long " * 300_000})
    shutil.copy(long, hub.root / "GGUF" / "m.gguf")
    split = [llama_cpp.program("llama-gguf-split"), "--split-max-tensors", "25", tiny("qwen3"), hub.root / "GGUF" / "s"]
    subprocess.run(split, check=True, capture_output=True)
    names = {"hf:me/Tiny": "Tiny/*.safetensors", "hf:me/GGUF/m.gguf": "GGUF/m.gguf", "hf:me/GGUF:s": "GGUF/s-*"}
    hub.has_ranges = has_ranges

    headers = hub.locate(*(f"header {name}" for name in names))
    assert not [*hub.root.glob(".client/**/*.safetensors"), *hub.root.glob(".client/**/*.gguf")]
    assert not has_ranges or hub.sent["m.gguf"] == 5 << 20 < long.stat().st_size // 2

    found = hub.locate(*(f"{way} {name}" for way in ("open", "header") for name in names))
    for header, pattern, opened, again in zip(headers, names.values(), found[:3], found[3:], strict=True):
        assert header["missing"] == sum(path.stat().st_size for path in hub.root.glob(pattern))
        assert header | {"missing": 0} == opened | {"sha256": None} == again


def test_a_download_that_broke_off_goes_on_from_there_and_is_checked(hub):
    whole = np.random.default_rng(0).bytes(12 << 20)
    for name in ("a.gguf", "b.gguf"):
        (hub.root / "GGUF" / name).write_bytes(name.encode() + whole)
        hub.breaking[name] = 11 << 20
    assert all("cannot download" in result["error"] for result in hub.locate("hf:me/GGUF/a.gguf", "hf:me/GGUF/b.gguf"))
    damaged = next(path for path in hub.root.glob(".client/**/*.incomplete") if path.read_bytes().startswith(b"b"))
    damaged.write_bytes(b"c" + damaged.read_bytes()[1:])
    hub.breaking.clear()

    resumed, refused, again = hub.locate("hf:me/GGUF/a.gguf", "hf:me/GGUF/b.gguf", "hf:me/GGUF/b.gguf")

    assert Path(resumed["path"]).read_bytes() == b"a.gguf" + whole and hub.sent["a.gguf"] < 3 << 20
    assert "arrived damaged" in refused["error"]
    assert Path(again["path"]).read_bytes() == b"b.gguf" + whole


def test_a_download_and_its_gguf_must_fit_on_one_disk_together(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=150))
    check_room("m", 100)

    with pytest.raises(SurgeryError, match=r"its GGUF takes 100 B.* 50 B free.*GGUF_SURGERY_CACHE"):
        check_room("m", 100, (tmp_path / "cache" / "m.gguf", 100))


def test_offline_with_nothing_cached_says_so(hub):
    for result in hub.locate("hf:me/Tiny", "hf:me/GGUF/Q4/m-00001-of-00002.gguf", HF_HUB_OFFLINE="1"):
        assert re.fullmatch(r"cannot download .* Check the connection, or name a local file\.", result["error"])


def test_a_name_keeps_its_bytes_when_the_branch_moves_until_it_is_updated(hub, tiny):
    for folder, model in (("Quants", tiny("llama")), ("Quants@newer", tiny("qwen3"))):
        (hub.root / folder).mkdir()
        for name in ("m-Q8_0.gguf", "m-BF16.gguf"):
            shutil.copy(model, hub.root / folder / name)
    names = ["hf:me/Quants:q8_0", "hf.co/me/Quants:Q8_0", "hf://me/Quants/m-Q8_0.gguf"]
    *before, printed = hub.locate(*names, f"pinned {names[0]}")
    hub.main = NEWER
    _, reference = hub.locate("elsewhere me/Quants m-Q8_0.gguf", "hf:me/Quants:BF16")

    assert printed == f"hf:me/Quants@{COMMIT}/m-Q8_0.gguf"
    assert hub.locate(*names, printed, HF_HUB_OFFLINE="1") == [before[0]] * 4
    assert reference["source"] == before[0]["source"] == f"me/Quants@{COMMIT}"

    hub.locate(f"surgery inspect --update {names[0]}")
    after, old = hub.locate(names[0], printed, HF_HUB_OFFLINE="1")

    assert Path(after["path"]).read_bytes() == tiny("qwen3").read_bytes()
    assert Path(old["path"]).read_bytes() == tiny("llama").read_bytes()


def test_what_was_downloaded_or_converted_before_any_commit_was_fixed_is_kept(hub):
    (hub.root / "GGUF" / "m.gguf").write_text("m")
    converted, downloaded = hub.locate("hf:me/Tiny", "elsewhere me/GGUF m.gguf")
    shutil.rmtree(hub.root / ".cache" / "hub")
    found = hub.locate("hf:me/Tiny", f"hf:me/Tiny@{COMMIT}", "hf:me/GGUF/m.gguf", HF_HUB_OFFLINE="1")

    assert [result["path"] for result in found] == [converted["path"], converted["path"], downloaded]


def test_every_model_of_a_repository_comes_after_the_total_size(hub):
    for name in ("m-Q8_0.gguf", "mmproj-F16.gguf", "imatrix.gguf", "README.md"):
        (hub.root / "GGUF" / name).write_text(name[0] * 100)
    (hub.root / "GGUF" / "style.gguf").write_bytes(adapter := typed_gguf("adapter"))
    expected = [["m-00001-of-00002.gguf", "m-Q8_0.gguf"], ["m-Q8_0.gguf"]]

    assert hub.locate("all hf:me/GGUF", "all hf:me/GGUF:Q8_0") == expected
    assert f"Downloading {114 + len(adapter)} B in 4 files from me/GGUF" in hub.said
    assert hub.locate("all hf:me/GGUF", HF_HUB_OFFLINE="1") == expected[:1]


def test_the_commands_that_a_map_prints_name_the_commit(tmp_path, monkeypatch):
    for module in ("hub", "importer.cached"):
        monkeypatch.setattr(f"surgery.sources.{module}.cache_dir", lambda: tmp_path)
    (converted := tmp_path / "imported" / "v3" / "me--Tiny@main" / COMMIT).mkdir(parents=True)
    graded_model(converted / "Tiny.gguf")
    corpus = corpus_file(tmp_path / "text.txt", 500)
    options = ["--corpus", corpus, "--ctx", "32", "--positions", "64", "--kinds", "attn", "--out", tmp_path / "map"]

    printed = run("ablate", "map", "-m", "hf://me/Tiny", *map(str, options))

    for text in (printed, (tmp_path / "map" / "report.html").read_text("utf-8")):
        assert f"-m hf:me/Tiny@{COMMIT} " in text
