"""A model's anatomy, and what each cut would free, as JSON."""

from collections import Counter

from surgery.anatomy import Anatomy, BlockSpec
from surgery.anatomy.cuts import Cut
from surgery.anatomy.families import UNKNOWN
from surgery.anatomy.kv import KvCache
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.provenance.runtimes import runtimes
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError
from surgery.views.documents import BlockRow, Cost, Inspection, KvSizes


def inspect(model: ModelFile, form: str = "declared", kv_ctx: int = 4096) -> Inspection:
    """Works on any GGUF: what cannot be known of an unusual one is left empty, with the reason in `notes`."""
    counts, sizes = Counter[str](), Counter[str]()
    for tensor in model.tensors.values():
        counts[tensor.type.name] += 1
        sizes[tensor.type.name] += tensor.nbytes
    report: Inspection = {
        "schema_version": "gguf-surgery.inspect.v1",
        "name": model.path.name,
        "bytes": model.size,
        "shards": len(model.paths),
        "gguf_version": model.version,
        "alignment": model.alignment,
        "architecture": model.architecture,
        "keys": len(model.fields),
        "tensors": len(model.tensors),
        "types": [{"type": name, "tensors": counts[name], "bytes": size} for name, size in sizes.most_common()],
        "form": form,
        "shape": None,
        "kv": None,
        "absent": [],
        "blocks": [],
        "cuts": [],
        "runtimes": [],
        "notes": [],
    }
    try:
        anatomy = Anatomy.survey(model)
    except SurgeryError as error:
        return report | {"notes": [str(error)]}
    report["shape"] = {
        "blocks": sum(not block.is_prediction for block in anatomy.blocks),
        "prediction_blocks": sum(block.is_prediction for block in anatomy.blocks),
        "recurrent_blocks": sum(block.is_recurrent for block in anatomy.blocks),
        "state_bytes": anatomy.state_bytes,
        "width": anatomy.width,
        "vocabulary": anatomy.vocabulary_size,
        "context_length": anatomy.context_length,
        "experts": anatomy.experts,
        "experts_used": anatomy.experts_used,
        "expert_bytes": sum(t.nbytes for b in anatomy.expert_blocks for t in b.expert_tensors)
        // (anatomy.experts or 1),
    }
    if not model.tensors:
        return report | {"notes": ["The file holds no tensors, only keys such as a vocabulary."]}
    sound = not anatomy.faults and not anatomy.doubt
    return report | {
        "kv": {"type": "f16", "context": kv_ctx, **_kv(anatomy, kv_ctx)},
        "absent": [str(cut) for cut in anatomy.absent],
        "blocks": [_block(block, kv_ctx) for block in anatomy.blocks],
        "cuts": [_cost(model, cut, form, kv_ctx) for cut in anatomy.possible_cuts()] if sound else [],
        "runtimes": [] if anatomy.faults else runtimes(anatomy),
        "notes": _notes(anatomy),
    }


def _kv(part: Anatomy | BlockSpec, kv_ctx: int) -> KvSizes:
    return {"full_bytes": part.kv_bytes(kv_ctx, "full"), "window_bytes": part.kv_bytes(kv_ctx, "window")}


def _block(block: BlockSpec, kv_ctx: int) -> BlockRow:
    return {
        "index": block.index,
        "kind": _kind(block),
        "mixer": block.mixer,
        "heads": block.heads,
        "kv_heads": block.kv_heads,
        "head_size": block.head_size,
        "window": block.window,
        "kv_donor": block.kv_donor,
        "mlp_width": block.mlp_width,
        "experts": block.has_experts,
        "expert_width": block.expert_width if block.has_experts else 0,
        "latent": block.keys_only and block.owns_kv,
        "types": sorted({tensor.type.name for tensor in block.tensors.values() if len(tensor.shape) > 1}),
        "bytes": sum(tensor.nbytes for tensor in block.tensors.values()),
        "kv": _kv(block, kv_ctx),
        "state_bytes": block.state_bytes,
    }


def _kind(block: BlockSpec) -> str:
    if block.is_prediction:
        return "prediction"
    if block.is_recurrent:
        return "recurrent"
    if not block.has_attention:
        return "empty" if block.is_empty else "no attention"
    return "linear" if block.is_linear else "sliding" if block.window else "global"


def _cost(model: ModelFile, cut: Cut, form: str, kv_ctx: int) -> Cost:
    try:
        planned = plan(model, [cut], form, kv=KvCache(kv_ctx))
    except SurgeryError as error:
        return Cost(
            cut=str(cut),
            method=None,
            bytes_freed=None,
            kv_bytes_freed=None,
            kv_window_bytes_freed=None,
            state_bytes_freed=None,
            refusal=str(error),
        )
    return {
        "cut": str(cut),
        "method": planned.methods[cut][0],
        "bytes_freed": planned.bytes_freed,
        "kv_bytes_freed": planned.kv_bytes_freed,
        "kv_window_bytes_freed": planned.kv_freed(KvCache(kv_ctx, "window")),
        "state_bytes_freed": planned.state_bytes_freed,
        "refusal": None,
    }


def _notes(anatomy: Anatomy) -> list[str]:
    notes = [f"The file is not a whole model: {fault}." for fault in anatomy.faults[:5]]
    if len(anatomy.faults) > 5:
        notes.append(f"It has {len(anatomy.faults) - 5} more such faults.")
    if heads := [tensor for block in anatomy.blocks if block.is_prediction for tensor in block.tensors.values()]:
        size = human_bytes(sum(tensor.nbytes for tensor in heads))
        notes.append(f"No logit uses multi-token prediction: `surgery remove --drop-prediction` frees {size}.")
    if anatomy.doubt:
        notes.append(f"It cannot be cut: {anatomy.doubt}.")
    if anatomy.family is UNKNOWN:
        notes.append(
            f"The architecture {anatomy.architecture} is not one that is known here, so its KV figures are estimates "
            "from the head counts: windows, compressed caches and recurrent state are not counted."
        )
    return notes
