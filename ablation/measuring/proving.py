"""The file that a search or a fit writes: whether an earlier run has written it, and its proof."""

from pathlib import Path

from ablation.measuring.envelopes import store_measurement
from ablation.measuring.scoring import NOTHING_SHARED, Probes, Shared, measure
from ablation.study import Study
from ablation.study.caches import UNROUNDED
from ablation.study.exposure import HeldOut
from surgery import provenance
from surgery.model_file import ModelFile
from surgery.provenance.removal import check_output
from surgery.provenance.results import Measurement
from surgery.support.atomic import discard_abandoned
from surgery.support.errors import SurgeryError


def written_record(parent: ModelFile, out: Path, room: int) -> provenance.Record | None:
    """The record of `out`, if it was made from this parent on evidence. Otherwise it must be free, with that room."""
    if out.is_file() and any(record["child"]["name"] == out.name for record in provenance.records_beside(out)):
        with ModelFile.open(out) as file:
            record = provenance.find_record(out, file.sha256(show_progress=True))
        if record and record["evidence"] and record["parent"]["sha256"] == parent.sha256(show_progress=True):
            return record
    discard_abandoned(out)  # or the space that it takes would count against its own successor
    check_output(parent, out, room)
    return None


def taken(out: Path, command: str) -> SurgeryError:
    return SurgeryError(
        f"{out} already exists, from a {command} with other options or from another command. Delete it or choose "
        "another output."
    )


def prove_child(
    study: Study,
    out: Path,
    sha256: str,
    held_out: HeldOut,
    probes: Probes,
    folder: Path,
    kv_type: str = UNROUNDED,
    *,
    stands_in_for_original: bool = False,
    shared: Shared = NOTHING_SHARED,
) -> Measurement:
    """Measure it once, and store that in its envelope and its record. The work is kept under `folder`."""
    proof = study.of_child(out)
    if proof.network.file.sha256(show_progress=True) != sha256:
        raise SurgeryError(f"{out} changed after it was written. Delete it, and run the same command again.")
    place = folder / "proofs" / sha256[:16]
    measurement = measure(
        proof, held_out, probes, place, kv_type, stands_in_for_original=stands_in_for_original, shared=shared
    )
    store_measurement(proof, measurement)
    return measurement
