"""The file that a choice becomes: its header and its tensors' places, and what its record says of it."""

from collections.abc import Iterable

from ablation.documents.fit import Choice
from ablation.fit.choosing import Chosen
from ablation.fit.footprints import footprint
from ablation.fit.inputs import FitInputs
from surgery.plan import Plan, plan
from surgery.plan.edits import Requantise


def plan_of(inputs: FitInputs, chosen: Chosen, requantised: Iterable[Requantise]) -> Plan:
    """The edits need have no bytes."""
    candidate, name = chosen.candidate, chosen.goal.out.name
    planned = plan(inputs.parent.file, [*candidate.structure.edits, *requantised], "stock", kv=inputs.options.kv)
    assert planned.size == candidate.bytes, f"{name} was priced at {candidate.bytes} bytes, not {planned.size}"
    return planned


def choice_of(inputs: FitInputs, chosen: Chosen, planned: Plan) -> Choice:
    structure = chosen.candidate.structure
    return Choice(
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
