"""All that a fit starts from, once it has been checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path

from ablation.documents.fit import ChoiceOptions, GoalRecord
from ablation.fit import shortfall
from ablation.fit.credits import credit_keys
from ablation.fit.fold_sites import FoldSites, fold_sites
from ablation.fit.machine import read_machine, with_budget_of
from ablation.fit.menus import menus_of
from ablation.fit.options import FitOptions, budget_of
from ablation.fit.outputs import output_of, output_paths, results_folder
from ablation.fit.parent import check_is_stock, is_requantised, largest_weights, original_of
from ablation.fit.presets import can_be_made, preset_sizes
from ablation.fit.proof_text import ProofText, cut_proof_corpus
from ablation.fit.resources import memory_for
from ablation.fit.rivals import RivalFile, open_rivals
from ablation.fit.rooms import most_bytes
from ablation.fit.rungs import with_sizes
from ablation.fit.sizes import Allowance, Limit, Sizes, Structure
from ablation.fit.structures import smallest_structure
from ablation.fit.text import FIT_POSITIONS, FitText, default_corpus, split_for_fit
from ablation.probes.recall import probe_length
from ablation.probes.task import Task
from ablation.settings import Credits
from ablation.study import Study
from ablation.study.split import Split
from ablation.study.wording import describe_conditions
from engine.network import Network
from engine.options import FASTEST, LLAMA_CPP
from surgery import provenance
from surgery.anatomy import Anatomy
from surgery.anatomy.projector import Projector, check_belongs
from surgery.model_file import ModelFile
from surgery.provenance.envelope import sidecar_path
from surgery.provenance.results import Conditions
from surgery.sources.locate import locate, source_of
from surgery.support.atomic import check_results
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError


@dataclass(frozen=True)
class Goal:
    record: GoalRecord
    out: Path
    limit: Limit | None  # None under the bar
    most_bytes: int | None  # likewise; no file for this goal is larger
    label: str | None = field(default=None, compare=False)  # once its file has been planned


@dataclass(frozen=True)
class FitInputs:
    study: Study  # it rounds as llama.cpp does, since that is where the files will run
    parent: Network  # on the fast path and unrounded, for calibrating and pricing
    source: str | None  # where the parent is published
    largest_weights: Mapping[str, float]
    stands_in_for_original: bool  # the parent is quantised, and there is no reference
    text: FitText
    sizes: Sizes  # with the types that may be tried, before calibration bars any
    preset_sizes: Mapping[str, int]  # of those that llama-quantize could make
    options: FitOptions
    goals: Sequence[Goal]  # the smallest first
    folder: Path
    memory: int
    mmproj: ModelFile | None = None
    proof: ProofText | None = None  # its windows are then `text.held_out`
    rivals: Sequence[RivalFile] = ()
    task: Task | None = None

    @cached_property
    def fold_sites(self) -> FoldSites:
        return fold_sites(self.parent) if "folds" in self.options.levers else {}

    @property
    def proof_study(self) -> Study:
        return self.study.with_text(self.proof.text) if self.proof else self.study

    @property
    def choice_options(self) -> ChoiceOptions:
        options, reference = self.options, self.study.reference
        chosen: ChoiceOptions = {
            "types": [*options.types],
            "levers": options.levers,
            "reference": reference.file.sha256(show_progress=True) if reference else None,
            "recall_ctx": options.recall_ctx,
            "effort": options.effort,
        }
        if not options.gradients:
            chosen["gradients"] = False
        if credits := {one.name: given for one in fields(Credits) if (given := getattr(options, one.name))}:
            chosen["credits"] = credits
        if self.mmproj:
            chosen["mmproj"] = self.mmproj.sha256(show_progress=True)
        return chosen

    def conditions(self, *, trained: bool = False) -> Conditions:
        study, text = self.study, self.text
        conditions = describe_conditions(study.text, text.select, study.bar, [study.network.ops.describe()])
        conditions["corpus"]["fingerprint"] += text.calibration.fingerprint()
        if trained:
            conditions["corpus"]["fingerprint"] += text.training.fingerprint()
        conditions["protocol"] |= {
            "fit_positions": text.calibration.positions,
            "held_out_positions": text.held_out.windows.scored_positions,
            "kv_ctx": self.options.kv_ctx,
            "kv_cache": self.options.kv_cache,
        }
        return conditions


def settled(options: FitOptions, file: ModelFile) -> FitOptions:
    """With the model's context, and the machine's memory for `--budget auto`, which leaves a note in the cache."""
    if options.kv_ctx > (context := Anatomy.of(file).context_length):
        say(f"{file.path.name} has a context of {context:,} tokens, so that is counted, not {options.kv_ctx:,}.")
        options = replace(options, kv_ctx=context)
    return with_budget_of(read_machine(), options, output_of(options, file)) if options.reads_machine else options


def checked_sizes(
    parent: Network, options: FitOptions, largest: Mapping[str, float], mmproj: ModelFile | None
) -> tuple[FitOptions, Sizes, dict[str, int]]:
    """The options with all their sizes in bytes; and the presets' sizes. It refuses a goal that is out of reach."""
    name = parent.file.path.name
    projector = Projector.of(mmproj) if mmproj else None
    if mmproj:
        check_belongs(mmproj, name, parent.anatomy.width)
    keys = credit_keys(parent.file, source_of(options.model), options)
    sizes = Sizes(parent.file, options.kv, menus_of(parent, options, largest, {}).by_tensor, projector, keys)
    _check_types(sizes, options, name)
    check_is_stock(name, sizes.layout(Structure()).child)
    presets = preset_sizes(parent.file)
    options = with_sizes(options, sizes, presets)
    check_reachable(sizes, options, parent)
    return options, sizes, {name: size for name, size in presets.items() if can_be_made(parent.anatomy, name, largest)}


def check_inputs(options: FitOptions) -> FitInputs:
    """It writes no result."""
    mmproj = ModelFile.open(locate(options.mmproj)) if options.mmproj else None
    study = Study(options.model, options.reference, options, default_corpus, prefer_torch=True)
    file = study.network.file
    parent, options = Network(file, study.network.ops.with_activations(FASTEST)), settled(options, file)
    probe_length(study.networks, study.ctx, options.recall_ctx)  # refuses one that is too long
    task = Task(Path(options.task), study.tokenizer, study.networks) if options.task else None
    text, out = split_for_fit(study, options), output_of(options, file)
    proof = cut_proof_corpus(Path(options.proof_corpus), study, options, text) if options.proof_corpus else None
    text = replace(text, held_out=proof.held_out) if proof else text
    provenance.records_beside(file.path)  # each child's record will need them
    largest = largest_weights(parent)
    options, sizes, presets = checked_sizes(parent, options, largest, mmproj)
    folder, outputs = results_folder(options, out), output_paths(options, out)
    if folder.resolve() in (path.resolve() for path in outputs):
        raise SurgeryError(f"{folder} is given as both a model to write and the fit's folder. Change one.")
    if folder.exists() and not folder.is_dir():
        raise SurgeryError(f"{folder} is a file. The results need a folder.")
    check_results(*map(sidecar_path, outputs), folder / "fit.json", folder / "report.html")
    goals = goals_of(outputs, options, sizes)
    rivals = open_rivals(options, study, text.held_out.windows)
    stands_in = not study.reference and is_requantised(parent)
    cautions = _cautions(parent, text, stands_in)
    warn(cautions)
    study.warnings += cautions
    memory = memory_for(parent, options.memory)
    rounding = study.with_activations(LLAMA_CPP)
    source = source_of(options.model)
    return FitInputs(
        rounding,
        parent,
        source,
        largest,
        stands_in,
        text,
        sizes,
        presets,
        options,
        goals,
        folder,
        memory,
        mmproj,
        proof,
        rivals,
        task,
    )


def goals_of(outputs: Sequence[Path], options: FitOptions, sizes: Sizes) -> list[Goal]:
    def goal(record: GoalRecord, out: Path) -> Goal:
        if budget := budget_of(record):
            return Goal(record, out, Allowance(budget, options.max_kld), most_bytes(sizes, budget))
        return Goal(record, out, record["bytes"], record["bytes"])

    return list(map(goal, options.goals, outputs))


def _check_types(sizes: Sizes, options: FitOptions, name: str) -> None:
    if not sizes.menus:
        raise SurgeryError(f"{name} has no matrix that could be given a type.")
    if options.types and not any(set(menu) & set(options.types) for menu in sizes.menus.values()):
        raise SurgeryError(
            f"no matrix of {name} has rows that {', '.join(options.types)} can hold. K and most IQ types need a "
            "multiple of 256 weights in a row; add a type such as Q4_0 to --types."
        )


def check_reachable(sizes: Sizes, options: FitOptions, parent: Network, proviso: str = "") -> None:
    """`proviso` says what has narrowed the menus."""
    smallest = smallest_structure(parent.anatomy, options)
    for goal in options.goals:
        if budget := budget_of(goal):
            problem = shortfall.of_budget(sizes, smallest, budget)
        else:
            problem = shortfall.of_size(sizes, smallest, goal["bytes"]) if goal["bytes"] else None
        if problem:
            context = shortfall.longest_context(sizes, smallest, budget) if budget else None
            ways = _ways_out(options, context, has_experts=bool(parent.anatomy.experts))
            named = f"to {goal['name']}, " if "name" in goal else ""
            raise SurgeryError(f"{parent.file.path.name} cannot be fitted {proviso}{named}{problem} {ways}")


def _ways_out(options: FitOptions, context: int | None, *, has_experts: bool) -> str:
    ways = ["Ask for more"]
    if context:
        ways.append(f"lower --kv-ctx to {context}")
    if options.types or options.without:
        ways.append("allow more types or levers")
    if has_experts and "experts" not in options.levers:
        ways.append("let experts go by --with experts")
    return f"{', '.join(ways)}, or take a smaller model."


def _cautions(parent: Network, text: Split, stands_in: bool) -> list[str]:
    cautions = []
    if stands_in:
        cautions.append(
            f"{parent.file.path.name} is already quantised, and its own errors come on top of the KLD from it, so no "
            f"file can pass. Download {original_of(parent.file)}, and fit that, or name it with --reference."
        )
    if text.held_out.why_not:
        cautions.append(f"the proof is not held out, since for the parent {text.held_out.why_not}.")
    if text.calibration.positions < FIT_POSITIONS // 4:
        cautions.append(
            f"{text.calibration.positions:,} positions are few to calibrate on, and {FIT_POSITIONS:,} would give a "
            "closer file. Give more text with --corpus, or raise --fit-positions."
        )
    return cautions
