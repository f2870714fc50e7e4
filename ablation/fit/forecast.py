"""What a fit will make and take, from its parent's header alone. A real fit opens with the same."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from ablation.documents.forecast import FORECAST_VERSION, Forecast, ForeseenFile
from ablation.documents.llama_server import memory_in_words, server_command, with_paths
from ablation.fit.effort import EFFORTS, Effort
from ablation.fit.footprints import likely_footprint, parents_footprint
from ablation.fit.inputs import Goal, checked_sizes, goals_of, settled
from ablation.fit.long_context import length_for
from ablation.fit.options import FitOptions
from ablation.fit.outputs import output_of, output_paths
from ablation.fit.preset_names import USUAL
from ablation.fit.proof_text import read_proof_corpus
from ablation.fit.resources import Needs, memory_for
from ablation.fit.rungs import compared_presets, ratio
from ablation.fit.sizes import Sizes, Structure
from ablation.fit.speeds import speeds_of
from ablation.fit.structures import cache_types
from ablation.fit.text import SELECT_POSITIONS, amounts_of
from ablation.fit.workload import CacheTrials, Workload
from ablation.study.caches import UNROUNDED
from ablation.study.models import open_device, window_length
from engine.devices import has_gradients
from engine.encoding import ggml
from engine.network import Network
from engine.options import FASTEST
from surgery.sources.locate import open_header
from surgery.support.console import as_file, command_line, human_bytes, human_duration
from surgery.support.errors import SurgeryError

_DEFAULT_CORPUS_TOKENS, _BYTES_A_TOKEN = 84_000, 4
_BITS_UNDER_THE_BAR, _ROUNDS_UNDER_THE_BAR = 5.0, 2  # as is usual with the default bar
_FEWEST_USEFUL_BITS = 2.0


@dataclass(frozen=True)
class Foreseen:
    document: Forecast
    options: FitOptions  # as the model and the machine have settled them
    parent: Path | None  # where llama.cpp could open it
    goals: list[Goal]

    @property
    def needs_no_fit(self) -> bool:
        """Unless the user has named a file to write, or llama.cpp could not open the parent where it is."""
        return bool(self.parent and not self.options.out) and all(one["already_fits"] for one in self.document["files"])


def foresee(options: FitOptions) -> Foreseen:
    """It refuses all that the header rules out, and downloads no weights."""
    if options.proof_corpus:
        read_proof_corpus(Path(options.proof_corpus))
    file, download = open_header(options.model)
    others = [options.reference, *cast(tuple[str | Path, ...], options.rival)]
    download += sum(open_header(other)[1] for other in others if other)
    options = settled(options, file)
    mmproj = open_header(options.mmproj)[0] if options.mmproj else None
    with np.errstate(all="ignore"):  # RoPE's factors read as zeros too, until they are downloaded
        network = Network(file, open_device(options, prefer_torch=True).with_activations(FASTEST))
    options, sizes, presets = checked_sizes(network, options, {}, mmproj)
    goals = goals_of(output_paths(options, output_of(options, file)), options, sizes)
    files = [_file(network, sizes, options, goal, presets) for goal in goals]
    ctx, gradients = window_length([network], options.ctx), options.gradients and has_gradients()
    file_sizes, speeds = [one["bytes"] for one in files], speeds_of(network, ctx)
    compared: dict[str, int] = {}
    if options.presets and ggml.is_available():
        made = [(one["goal"], one["bytes"]) for one in files]
        compared = compared_presets(options, presets, file.size, made, is_alone=len(files) == 1)
    # A rival takes one pass, as does the preset that costs next to nothing to encode.
    peers = [*compared, *("Q8_0" for _ in cast(tuple[object, ...], options.rival))]

    memory, rounds = memory_for(network, options.memory), 1 if goals[0].limit else _ROUNDS_UNDER_THE_BAR
    caches = CacheTrials(
        len(cache_types(network.anatomy, options)),
        sum(one["kv_type"] != UNROUNDED for one in files),
        length_for([network], ctx, options, memory),
    )

    def workload(effort: Effort) -> Workload:
        calibration, trained, held_out = _positions(options, effort, network.anatomy.experts)
        span = Needs(network, calibration, ctx, effort.follows_child, "folds" in options.levers).span_in(memory)
        return Workload(
            network,
            ctx,
            effort,
            calibration,
            trained,
            held_out,
            span,
            gradients,
            file_sizes,
            peers,
            rounds,
            speeds,
            caches,
        )

    workloads: dict[str, Workload] = {options.effort: workload(EFFORTS[options.effort])}
    for name, effort in EFFORTS.items():
        with suppress(SurgeryError):  # another effort may need more memory than there is
            workloads[name] = workload(effort)
    totals = {name: round(sum(one.seconds.values()), 3) for name, one in workloads.items()}
    stored_preset = max(compared.values(), default=0) if options.behaviour or options.task else 0
    document = Forecast(
        schema_version=FORECAST_VERSION,
        model=file.path.name,
        model_bytes=file.size,
        kv_ctx=options.kv_ctx,
        download_bytes=download,
        work_bytes=workloads[options.effort].work_bytes + stored_preset,
        device=network.ops.name,
        gradients=gradients,
        effort=options.effort,
        seconds=totals[options.effort],
        seconds_by_stage={stage: round(seconds, 3) for stage, seconds in workloads[options.effort].seconds.items()},
        seconds_by_effort=totals,
        files=files,
    )
    return Foreseen(document, options, file.path if file.path.is_file() else None, goals)


def _file(network: Network, sizes: Sizes, options: FitOptions, goal: Goal, presets: dict[str, int]) -> ForeseenFile:
    layout = sizes.layout(Structure())
    usual = layout.fixed + int(_BITS_UNDER_THE_BAR * sum(layout.weights.values()) / 8)
    own = parents_footprint(sizes, goal.limit) if goal.limit and not options.types else None
    found = own or likely_footprint(sizes, options, goal.limit or max(usual, sizes.least(Structure())))
    name = sizes.file.path.name if own else goal.out.name
    nearest = goal.record.get("name", "")
    if nearest not in presets:
        nearest = min(USUAL, key=lambda preset: ratio(presets[preset], found["bytes"]))
    return ForeseenFile(
        **found,
        name=name,
        goal=goal.record,
        already_fits=own is not None,
        nearest_preset={"name": nearest, "bytes": presets[nearest]},
        command=server_command(as_file(name), network.anatomy, options.kv, found),
    )


def _positions(options: FitOptions, effort: Effort, experts: int) -> tuple[int, int, int]:
    """To calibrate, to train and to prove on, by the size of the corpus, which is not read."""
    paths = [Path(path) for path in cast(tuple[str | Path, ...], options.corpus)]
    files = [file for path in paths for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()]
    tokens = sum(file.stat().st_size for file in files) // _BYTES_A_TOKEN if paths else _DEFAULT_CORPUS_TOKENS
    spare = max(tokens // 3, 2 * tokens // 3 - SELECT_POSITIONS, 1)
    used = amounts_of(effort, options.fit_positions, options.positions, experts, spare)
    if options.proof_corpus:  # half of each of its windows is scored
        available = Path(options.proof_corpus).stat().st_size // _BYTES_A_TOKEN
        return *used, min(2 * (options.positions or effort.held_out), available)
    return *used, options.positions or min(effort.held_out, tokens // 3)


def in_words(foreseen: Foreseen) -> Iterator[str]:
    document = foreseen.document
    for goal, file in zip(foreseen.goals, document["files"], strict=True):
        yield from _file_in_words(foreseen, goal, file)
    asked = {goal.record.get("name") for goal in foreseen.goals}
    if foreseen.options.ladder and (left_out := [name for name in USUAL if name not in asked]):
        yield (
            f"The ladder leaves out {', '.join(left_out)}: for this model each is out of reach, or nearly as large as "
            "another rung or the parent."
        )
    if foreseen.needs_no_fit:
        return
    download = f"{human_bytes(document['download_bytes'])} to download, " if document["download_bytes"] else ""
    others = ", ".join(
        f"{name} {human_duration(seconds)}"
        for name, seconds in document["seconds_by_effort"].items()
        if name != document["effort"]
    )
    others = f" At another --effort: {others}." if others else ""
    yield (
        f"It needs {download}{human_bytes(document['work_bytes'])} of disk for its work beside the files, and about "
        f"{human_duration(document['seconds'])} on this machine ({document['device']}).{others}"
    )
    if foreseen.options.behaviour or foreseen.options.task:
        yield "The probes of behaviour take more time, which is not counted in that."
    if foreseen.options.gradients and not document["gradients"]:
        yield (
            'With the torch extra (pip install ".[torch]") it would use gradients, which give a closer file: '
            "18% less KLD in a quick fit of SmolLM2-1.7B."
        )


def _file_in_words(foreseen: Foreseen, goal: Goal, file: ForeseenFile) -> Iterator[str]:
    memory = f"At a context of {foreseen.document['kv_ctx']:,} it runs in {memory_in_words(file)}."
    if file["already_fits"]:
        yield f"{file['name']} already fits as it is, at {human_bytes(file['bytes'])}. {memory}"
        if file["command"]:
            projector = Path(foreseen.options.mmproj) if foreseen.options.mmproj else None
            yield command_line(with_paths(file["command"], foreseen.parent or goal.out, projector))
        if not foreseen.needs_no_fit:
            yield f"{goal.out.name} will have its tensors as they are, and a proof."
        return
    preset, hedge = (
        file["nearest_preset"],
        "will take about" if goal.limit else "must clear the bar, which usually takes",
    )
    yield (
        f"{file['name']} {hedge} {human_bytes(file['bytes'])}, or {file['bits_per_weight']:.2f} bits a weight. The "
        f"nearest preset is {preset['name']}, at {human_bytes(preset['bytes'])}. {memory}"
    )
    if file["bits_per_weight"] < _FEWEST_USEFUL_BITS:
        yield "Below about two bits a weight a model loses so much that a smaller model will serve better."
