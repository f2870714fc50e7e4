"""Encodes each plan's tensors, and writes its file and its record."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import cast

from ablation.documents.fit import Choice, MemoryRecord
from ablation.fit.choosing import Chosen
from ablation.fit.encodings import EncodingCache
from ablation.fit.inputs import FitInputs
from ablation.fit.menus import bits
from ablation.fit.replay import describe_encoding
from ablation.study import describe_model
from surgery.plan import plan
from surgery.provenance.evidence import Grounds
from surgery.provenance.removal import Provenance, write
from surgery.provenance.results import Row, Savings
from surgery.support.errors import SurgeryError


def encode(inputs: FitInputs, plans: Iterable[Chosen], encodings: EncodingCache) -> None:
    for chosen in plans:
        _write(inputs, chosen, encodings)


def _write(inputs: FitInputs, chosen: Chosen, encodings: EncodingCache) -> None:
    parent, out, candidate = inputs.parent.file, chosen.goal.out, chosen.candidate
    structure, types = candidate.structure, candidate.types
    if chosen.row["kld"] is None:
        raise SurgeryError(f"the best plan for {out.name} does not run: {chosen.row['failure']}. Ask for more bytes.")
    # A file that needs no change is still written, so that every goal has one, with its record.
    smallest = min(types, key=lambda name: encodings.tensors[name].nbytes)
    edits = [*structure.edits, *(encodings.edits(types) or [encodings.as_stored(smallest)])]
    planned, layout = plan(parent, edits, "stock", kv=inputs.options.kv), inputs.sizes.layout(structure)
    assert planned.size == candidate.bytes, f"{out.name} was priced at {candidate.bytes} bytes, not {planned.size}"
    all_bits = sum(bits(types[name]) * count for name, count in layout.weights.items())
    choice = Choice(
        goal=chosen.goal.record,
        options=inputs.choice_options,
        bytes=planned.size,
        bits_per_weight=all_bits / sum(layout.weights.values()),
        kv_type=structure.kv_type,
        cache_bytes=chosen.memory.cache + chosen.memory.state,
        memory=cast(MemoryRecord, asdict(chosen.memory) | {"margin": chosen.memory.margin}),
        server={"micro_batch": chosen.settings.micro_batch, "checkpoints": chosen.settings.checkpoints},
        experts_kept=planned.child.experts if structure.slices else None,
        cuts=[str(cut) for cut in planned.cuts],
        repaired=list(planned.repaired),
        levers=chosen.levers,
        race=chosen.race,
        warnings=chosen.warnings,
    )
    freed = Savings(bytes_freed=planned.bytes_freed, kv_bytes_freed=planned.kv_bytes_freed)
    row: Row = {"cut": "fit", **chosen.row, **freed}
    evidence = Grounds.of_choice(describe_model(inputs.parent), inputs.conditions(), row)
    encoding = describe_encoding(inputs.study, inputs.text.calibration, encodings)
    write(planned, out, Provenance(inputs.source, evidence, encoding, choice), sync=True, show_progress=True)
