"""The file that a choice becomes: its header and its tensors' places, and what its record says of it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ablation.documents.fit import Choice
from ablation.fit.choosing import Chosen
from ablation.fit.footprints import footprint
from ablation.fit.inputs import FitInputs
from ablation.fit.labels import Unlabelled, file_type_number, labels_for
from ablation.fit.presets import preset_sizes
from surgery.plan import Plan, plan
from surgery.plan.edits import Requantise


def labelled(inputs: FitInputs, plans: Sequence[Chosen], taken: Collection[str]) -> list[Chosen]:
    """`taken` are the labels of the ladder's finished files."""
    files = [
        Unlabelled(one.goal.record.get("name"), one.candidate.bytes, one.candidate.types.values()) for one in plans
    ]
    labels = labels_for(files, preset_sizes(inputs.parent.file), taken)
    return [replace(one, goal=replace(one.goal, label=label)) for one, label in zip(plans, labels, strict=True)]


def plan_of(inputs: FitInputs, chosen: Chosen, requantised: Iterable[Requantise]) -> Plan:
    """The edits need have no bytes."""
    candidate, name, keys = chosen.candidate, chosen.goal.out.name, dict(inputs.sizes.keys)
    if chosen.goal.label:  # the key is priced already, since every requantised file has it
        keys["general.file_type"] = file_type_number(chosen.goal.label)
    edits = [*candidate.structure.edits, *requantised]
    planned = plan(inputs.parent.file, edits, "stock", kv=inputs.options.kv, keys=keys)
    assert planned.size == candidate.bytes, f"{name} was priced at {candidate.bytes} bytes, not {planned.size}"
    return planned


def choice_of(inputs: FitInputs, chosen: Chosen, planned: Plan) -> Choice:
    structure = chosen.candidate.structure
    choice = Choice(
        goal=chosen.goal.record,
        options=inputs.choice_options,
        **footprint(chosen.sizes, structure, chosen.goal.limit, chosen.candidate.types),
        experts_kept=planned.child.experts if structure.slices else None,
        cuts=[str(cut) for cut in planned.cuts],
        repaired=list(planned.repaired),
        levers=chosen.levers,
        race=chosen.race,
        warnings=chosen.warnings,
    )
    if chosen.goal.label:
        choice["label"] = chosen.goal.label
    return choice
