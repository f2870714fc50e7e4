"""The context and the cache for which `ablate fit` made a file, as its record in SURGERY.json has them."""

from dataclasses import dataclass

from surgery import provenance
from surgery.anatomy.kv import KV_TYPES
from surgery.model_file import ModelFile
from surgery.support.console import say, warn
from surgery.support.errors import SurgeryError


@dataclass(frozen=True)
class Slots:
    """The caches that a server keeps."""

    context: int = 4096
    kv_type: str = "f32"
    parallel: int = 4


def slots_for(file: ModelFile, longest: int, context: int | None, kv_type: str | None, parallel: int | None) -> Slots:
    """What is not given comes from the file's fit, if it has one. `longest` is the model's own context."""
    fitted = _fitted(file)
    usual = fitted or Slots()
    slots = Slots(context or min(usual.context, longest), kv_type or usual.kv_type, parallel or usual.parallel)
    taken = [] if context else [f"a context of {slots.context:,}"]
    if not kv_type:
        taken.append(f"its cache in {slots.kv_type}")
    if fitted and taken:
        say(f"{file.path.name} runs as it was fitted, with {' and '.join(taken)}.")
    return slots


def _fitted(file: ModelFile) -> Slots | None:
    try:
        records = provenance.records_beside(file.path)
    except (SurgeryError, OSError) as error:
        warn([f"no fit of {file.path.name} could be looked up. {error}"])
        return None
    if not any("fit" in record and _may_be_of(record, file) for record in records):
        return None  # so no other file is hashed
    record = provenance.find_record(file.path, file.sha256(show_progress=True))
    if not (record and "fit" in record and record["evidence"]):
        return None
    context = (record["evidence"]["protocol"] or {}).get("kv_ctx")
    kv_type, goal = record["fit"].get("kv_type"), record["fit"].get("goal")
    if not (context and kv_type in KV_TYPES and isinstance(goal, dict)):
        return None
    # A budget has room for one cache.
    return Slots(context, kv_type, 1 if goal.get("kind") in ("budget", "vram") else Slots.parallel)


def _may_be_of(record: provenance.Record, file: ModelFile) -> bool:
    return record["child"]["bytes"] == file.size or ("shards" in record and file.path.name in record["shards"]["names"])
