"""What earlier runs left in a fit's folder and beside it, and fit.json as this run adds to it.

Several fits may share a folder, and make one ladder, if they have the same models, text and protocol.
"""

import math
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import cast

from ablation.documents.fit import FIT_VERSION, Choice, FitDocument, FittedFile, Preset, RivalRow, TensorChoice
from ablation.documents.llama_server import left_out, runs_in, server_command
from ablation.fit.behaviour import protocol_of
from ablation.fit.inputs import FitInputs, Goal
from ablation.fit.menus import bits
from ablation.fit.modelfiles import modelfile_path, set_aside, write_modelfile
from ablation.fit.prices import block_and_role
from ablation.fit.rivals import RivalFile
from ablation.fit.rungs import compared_presets
from ablation.fit.sizes import Structure
from ablation.measuring.proving import taken, written_record
from ablation.study import LIMITS, describe_model
from ablation.study.privacy import without_file_names
from engine.encoding import ggml
from surgery import provenance
from surgery.plan import plan
from surgery.plan.edits import CutEdit, Slice
from surgery.provenance.documents import edits_of
from surgery.sources.locate import source_of
from surgery.support.atomic import aside, whole_or_nothing, write_json
from surgery.support.console import as_file, say
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json, validate, version_of


class Results:
    """Making one refuses whatever this fit would overwrite and did not write. It writes nothing."""

    def __init__(self, inputs: FitInputs) -> None:
        self._inputs, self.path = inputs, inputs.folder / "fit.json"
        study, self.behaviour = inputs.study, protocol_of(inputs)
        self.earlier_warnings = without_file_names(study.warnings, study.settings)  # which the user has been shown
        self.document: FitDocument = {
            "schema_version": FIT_VERSION,
            "partial": True,
            "model": describe_model(study.network),
            "reference": describe_model(study.reference) if study.reference else None,
            **inputs.conditions(),
            "options": {},
            "warnings": [*self.earlier_warnings],
            "limits": LIMITS,
            "files": [],
            "presets": [],
        }
        if inputs.proof:
            self.document["proof"] = inputs.proof.record
        if inputs.options.reference and (source := source_of(inputs.options.reference)):
            self.document["reference_source"] = source
        records = {goal.out.name: record for goal in inputs.goals if (record := self._record_of(goal))}
        self.unwritten = [goal for goal in inputs.goals if goal.out.name not in records]
        self._supersedes = False  # whether the stored fit.json holds figures that this one will not
        self.is_finished, listed = False, set()
        if stored := self._stored():
            self._take_over(stored, {record["child"]["sha256"] for record in records.values()})
            listed = {name for file in stored["files"] for name in (file["tensor_type_file"], file.get("modelfile"))}
        described = {file["output"]["name"] for file in self.document["files"]}
        for goal in inputs.goals:
            modelfile = None if goal.out.name in described else modelfile_path(inputs, goal)
            for path in (self._listing(goal), modelfile):
                if path and path.exists() and path.name not in listed:
                    raise SurgeryError(f"{path} is not from a fit in that folder, and would be replaced. Move it away.")

    def _record_of(self, goal: Goal) -> provenance.Record | None:
        """Of an output that exists, which must be from this same fit."""
        record = written_record(self._inputs.parent.file, goal.out, 0)
        if record and not self._is_of_this_fit(record, goal):
            raise taken(goal.out, "fit")
        return record

    def _is_of_this_fit(self, record: provenance.Record, goal: Goal) -> bool:
        evidence, choice, asked = record["evidence"], record.get("fit", {}), self._inputs.choice_options
        is_trained = "training" in record["recipe"].get("encoding", {})
        corpus = self._inputs.conditions(trained=True)["corpus"] if is_trained else self.document["corpus"]
        if not (
            evidence
            and Choice.__required_keys__ <= choice.keys()
            and choice["goal"] == goal.record
            and (evidence["corpus"], evidence["bar"]) == (corpus, self.document["bar"])
        ):
            return False
        now = self.document["protocol"]
        # What a file is proved on does not decide it.
        then = {**(evidence["protocol"] or {}), "held_out_positions": now["held_out_positions"]}
        if "options" in choice:
            return bool(choice["options"] == asked and then == now)
        # Release 0.1 recorded none, so its file is taken if it uses nothing that is now ruled out. Its budgets counted
        # too little, and its other files did not depend on the cache.
        if goal.record["kind"] == "budget" or {**then, "kv_ctx": now["kv_ctx"], "kv_cache": now["kv_cache"]} != now:
            return False
        levers = {lever["lever"] for lever in choice["levers"] if lever["state"] == "used"}
        types = set(record["recipe"].get("types", {}).values())
        return levers <= set(asked["levers"]) and (not asked["types"] or types <= set(asked["types"]))

    def _stored(self) -> FitDocument | None:
        if not self.path.exists():
            return None
        try:
            document = read_json(self.path, "a fit")
        except SurgeryError:
            document = None
        if version_of(document) != FIT_VERSION:
            raise SurgeryError(
                f"{self.path} is not the results of a fit, and would be replaced. Give another --folder."
            )
        return validate(document, FitDocument, self.path)

    def _take_over(self, stored: FitDocument, written: set[str]) -> None:
        """Keep the stored files, but for those that this fit makes again. `written` has the hashes of its own."""
        folder, is_alike = self._inputs.folder.resolve(), _basis(stored) == _basis(self.document)
        goals = {goal.out.name: goal for goal in self._inputs.goals}
        for file in stored["files"]:
            goal = goals.get(file["output"]["name"])
            if goal and file["output"]["sha256"] in written:
                if is_alike:  # or else it is proved again; its record keeps the earlier measurement
                    self.document["files"].append(file)
            elif goal and (goal.out.parent.resolve() in (folder, folder.parent) or file["goal"] == goal.record):
                self._supersedes = True  # the user has deleted or moved that model
            elif is_alike and not goal:
                self.document["files"].append(file)
            else:
                problem = "of the same name" if goal else "from another parent, reference, text, protocol or release"
                raise SurgeryError(
                    f"{self.path} holds the results of {file['output']['name']}, a fit {problem}, and they would be "
                    "lost. Give another --folder."
                )
        if not is_alike:
            self._supersedes |= stored.get("proof") != self.document.get("proof")
            return
        self.document["presets"] = stored["presets"]
        if "rivals" in stored:
            self.document["rivals"] = stored["rivals"]
        if "imatrix" in stored and (folder / stored["imatrix"]["name"]).is_file():
            self.document["imatrix"] = stored["imatrix"]
        self._take_behaviour(stored)
        files = self.document["files"]
        proved = {file["output"]["name"] for file in files if file["held_out"] and self._is_measured(file)}
        is_whole = not stored["partial"] and goals.keys() <= proved and "imatrix" in self.document
        self.is_finished = is_whole and not (self.missing_presets() or self.missing_rivals())
        if self.is_finished:
            self.document = stored

    def _take_behaviour(self, stored: FitDocument) -> None:
        """Scores on other questions, or at another length, cannot stand in one table with this run's."""
        if "behaviour" not in stored:
            return
        if self.behaviour in (None, stored["behaviour"]["protocol"]):
            self.document["behaviour"] = stored["behaviour"]
            return
        self._supersedes = True
        for entries in (stored["files"], stored["presets"], stored.get("rivals", [])):
            for entry in entries:
                entry.pop("behaviour", None)

    def _listing(self, goal: Goal) -> Path:
        return self._inputs.folder / f"{goal.out.stem}.tensor-types.txt"

    def labels(self) -> set[str]:
        """Those of the files that are written, by this run or by an earlier one."""
        records = filter(None, map(self._record_of, self._inputs.goals))
        choices = [*self.document["files"], *(record["fit"] for record in records)]
        return {choice["label"] for choice in choices if "label" in choice}

    def files(self) -> list[tuple[Goal, FittedFile]]:
        """This fit's entries, once its models are written. It saves them, then each one's types and Modelfile."""
        known, listings = {file["output"]["name"]: file for file in self.document["files"]}, {}
        for goal in self._inputs.goals:
            file, listings[self._listing(goal)] = self._describe(goal)
            if known.setdefault(goal.out.name, file) is file:
                set_aside(self._inputs, goal, file)
        self.document["files"] = sorted(known.values(), key=lambda file: file["bytes"])
        self.save()
        for path, text in listings.items():
            with whole_or_nothing(path) as partial:
                partial.write_bytes(text.encode())
        for goal in self._inputs.goals:
            write_modelfile(self._inputs, goal, known[goal.out.name])
        return [(goal, known[goal.out.name]) for goal in self._inputs.goals]

    def _describe(self, goal: Goal) -> tuple[FittedFile, str]:
        """From the model's record, so that a fit that was stopped after writing need not choose again."""
        inputs, record = self._inputs, self._record_of(goal)
        if not record:
            raise SurgeryError(f"{goal.out} was removed while the fit ran. Run the same command again.")
        choice, edits = cast(Choice, record["fit"]), edits_of(record["recipe"])
        planned = plan(inputs.parent.file, edits, "stock")
        cuts = tuple(edit for edit in edits if isinstance(edit, CutEdit))
        layout = inputs.sizes.layout(Structure(cuts, tuple(edit for edit in edits if isinstance(edit, Slice))))
        tensors: list[TensorChoice] = []
        for name, count in layout.weights.items():
            own = inputs.parent.file.tensors[name].type.name
            kind = record["recipe"].get("types", {}).get(name, own)
            size, block = math.ceil(count * bits(kind) / 8), block_and_role(name)[0]
            tensors.append({"name": name, "block": block, "type": kind, "bytes": size, "changed": kind != own})
        tokenizer = inputs.study.tokenizer
        file: FittedFile = {
            **choice,
            "output": {"name": goal.out.name, "sha256": record["child"]["sha256"]},
            "tensors": tensors,
            "tensor_type_file": self._listing(goal).name,
            "stop_tokens": [tokenizer.decode([token]) for token in sorted(tokenizer.stop_ids)],
            "has_prediction_head": bool(planned.child.prediction_cuts),
            "command": server_command(as_file(goal.out.name), planned.child, inputs.options.kv, choice),
            "runs_in": runs_in(planned.child),
            "left_out": left_out(choice),
            "held_out": None,
        }
        if modelfile := modelfile_path(inputs, goal):
            file["modelfile"] = modelfile.name
        with suppress(ValueError):  # it is on another of Windows's drives
            if (way := Path(os.path.relpath(goal.out.parent.resolve(), inputs.folder.resolve())).as_posix()) != "..":
                file["directory"] = way
        return file, planned.tensor_type_file()

    def _is_measured(self, entry: FittedFile | Preset | RivalRow) -> bool:
        return not self.behaviour or "behaviour" in entry

    def missing_presets(self) -> dict[str, int]:
        """With their bytes: those near this fit's files."""
        inputs, files = self._inputs, self.document["files"]
        if not (inputs.options.presets and ggml.is_available()):
            return {}
        names = {goal.out.name for goal in inputs.goals}
        ours = [(file["goal"], file["bytes"]) for file in files if file["output"]["name"] in names]
        parent_bytes = inputs.parent.file.size
        near = compared_presets(inputs.options, inputs.preset_sizes, parent_bytes, ours, is_alone=len(files) == 1)
        measured = {preset["name"] for preset in self.document["presets"] if self._is_measured(preset)}
        return {name: size for name, size in near.items() if name not in measured}

    def add_preset(self, preset: Preset) -> None:
        others = (other for other in self.document["presets"] if other["name"] != preset["name"])
        self.document["presets"] = sorted([*others, preset], key=lambda one: one["bytes"])
        self.save()

    def missing_rivals(self) -> list[RivalFile]:
        measured = {rival["sha256"] for rival in self.document.get("rivals", []) if self._is_measured(rival)}
        return [rival for rival in self._inputs.rivals if rival.facts["sha256"] not in measured]

    def add_rival(self, rival: RivalRow) -> None:
        others = (other for other in self.document.get("rivals", []) if other["sha256"] != rival["sha256"])
        self.document["rivals"] = sorted([*others, rival], key=lambda one: one["bytes"])
        self.save()

    def save(self, *, finished: bool = False) -> None:
        document, options = self.document, self._inputs.options
        document["partial"] = not finished
        document["options"] = {
            "goals": [file["goal"] for file in document["files"]],
            "types": [*options.types],
            "with": [*options.with_],
            "without": [*options.without],
            "presets": options.presets,
        }
        of_files = (warning for file in document["files"] for warning in file.get("warnings", []))
        document["warnings"] = list(dict.fromkeys([*document["warnings"], *of_files]))
        if self._supersedes:
            say(f"The earlier results are kept as {shutil.copy(self.path, aside(self.path))}.")
            self._supersedes = False
        write_json(self.path, document)


def _basis(document: FitDocument) -> list[object]:
    """What the files of one ladder have in common."""
    models = [model and model["sha256"] for model in (document["model"], document["reference"])]
    activations = document["runtime"]["kernel_set"].get("activations")
    proof = document["proof"]["sha256"] if "proof" in document else None
    return [*models, document["corpus"], proof, document["protocol"], document["bar"], activations]
