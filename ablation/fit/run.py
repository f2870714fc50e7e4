"""A whole fit: check, calibrate, choose, write each file, and measure it once on the held-out text."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ablation.fit.allocation import Allocator
from ablation.fit.choosing import Chooser, Outcome
from ablation.fit.costs import block_and_role, measure_costs
from ablation.fit.job import Job
from ablation.fit.levers import Levers
from ablation.fit.meter import measure_all
from ablation.fit.presets import PRESETS, preset_types
from ablation.fit.replay import describe_encoding
from ablation.fit.sizes import Structure, bits
from ablation.fit_records import FIT_VERSION, Choice, FitDocument, FittedFile, GoalRecord, Preset
from ablation.llama_server import LEFT_OUT, server_command
from ablation.measuring.scoring import Probes, measure, write_envelope
from ablation.study import LIMITS, Bench, describe_model
from ablation.study.caches import UNROUNDED
from ablation.study.soundness import chance_warnings
from engine.encoding import ggml
from surgery import provenance
from surgery.plan import plan
from surgery.provenance.evidence import Grounds
from surgery.provenance.removal import hash_model, remove
from surgery.provenance.results import Conditions, Row, Savings
from surgery.support.atomic import whole_or_nothing, write_json
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError


def fit(job: Job) -> FitDocument:
    """Do what is left of it, and write fit.json."""
    if job.finished:
        say(f"This fit is finished already, as {job.folder / 'fit.json'} records.")
        return job.finished
    document = _fit(job)
    if not job.options.keep_work:
        job.workshop.discard()
    warn(warning for warning in document["warnings"] if warning not in job.study.warnings)
    return document


def _fit(job: Job) -> FitDocument:
    study, parts, options = job.study, job.parts, job.options
    with ExitStack() as stack:
        exact = stack.enter_context(study.bench(job.folder))
        bench = on_parent = stack.enter_context(job.fast_bench("costs", None))
        if study.reference:  # against that, the parent's own KLD would drown a probe's
            bench = stack.enter_context(job.fast_bench("races", study.reference))
        say(
            f"Calibrating on {parts.fit.positions:,} positions, choosing on {parts.select.positions:,} others, and "
            f"proving on {parts.held_out.positions:,} more. The same command resumes."
        )
        changeable = [name for name, menu in job.sizes.menus.items() if menu != [job.sizes.tensors[name].type.name]]
        costs = measure_costs(job.workshop, changeable, on_parent, parts.probes, study.ctx)
        allocator = Allocator(job.sizes, job.workshop, costs)
        chooser = Chooser(allocator, Levers(allocator, on_parent, parts, options, job.memory), bench, parts.select)
        limits = [goal["bytes"] for goal in options.goals if goal["bytes"]]
        outcomes = chooser.within(limits, bool(options.budget)) if limits else [chooser.under_the_bar(job.least)]
        conditions = job.conditions(bench.store.runtimes())
        document: FitDocument = {
            "schema_version": FIT_VERSION,
            "partial": True,
            "model": describe_model(study.network),
            "reference": describe_model(study.reference) if study.reference else None,
            **conditions,
            "options": job.deciding_options,
            "warnings": [*study.warnings, *chance_warnings(study.network, (o.reading.row for o in outcomes))],
            "limits": LIMITS,
            "files": [],
            "presets": [],
        }
        for goal, out, outcome in zip(options.goals, job.outputs, outcomes, strict=True):
            document["files"].append(_write(job, goal, out, outcome, conditions))
            write_json(job.folder / "fit.json", document)
        for out, file in zip(job.outputs, document["files"], strict=True):
            document["warnings"] += _prove(job, out, file)
            write_json(job.folder / "fit.json", document)
        if options.presets and not ggml.is_available():
            document["warnings"].append("ggml's encoders are not available here, so no preset was measured.")
        elif options.presets:
            document["presets"] = list(_presets(job, exact, [file["bytes"] for file in document["files"]]))
        document["partial"] = False
        write_json(job.folder / "fit.json", document)
    return document


def _write(job: Job, goal: GoalRecord, out: Path, outcome: Outcome, conditions: Conditions) -> FittedFile:
    study, workshop, candidate = job.study, job.workshop, outcome.candidate
    structure, types, parent = candidate.structure, candidate.types, study.network.file
    if outcome.reading.row["kld"] is None:
        raise SurgeryError(
            f"the best plan for {out.name} does not run: {outcome.reading.row['failure']}. Ask for more bytes."
        )
    retyped = workshop.edits(types)
    # A file that needs no change is still written, so that every goal has one, with its record.
    edits = [
        *structure.edits,
        *(retyped or [workshop.unchanged(min(types, key=lambda name: job.sizes.tensors[name].nbytes))]),
    ]
    planned, layout = plan(parent, edits, "stock"), job.sizes.layout(structure)
    assert planned.size == candidate.bytes, f"{out.name} was priced at {candidate.bytes} bytes, not {planned.size}"
    choice = Choice(
        goal=goal,
        bytes=planned.size,
        bits_per_weight=sum(bits(types[name]) * count for name, count in layout.weights.items())
        / sum(layout.weights.values()),
        kv_type=structure.kv_type,
        cache_bytes=layout.cache,
        experts_kept=planned.child.experts if structure.slices else None,
        cuts=[str(cut) for cut in planned.cuts],
        repaired=list(planned.repaired),
        levers=outcome.survey.records(structure, bool(retyped), job.options),
        race=outcome.race,
    )
    encoding = describe_encoding(study, job.parts.fit, workshop)
    if record := job.written.get(out):
        if (record.get("fit"), record["recipe"].get("encoding")) != (choice, encoding):
            raise job.taken(out)
        sha256 = record["child"]["sha256"]
    else:
        freed = Savings(bytes_freed=planned.bytes_freed, kv_bytes_freed=planned.kv_bytes_freed)
        row: Row = {"cut": "fit", **outcome.reading.row, **freed}
        evidence = Grounds.of_choice(describe_model(study.network), conditions, row)
        sha256 = remove(
            parent,
            edits,
            out,
            form="stock",
            evidence=evidence,
            parent_source=job.source,
            kv=job.options.kv,
            encoding=encoding,
            fit=choice,
            sync=True,
            show_progress=True,
        ).sha256
    with whole_or_nothing(listing := job.folder / f"{out.stem}.tensor-types.txt") as partial:
        partial.write_bytes(planned.tensor_type_file().encode())
    changed = {edit.tensor for edit in retyped}
    return {
        **choice,
        "output": {"name": out.name, "sha256": sha256},
        "tensors": [
            {
                "name": name,
                "block": block_and_role(name)[0],
                "type": types[name],
                "bytes": math.ceil(count * bits(types[name]) / 8),
                "changed": name in changed,
            }
            for name, count in layout.weights.items()
        ],
        "tensor_type_file": listing.name,
        "command": server_command(out.name, planned.child, replace(job.options.kv, type=structure.kv_type)),
        "left_out": LEFT_OUT,
        "held_out": None,
    }


def _prove(job: Job, out: Path, file: FittedFile) -> list[str]:
    """Measure the written file, and return warnings."""
    proof, sha256 = job.study.of_child(out), file["output"]["sha256"]
    if hash_model(proof.network.file, show_progress=True) != sha256:
        raise SurgeryError(f"{out} changed after it was written. Delete it, and run the same command again.")
    # Short windows miss a loss of reach, which a cut or a coarse cache may bring.
    probes = Probes(proof, None, None if file["cuts"] or file["kv_type"] != UNROUNDED else 0)
    folder = job.folder / "proofs" / sha256[:16]
    file["held_out"] = measurement = measure(proof, job.parts.held_out, None, probes, folder, file["kv_type"])
    write_envelope(proof, measurement)
    provenance.add_measurement(out, sha256, measurement, quotes=job.study.settings.passages > 0)
    warnings = []
    if file["goal"]["kind"] == "bar" and not measurement["passes"]:
        warnings.append(f"{out.name} cleared the bar on the selection text, but misses it on the held-out text.")
    if not (file["cuts"] or file["experts_kept"] or any(tensor["changed"] for tensor in file["tensors"])):
        warnings.append(f"{out.name} has the parent's own tensors, since no change to them was needed or paid.")
    return warnings


def _presets(job: Job, bench: Bench, sizes: list[int]) -> Iterator[Preset]:
    """The nearest on each side of each size, or only one that is within 1% of it."""
    layout, network = job.sizes.layout(Structure()), job.study.network
    rules = {name: preset_types(network.anatomy, name) for name in PRESETS}
    own = layout.file_bytes({name: tensor.type.name for name, tensor in job.sizes.tensors.items()})
    priced = {layout.file_bytes(types): name for name, types in rules.items() if layout.file_bytes(types) < own}
    near = set[int]()
    for size in sizes:
        sides = [max((n for n in priced if n <= size), default=0), min((n for n in priced if n >= size), default=0)]
        near.update([n for n in sides if abs(n - size) <= size / 100][:1] or filter(None, sides))
    for size in sorted(near):
        name = priced[size]
        variant = Structure().variant(job.workshop.edits(rules[name], f"Encoding {name}, to compare", as_ggml=True))
        (reading,) = measure_all(bench, [variant], job.parts.held_out, f"Scoring {name}")
        del variant  # and so its maps
        job.workshop.discard_presets()
        yield {"name": name, "bytes": size, **reading.row}
