"""Encodes each plan's tensors, and writes its file and its record."""

from collections.abc import Iterable

from ablation.fit.choosing import Chosen
from ablation.fit.describing import choice_of, plan_of
from ablation.fit.encodings import EncodingCache
from ablation.fit.inputs import FitInputs
from ablation.fit.replay import describe_encoding
from ablation.study import describe_model
from surgery.provenance.evidence import Grounds
from surgery.provenance.removal import Provenance, write
from surgery.provenance.results import Row, Savings
from surgery.support.errors import SurgeryError


def encode(inputs: FitInputs, plans: Iterable[Chosen], encodings: EncodingCache) -> None:
    for chosen in plans:
        _write(inputs, chosen, encodings)


def _write(inputs: FitInputs, chosen: Chosen, encodings: EncodingCache) -> None:
    out, types = chosen.goal.out, chosen.candidate.types
    if chosen.row["kld"] is None:
        raise SurgeryError(f"the best plan for {out.name} does not run: {chosen.row['failure']}. Ask for more bytes.")
    # A file that needs no change is still written, so that every goal has one, with its record.
    smallest = min(types, key=lambda name: encodings.tensors[name].nbytes)
    planned = plan_of(inputs, chosen, encodings.edits(types) or [encodings.as_stored(smallest)])
    choice = choice_of(inputs, chosen, planned)
    freed = Savings(bytes_freed=planned.bytes_freed, kv_bytes_freed=planned.kv_bytes_freed)
    row: Row = {"cut": "fit", **chosen.row, **freed}
    evidence = Grounds.of_choice(describe_model(inputs.parent), inputs.conditions(), row)
    encoding = describe_encoding(inputs.study, inputs.text.calibration, encodings)
    write(planned, out, Provenance(inputs.source, evidence, encoding, choice), sync=True, show_progress=True)
