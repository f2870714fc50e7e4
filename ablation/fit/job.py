"""A fit before any work: its input checked, its text divided, and what an earlier run left."""

import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ablation.fit.calibration import SPANS, disk_needed, longest_span
from ablation.fit.levers import smallest_structure
from ablation.fit.options import FitOptions
from ablation.fit.sizes import Sizes, Structure
from ablation.fit.text import FIT_POSITIONS, Parts, default_corpus
from ablation.fit.workshop import Workshop
from ablation.fit_records import FIT_VERSION, FitDocument, GoalRecord
from ablation.settings import Settings
from ablation.study import Bench, Study
from ablation.study.bench import open_bench
from ablation.study.wording import describe_conditions
from ablation.sweep.sizing import default_memory
from engine.network import Network
from engine.options import FASTEST
from engine.tensor_types import is_quantised
from surgery import provenance
from surgery.model_file import ModelFile
from surgery.provenance.envelope import sidecar_path
from surgery.provenance.removal import check_output, hash_model
from surgery.provenance.results import Conditions
from surgery.sources.locate import source_of
from surgery.support.arguments import checked, path
from surgery.support.atomic import check_results, discard_abandoned
from surgery.support.console import human_bytes, warn
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json, version_of

_PROBE_BITS = 4.5
_ENCODED_PER_FILE = 1.6  # the file's own tensors, and those of the plans that it races


class Job:
    """Making one checks all the input, and writes nothing."""

    @checked(model=path, out=path)
    def __init__(self, model: str | Path | None, out: str | Path, settings: Settings, options: FitOptions) -> None:
        if settings.scheduler:
            raise SurgeryError(
                "a fit runs on one machine, since its plans hold whole tensors. Leave out the scheduler."
            )
        self.study = study = Study(model, options.reference, settings, default_corpus)
        self.options, self.source, network, out = options, source_of(model), study.network, Path(out)
        self.sizes = Sizes(network, options)
        self.least = self._least()
        study.provide_for(options.fit_positions)
        self.parts = Parts.of(study.windows, options.fit_positions, settings.positions)
        self.folder = Path(options.folder) if options.folder else out.parent / f"{out.stem}-fit"
        self.outputs = [out] if len(options.goals) == 1 else _ladder(out, options.goals)
        if self.folder.resolve() in (output.resolve() for output in self.outputs):
            raise SurgeryError(f"{self.folder} is given as both a model to write and the fit's folder. Change one.")
        check_results(*map(sidecar_path, self.outputs), self.folder / "fit.json", self.folder / "report.html")
        provenance.records_beside(network.file.path)  # each child's record will need them
        self.memory = settings.memory or default_memory(network)
        self.workshop = self._workshop()
        self.written = {output: record for output in self.outputs if (record := self._record_of(output))}
        self.finished = self._finished()
        if not self.finished:
            self._check_disk()
        warn(cautions := self._cautions())
        study.warnings += cautions

    @property
    def deciding_options(self) -> dict[str, object]:
        options = self.options
        return {
            "goals": options.goals,
            "types": [*options.types],
            "without": [*options.without],
            "presets": options.presets,
        }

    def conditions(self, runtimes: Sequence[dict[str, str]] = ()) -> Conditions:
        study, parts = self.study, self.parts
        conditions = describe_conditions(
            study.text, parts.select, study.bar, runtimes or [study.network.ops.describe()]
        )
        conditions["corpus"]["fingerprint"] += parts.fit.fingerprint()
        conditions["protocol"] |= {
            "fit_positions": parts.fit.positions,
            "held_out_positions": parts.held_out.positions,
            "kv_ctx": self.options.kv_ctx,
            "kv_cache": self.options.kv_cache,
        }
        return conditions

    def fast_bench(self, name: str, reference: Network | None) -> AbstractContextManager[Bench]:
        """For choosing, which needs no exact arithmetic."""
        network, study = self.workshop.network, self.study
        reference = reference and Network(reference.file, network.ops)
        return open_bench(self.folder / name, network, reference, study.text, study.settings)

    @staticmethod
    def taken(out: Path) -> SurgeryError:
        return SurgeryError(f"{out} already exists, from a fit with other options. Delete it or choose another output.")

    def _least(self) -> int:
        options, name = self.options, self.study.network.file.path.name
        if not self.sizes.tensors:
            raise SurgeryError(f"{name} has no matrix that could be given a type.")
        if options.types and not any(set(menu) & set(options.types) for menu in self.sizes.menus.values()):
            raise SurgeryError(
                f"no matrix of {name} has rows that {', '.join(options.types)} can hold. K and most IQ types need a "
                "multiple of 256 weights in a row; add a type such as Q4_0 to --types."
            )
        least = self.sizes.least(smallest_structure(self.study.network.anatomy, options), bool(options.budget))
        if (asked := options.goals[0]["bytes"]) and asked < least:
            what = f"with its cache at a context of {options.kv_ctx:,} " * bool(options.budget)
            advice = ", lower --kv-ctx" * bool(options.budget) + ", allow more types or levers" * bool(
                options.types or options.without
            )
            raise SurgeryError(
                f"{name} cannot be fitted {what}in {human_bytes(asked)} ({asked:,} bytes). The least that can be "
                f"reached is {least} bytes ({human_bytes(least)}). Ask for more{advice}, or take a smaller model."
            )
        return least

    def _workshop(self) -> Workshop:
        """An earlier run's span is kept, though more or less memory be free now."""
        network = Network(self.study.network.file, self.study.network.ops.with_activations(FASTEST))
        ids, ctx = [window.ids for window in self.parts.fit], self.study.ctx
        longest = longest_span(network, self.parts.fit.positions, ctx, self.memory)
        spans = [span for span in SPANS if span <= longest or not self.study.settings.memory]
        shops = {span: Workshop(network, ids, ctx, span, self.folder / "work", self.memory) for span in spans}
        return next((shop for shop in shops.values() if shop.folder.exists()), shops[longest])

    def _record_of(self, out: Path) -> provenance.Record | None:
        """Of an output that exists, which must be from this same fit."""
        parent = self.study.network.file
        if not (
            out.is_file() and any(r["child"]["name"] == out.name and "fit" in r for r in provenance.records_beside(out))
        ):
            discard_abandoned(out)  # or the space that it takes would count against its own successor
            check_output(parent, out, 0)
            return None
        record, now = provenance.find_record(out, hash_model(ModelFile.open(out), True)), self.conditions()
        evidence = record and record["evidence"]
        if not (
            record
            and evidence
            and record["parent"]["sha256"] == hash_model(parent, True)
            and record.get("fit", {}).get("goal") == self.options.goals[self.outputs.index(out)]
            and all(evidence[key] == now[key] for key in ("corpus", "protocol", "bar"))
        ):
            raise self.taken(out)
        return record

    def _finished(self) -> FitDocument | None:
        if not self.written or not (results := self.folder / "fit.json").exists():
            return None
        document, reference = read_json(results, "a fit"), self.study.reference
        if version_of(document) != FIT_VERSION:
            return None
        hashes = [record["child"]["sha256"] for record in self.written.values()]
        same_levers = all(document["options"][name] == self.deciding_options[name] for name in ("types", "without"))
        if not same_levers and (theirs := {file["output"]["sha256"] for file in document["files"]} & set(hashes)):
            raise self.taken(next(out for out, record in self.written.items() if record["child"]["sha256"] in theirs))
        is_done = (
            not document["partial"]
            and document["options"] == self.deciding_options
            and (document["reference"] or {}).get("sha256") == (reference and hash_model(reference.file, True))
            and [file["output"]["sha256"] for file in document["files"]] == hashes
        )
        return document if is_done else None

    def _check_disk(self) -> None:
        network, most = self.study.network, self.sizes.most(Structure())
        files = [min(goal["bytes"] or most // 2, most) for goal in self.options.goals]
        probes = sum(self.sizes.layout(Structure()).weights.values()) * _PROBE_BITS / 8
        work = (
            disk_needed(network, self.workshop.span)
            + probes
            + _ENCODED_PER_FILE * sum(files)
            + max(files) * self.options.presets
        )
        work -= sum(file.stat().st_size for file in self.workshop.folder.rglob("*.npy"))
        unwritten = sum(size for size, out in zip(files, self.outputs, strict=True) if out not in self.written)
        home = next(folder for folder in (self.folder, *self.folder.resolve().parents) if folder.exists())
        if home.stat().st_dev == self.outputs[0].resolve().parent.stat().st_dev:
            work += unwritten
        if work > (free := shutil.disk_usage(home).free):
            raise SurgeryError(
                f"there is not enough free space for this fit: it needs up to {human_bytes(work)} while it runs, and "
                f"the disk of {self.folder} has {human_bytes(free)}. Free some space, or put --folder on another disk."
            )
        if out := next((out for out in self.outputs if out not in self.written), None):
            check_output(network.file, out, unwritten)

    def _cautions(self) -> list[str]:
        study, options, tensors = self.study, self.options, self.sizes.tensors.values()
        cautions, name = [], study.network.file.path.name
        if not study.reference and any(is_quantised(tensor.type.name) for tensor in tensors):
            cautions.append(
                f"{name} is already quantised, so the KLD is measured from it and not from the original, and its own "
                "errors come on top. Fit from the original if you can, or name that with --reference."
            )
        if options.types and (
            stuck := [tensor for tensor, menu in self.sizes.menus.items() if menu[0] not in options.types]
        ):
            cautions.append(
                f"none of --types can hold the rows of {len(stuck):,} tensors, such as {stuck[0]}, so they keep theirs."
            )
        if self.parts.fit.positions < FIT_POSITIONS // 4:
            cautions.append(
                f"{self.parts.fit.positions:,} positions are few to calibrate on, and {FIT_POSITIONS:,} would give a "
                "closer file. Give more text with --corpus, or raise --fit-positions."
            )
        return cautions


def _ladder(out: Path, goals: Sequence[GoalRecord]) -> list[Path]:
    """Named by their sizes, to as many digits as tell them apart."""
    sizes = [goal["bytes"] or 0 for goal in goals]
    labels = [human_bytes(size).replace(".0 ", "").replace(" ", "") for size in sizes]
    if len(set(labels)) < len(labels):
        labels = [f"{size}B" for size in sizes]
    return [out.with_name(f"{out.stem}-{label}{out.suffix}") for label in labels]
