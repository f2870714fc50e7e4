"""The file that a choice becomes: its header and its tensors' places, and what its record says of it."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import cast

from ablation.documents.fit import Choice, MemoryRecord
from ablation.fit.choosing import Chosen
from ablation.fit.inputs import FitInputs
from ablation.fit.menus import bits
from surgery.plan import Plan, plan
from surgery.plan.edits import Requantise


def plan_of(inputs: FitInputs, chosen: Chosen, requantised: Iterable[Requantise]) -> Plan:
    """The edits need have no bytes."""
    candidate, name = chosen.candidate, chosen.goal.out.name
    planned = plan(inputs.parent.file, [*candidate.structure.edits, *requantised], "stock", kv=inputs.options.kv)
    assert planned.size == candidate.bytes, f"{name} was priced at {candidate.bytes} bytes, not {planned.size}"
    return planned


def choice_of(inputs: FitInputs, chosen: Chosen, planned: Plan) -> Choice:
    structure, types, limit = chosen.candidate.structure, chosen.candidate.types, chosen.goal.limit
    weights = chosen.sizes.layout(structure).weights
    settings, memory = chosen.sizes.settings(structure, limit), chosen.sizes.memory(structure, limit, planned.size)
    return Choice(
        goal=chosen.goal.record,
        options=inputs.choice_options,
        bytes=planned.size,
        bits_per_weight=sum(bits(types[name]) * count for name, count in weights.items()) / sum(weights.values()),
        kv_type=structure.kv_type,
        cache_bytes=memory.cache + memory.state,
        memory=cast(MemoryRecord, asdict(memory) | {"margin": memory.margin}),
        server={"micro_batch": settings.micro_batch, "checkpoints": settings.checkpoints},
        experts_kept=planned.child.experts if structure.slices else None,
        cuts=[str(cut) for cut in planned.cuts],
        repaired=list(planned.repaired),
        levers=chosen.levers,
        race=chosen.race,
        warnings=chosen.warnings,
    )
