"""A fit's folder for the tests of its pages. The files and their scores are real; the choices and presets are set."""

import json
from pathlib import Path

import surgery
from ablation.documents.fit import FIT_VERSION
from surgery.anatomy.roles import split_name
from surgery.provenance.evidence import Grounds
from surgery.provenance.removal import Provenance, write
from surgery.provenance.results import Conditions
from surgery.support.atomic import write_json
from tests.support.encodings import mixed
from tests.support.reports import CORPUS, OPTIONS, PARENT, PAYLOAD, succeed


def stage_fit():
    """In the current folder, which holds the parent and the corpus."""
    used = json.loads(succeed("map", "-m", PARENT, *OPTIONS, "--positions", 512, "--kinds", "block", "--json").stdout)
    conditions = {key: used[key] for key in Conditions.__annotations__}
    conditions["protocol"] |= {"fit_positions": 256, "held_out_positions": 512, "kv_ctx": 200}
    evidence = Grounds.of_choice(used["model"], conditions, used["rows"][0] | {"cut": "fit"})
    files = [_file("<i id=x>*a*.gguf", "Q4_0", ["attn:1"], evidence), _file("large.gguf", "Q8_0", [], evidence)]
    presets = [
        {**file["held_out"], **{key: file["held_out"][key] / 0.7 for key in ("kld", "kld_low", "kld_high")}}
        | {"name": name, "bytes": file["bytes"] + 100}
        for name, file in zip(("Q4_0", "Q8_0"), files, strict=True)
    ]
    for preset in presets:
        del preset["verdict"]
    document = {"schema_version": FIT_VERSION, "partial": False, "model": used["model"], "reference": None}
    document |= conditions | {
        "options": {},
        "warnings": [],
        "limits": used["limits"],
        "files": files,
        "presets": presets,
    }
    Path("the fit").mkdir()
    write_json(Path("the fit/fit.json"), document)


def _file(name, type_name, cuts, evidence):
    edits = mixed(PARENT, [type_name])
    planned = surgery.remove(PARENT, [*cuts, *edits], form="stock", dry_run=True).plan
    sizes = {piece.source: piece.info.nbytes for piece in planned.pieces}
    choice = {
        **{"goal": {"kind": "file-size", "bytes": planned.size}, "bytes": planned.size, "bits_per_weight": 4.5},
        **{"kv_type": "f16", "cache_bytes": 4096, "experts_kept": None, "cuts": cuts, "repaired": []},
        "levers": [{"lever": "cache", "state": "does not pay", "note": PAYLOAD}],
        "race": [{"label": PAYLOAD, "bytes": planned.size, "positions": 64, "kld": 0.5, "won": True}],
    }
    made = write(planned, Path(name), Provenance("owner/repo@1", evidence, encoding={"encoder": "fit"}, fit=choice))
    succeed("score", "-m", name, "--reference", PARENT, "--corpus", CORPUS, "--ctx", 64, "--device", "cpu")
    blocks = [(split_name(edit.tensor) or [None])[0] for edit in edits]
    return choice | {
        "output": {"name": name, "sha256": made.sha256},
        "tensors": [
            {
                "name": edit.tensor,
                "block": block,
                "type": type_name,
                "bytes": sizes[edit.tensor],
                "changed": True,
            }
            for edit, block in zip(edits, blocks, strict=True)
            if edit.tensor in sizes
        ],
        "command": ["llama-server", "-m", name],
        "left_out": "That leaves out compute buffers.",
        "tensor_type_file": "types.txt",
        "held_out": json.loads(Path(f"{name}.envelope.json").read_bytes())["measurements"][0],
    }
