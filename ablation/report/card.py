"""A Hugging Face model card: of one model, from its provenance and envelope, or of a comparison's or a fit's files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from jinja2 import UndefinedError

from ablation.documents.fit import Choice, FitDocument
from ablation.documents.llama_server import server_command
from ablation.documents.records import CompareDocument
from ablation.report import fit, markdown
from ablation.report.comparison import Standings
from ablation.report.stored import envelope_of, read_results
from ablation.report.templating import local
from surgery.anatomy import Anatomy
from surgery.anatomy.kv import KvCache
from surgery.model_file import ModelFile
from surgery.model_file.types import file_type_of
from surgery.plan.edits import EXPERT, Slice
from surgery.provenance import FILE_NAME, Record, records_beside
from surgery.provenance.descent import History, history_of
from surgery.provenance.documents import FileName, edits_of, encoded_tensors
from surgery.provenance.results import Measurement
from surgery.sources.locate import locate
from surgery.support.atomic import whole_or_nothing
from surgery.support.console import say
from surgery.support.errors import SurgeryError


def write_card(
    model: str | Path, output: str | Path | None = None, *, licence: str | None = None, overwrite: bool = False
) -> Path:
    """`model` may also be the folder of a comparison or a fit, or its compare.json or fit.json."""
    given = Path(model).expanduser()
    named = [given] if given.suffix == ".json" else [given / "fit.json", given / "compare.json"]
    results = next(filter(Path.is_file, named), None)
    subject = results or locate(model)
    path = subject.with_name("README.md") if output is None else Path(output).expanduser()
    if path.suffix.lower() != ".md":
        raise SurgeryError(f"a card is Markdown, so it cannot be {path}. Give a name that ends in .md.")
    if path.exists() and not overwrite:
        raise SurgeryError(f"{path} already exists. Choose another --output, or replace it with --overwrite.")
    try:
        text = _of_results(results, licence) if results else _of_model(ModelFile.open(subject), licence)
    except UndefinedError as error:  # in what the schemas leave open, such as a record's `fit`
        raise SurgeryError(f"what is stored about {subject} is damaged: {error}. Restore it.") from error
    with whole_or_nothing(path, overwrite=overwrite, sync=False) as partial:
        partial.write_bytes(text.encode())
    return path


def _of_results(path: Path, licence: str | None) -> str:
    results = read_results(path)
    if results.fit:
        return _of_fit(results.fit, path, licence)
    if results.compare:
        return _of_comparison(results.compare, path, licence)
    raise SurgeryError(
        f"{path} is not a comparison or a fit. Give a model, or the folder that `ablate compare` or `ablate fit` wrote."
    )


def _of_fit(document: FitDocument, path: Path, licence: str | None) -> str:
    if document["partial"] or not (files := document["files"]):
        raise SurgeryError(f"the fit in {path.parent} is unfinished. Run its `ablate fit` command again.")
    # The files' records lie beside the fit's folder, and only they say where the parent is published.
    parents = (record["parent"] for record in records_beside(path.absolute().parent))
    recorded = (one for one in parents if one["sha256"] == document["model"]["sha256"] and one.get("source"))
    parent = next(recorded, FileName(name=document["model"]["name"], sha256=document["model"]["sha256"]))
    is_pruned = any(file["cuts"] or file["experts_kept"] for file in files)
    front_matter = markdown.front_matter(licence, parent.get("source"), is_pruned=is_pruned, is_requantised=True)
    return markdown.render(
        "card_fit.md", front_matter=front_matter, fit=document, parent=parent, view=fit, ladder=fit.Ladder(document)
    )


def _of_comparison(document: CompareDocument, path: Path, licence: str | None) -> str:
    if document["partial"]:
        raise SurgeryError(f"the comparison in {path.parent} is unfinished. Run its `ablate compare` command again.")
    source = (document["reference_source"] or "").partition("@")[0]
    front_matter = markdown.front_matter(licence, source, is_pruned=any(row["cuts"] for row in document["rows"]))
    return markdown.render(
        "card_compare.md", front_matter=front_matter, compare=document, standings=Standings(document)
    )


def _of_model(file: ModelFile, licence: str | None) -> str:
    results = envelope_of(file.path)
    measurements = results.envelope["measurements"] if results and results.envelope else []
    history = _history(file, measurements)
    record, steps = history.record, history.steps
    if history.note:
        say(history.note)
    if not record and not measurements:
        raise SurgeryError(
            f"no {FILE_NAME} beside {file.path} has a record of it, and it has no envelope. Keep a model that was cut "
            "here with that file, or measure one that was made elsewhere with `ablate score`."
        )
    if not measurements:
        say("The model has no envelope, so the card says that it was not measured. `ablate score` writes one.")
    source = steps[0]["parent"].get("source") if steps else None
    is_pruned = any(step["recipe"]["cuts"] for step in steps) or bool(history.inferred and history.inferred["cuts"])
    is_requantised = any("types" in step["recipe"] for step in steps)
    values = {
        "front_matter": markdown.front_matter(licence, source, is_pruned=is_pruned, is_requantised=is_requantised),
        "steps": steps,
        "slicings": [slicing for step in steps if (slicing := _slicing(step))],
        "measurements": measurements,
        "m": measurements[0] if measurements else None,
        "remake": _remake,
        "is_fitted": _is_fitted,
    }
    if not record or history.inferred:
        facts = {"name": file.path.name, "sha256": file.sha256(), "bytes": file.size, "architecture": file.architecture}
        facts["blocks"] = len(Anatomy.of(file).blocks)
        return markdown.render(
            "card_foreign.md", **values, file=facts, file_type=file_type_of(file), inferred=history.inferred
        )
    values |= _fitting(record, file)
    record["child"]["name"] = file.path.name  # it may have been renamed for publishing
    experts = {edit.block: edit.experts for edit in edits_of(record["recipe"]) if isinstance(edit, Slice)}
    tensors = [
        *(("removed", tensor) for tensor in record["tensors_removed"]),
        *(
            ("changed", tensor)
            for tensor in record["tensors_changed"]
            if not (experts and tensor.get("content") == "slice") and tensor.get("content") != "encoded"
        ),
        *(("added", tensor) for tensor in record["tensors_added"]),
    ]
    return markdown.render("card.md", **values, record=record, experts_removed=experts, tensors=tensors)


def _fitting(record: Record, file: ModelFile) -> dict[str, Any]:
    """A record's `fit` may be any object, and is shown if it is a fit's choice."""
    types = fit.types_by_kind((tensor["name"], tensor["type"]) for tensor in encoded_tensors(record))
    if not Choice.__required_keys__ <= (choice := record.get("fit", {})).keys():
        return {"types": types, "choice": None}
    # Not the record's own `kv`, which a replay counts at its default context.
    protocol: Any = (record["evidence"] and record["evidence"]["protocol"]) or {}
    kv = record["kv"]
    cache = KvCache(protocol.get("kv_ctx", kv["context"]), protocol.get("kv_cache", kv["cache"]), choice["kv_type"])
    run = server_command(local(file.path.name), Anatomy.of(file), cache, cast(Choice, choice))
    return {"types": types, "choice": choice, "cache": cache, "view": fit, "run": run}


def _is_fitted(steps: Sequence[Record]) -> bool:
    """Whether any step made weights that its recipe does not hold."""
    return any(step["recipe"].get("repaired") or "types" in step["recipe"] for step in steps)


def _history(file: ModelFile, measurements: Sequence[Measurement]) -> History:
    """What a score inferred holds after the files that it checked against are gone."""
    history = history_of(file)
    inferred = next((entry["inferred_history"] for entry in measurements if "inferred_history" in entry), None)
    if history.record or not inferred:
        return history
    records = (
        record for record in records_beside(file.path) if record["child"]["sha256"] == inferred["child"]["sha256"]
    )
    return History(next(records, None), inferred)


def _slicing(step: Record) -> dict[str, object] | None:
    if not (slices := [edit for edit in edits_of(step["recipe"]) if isinstance(edit, Slice)]):
        return None
    kept, evidence = step["declaration"][f"{step['child']['architecture']}.expert_count"], step["evidence"]
    ranked_by = evidence.get("ranked_by") if evidence else None
    return {
        "parent": step["parent"]["name"],
        "kept": kept,
        "count": kept + len(slices[0].experts),
        "ranked_by": ranked_by,
        "text": evidence["corpus"]["name"] if evidence and (ranked_by or "fit" in step) else None,
    }


def _remake(steps: Sequence[Record], name: str) -> list[list[str]]:
    """The commands that make the last step's child. Experts and types are too many to list, so they are replayed."""
    recipes = [step["recipe"] for step in steps]
    if any("types" in recipe or any(cut.startswith(EXPERT) for cut in recipe["cuts"]) for recipe in recipes):
        parent, child = markdown.for_readers(steps[0]["parent"]), steps[-1]["child"]["sha256"][:12]
        needs_text = any(recipe.get("encoding", {}).get("default_corpus") is False for recipe in recipes)
        own_text = ["--corpus", "TEXT"] if needs_text else []
        return [["surgery", "replay", FILE_NAME, "-m", parent, "--child", child, *own_text, "-o", local(name)]]
    return [
        [
            *("surgery", "remove", "-m", markdown.for_readers(step["parent"])),
            *("--sublayer", ",".join(step["recipe"]["cuts"]), "--form", step["recipe"]["form"]),
            *("-o", local(step["child"]["name"])),
        ]
        for step in steps
    ]
