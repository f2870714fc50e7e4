"""Records what a release writes and offers: `PYTHONPATH=CHECKOUT python tests/released/make.py FOLDER`.

CHECKOUT is a checkout of df4a597, whose module paths this script uses. FOLDER is never made again or edited: it stands
for what users hold.
"""

import hashlib
import json
import pkgutil
import shutil
import sys
import tempfile
import zipfile
from contextlib import chdir
from dataclasses import fields
from pathlib import Path
from unittest.mock import patch

import gguf
import inputs
import numpy as np
from click.testing import CliRunner

import surgery
from ablation import runner
from ablation.search.space import Objective
from ablation.study import Settings
from surgery.model_file import ModelFile
from tests.support.sweeps import corpus_file
from tests.support.tiny import VARIANTS, tiny_model

PROGRAMS = {"surgery": "surgery.cli:main", "gguf-engine": "engine.cli:main", "ablate": "ablation.cli:main"}
DAMPING = {1: 0.02, 2: 0.25}  # attention 1 barely matters, and attention 2 is worth repairing
CUTS = ("attn:0", "attn:1", "mlp:1", "block:1", "block:3", "attn:2,mlp:2", "mlp:1,attn:2", "block:0,attn:1,mlp:3")
REPAIRS = ("attn:1 1", "attn:0,attn:2,mlp:3 0 2")
SHARED_KV_CUTS = ("attn:4", "block:5", "attn:6", "attn:4,attn:6,attn:7", "block:8")
QUANTISED = {"llama-Q4_0": "llama", "gemma4-e-Q8_0": "gemma4-e", "gemma4-moe-F16": "gemma4-moe"}
# What the manual names, besides each package's `__all__`.
DOCUMENTED = {
    "surgery.model_file": "ModelFile.open",
    "surgery.plan": "plan",
    "surgery.removal": "Removal.sha256",
    "surgery.envelope": "Envelope.summary Envelope.blocks_load",
    "engine": "Model.tokenize Model.logits Model.generate Model.session Model.context_for Model.removed "
    "Model.tokenizer",
    "engine.tokenizer": "Tokenizer.of Tokenizer.encode Tokenizer.encode_with_offsets Tokenizer.piece Tokenizer.decode "
    "Tokenizer.decoder Tokenizer.fingerprint",
    "engine.tokenizer.tokenizer": "StreamDecoder.push StreamDecoder.finish",
    "engine.chat": "chat_prompt chat_text",
    "engine.sampling": "Sampling Sampler Sampler.choose",
    "ablation.corpus": "read_corpus",
    "ablation.windows": "cut_windows Windows.take Windows.without Windows.fingerprint Windows.split",
}


def run(line, status=0):
    program, *arguments = line.split()
    result = CliRunner().invoke(pkgutil.resolve_name(PROGRAMS[program]), arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output


def run_half(line, jobs):
    """Press Ctrl-C after that many jobs."""
    budget, run_job = iter(range(jobs)), runner.run_job

    def job(*arguments):
        if next(budget, None) is None:
            raise KeyboardInterrupt
        return run_job(*arguments)

    with patch.object(runner, "run_job", job):
        run(line, status=130)


def write_small_parent(path, scratch):
    options = {"tensor_type": "Q8_0", "width": 32}
    plain, kind = ModelFile.open(tiny_model(scratch / "plain.gguf", **options)), gguf.GGMLQuantizationType.Q8_0
    damped = {}
    for block, factor in DAMPING.items():
        name = f"blk.{block}.attn_output.weight"
        values = gguf.dequantize(np.array(plain.data(name)).reshape(32, -1), kind)
        damped[name] = gguf.quantize(values * np.float32(factor), kind), kind
    tiny_model(path, tensors=damped, **options)


def make_files(scratch):
    write_small_parent(Path("parent.gguf"), scratch)
    corpus_file(Path("text.txt"), 800)
    Path("task.jsonl").write_text('{"question": "Two and two?", "choices": ["4", "5"], "answer": 0}\n')
    for folder in ("cut", "searched"):
        Path(folder).mkdir()

    run(f"ablate map -m parent.gguf {inputs.TEXT} --positions 256 -o map")
    run("surgery remove -m parent.gguf --sublayer attn:1 --evidence map/map.json --parent-source a/b@c -o cut/one.gguf")
    run(f"ablate score -m cut/one.gguf --reference parent.gguf {inputs.TEXT} --task task.jsonl")
    run("surgery remove -m cut/one.gguf --sublayer mlp:3 -o cut/two.gguf")
    first = json.loads(Path("cut/SURGERY.json").read_bytes())["surgeries"][0]
    write_json("recipe.json", first["recipe"])

    run(f"{inputs.SEARCH} -o searched/found.gguf --folder search")
    run_half(f"{inputs.MAP} -o half-map --memory 150K", jobs=2)
    run_half(f"{inputs.SEARCH} -o unwritten.gguf --folder half-search", jobs=2)
    run(f"{inputs.MAP} -o {scratch / 'whole'}")
    shutil.copy(scratch / "whole" / "map.json", "whole-map.json")

    # Children are made again from their records, and the rest is drawn from what stays.
    shutil.rmtree("search/repairs")
    for pattern in ("*/*.gguf", "*/*.html", "*/*.csv", "*/.*.lock", "map/*.sqlite", "search/*.sqlite"):
        for path in list(Path().glob(pattern)):
            path.unlink()


def make_hashes(scratch):
    originals = {variant: tiny_model(scratch / "original.gguf", variant).read_bytes() for variant in VARIANTS}
    for name, variant in QUANTISED.items():
        originals[name] = tiny_model(scratch / "original.gguf", variant, tensor_type=name.split("-")[-1]).read_bytes()
    with zipfile.ZipFile("headers.zip", "w", zipfile.ZIP_LZMA) as archive:
        for name, data in originals.items():
            (scratch / "original.gguf").write_bytes(data)
            archive.writestr(name, data[: gguf.GGUFReader(scratch / "original.gguf").data_offset])

    table = {}
    for name, data in originals.items():
        parent = inputs.write_parent("headers.zip", name, len(data), scratch)
        cuts = (*CUTS, *REPAIRS, *SHARED_KV_CUTS * name.startswith("gemma4-e"))
        cases = [f"{form} {cut}" for form in ("declared", "stock", "zeroed") for cut in cuts]
        table[name] = {"bytes": len(data), "children": {case: sha for case in cases if (sha := child(parent, case))}}
    write_json("hashes.json", table)


def child(parent, case):
    """Its SHA-256, or None if the release refuses it."""
    cuts, options = inputs.removal_options(case)
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = surgery.remove(parent, cuts, Path(folder, "child.gguf"), **options).path
        except surgery.SurgeryError:
            return None
        return hashlib.sha256(path.read_bytes()).hexdigest()


def make_interface():
    root, packages = Path(surgery.__file__).parents[1], ("surgery", "engine", "ablation")
    files = sorted(file.relative_to(root) for package in packages for file in (root / package).rglob("*.py"))
    modules = [".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files]
    exported = {
        module: pkgutil.resolve_name(module).__all__
        for module, file in zip(modules, files, strict=True)
        if "__all__ =" in (root / file).read_text("utf-8")
    }
    names = [f"{package}:{name}" for package in packages for name in exported[package]]
    names += [f"{module}:{name}" for module, listed in DOCUMENTED.items() for name in listed.split()]
    not_called = ("surgery:SurgeryError", "engine:Model")
    objects = {name: pkgutil.resolve_name(name) for name in names}
    groups = {program: pkgutil.resolve_name(target) for program, target in PROGRAMS.items()}
    commands = groups | {
        f"{p} {name}": command for p, group in groups.items() for name, command in group.commands.items()
    }
    write_json(
        "interface.json",
        {
            "modules": modules,
            "exported": exported,
            "signatures": {
                name: inputs.parameters(value) if callable(value) and name not in not_called else None
                for name, value in objects.items()
            },
            "keywords": {kind.__name__: [field.name for field in fields(kind)] for kind in (Settings, Objective)},
            "programs": PROGRAMS,
            "commands": {name: inputs.flags(command) for name, command in commands.items()},
            "random_sample": inputs.random_sample(),
        },
    )


def write_json(name, document):
    Path(name).write_text(json.dumps(document, indent=1) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    (target / "files").mkdir(parents=True)
    with chdir(target), tempfile.TemporaryDirectory() as temporary:
        with chdir("files"):
            make_files(Path(temporary))
        make_hashes(Path(temporary))
        make_interface()
