"""What a plan does, as the JSON that SURGERY.json keeps and `--json` prints."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from surgery.anatomy import Anatomy
from surgery.anatomy.cuts import Cut
from surgery.model_file.header import Field, TensorInfo
from surgery.plan import Plan
from surgery.plan.pieces import Constant, Content, Copy, Encoded, Piece
from surgery.provenance.documents import (
    KEYED_RECIPE_VERSION,
    FileName,
    FileRecord,
    PlanRecord,
    TensorRecord,
    make_recipe,
)
from surgery.provenance.runtimes import oldest_llama_cpp, runtimes
from surgery.writing.stream import constant_chunks


def make_record(
    plan: Plan,
    parent: FileName,
    child: FileName,
    encoding: Mapping[str, Any] | None,
    encoded: Mapping[str, str],
) -> PlanRecord:
    """`parent` and `child` hold each file's name and hash. Evidence and history are left for the caller to add.

    `encoded` has the SHA-256 of each repair and requantised tensor, by its name in the child. A dry run has none.
    """
    before = Anatomy.of(plan.parent)
    continued = {piece.source for piece in plan.pieces}
    removed = [tensor for name, tensor in plan.parent.tensors.items() if name not in continued]
    added = [piece for piece in plan.pieces if not piece.source]
    changed = [piece for piece in plan.pieces if piece.source and not isinstance(piece, Copy)]
    bytes_added = sum(piece.info.nbytes for piece in added)
    recipe = make_recipe(plan.edits, plan.form, parent, child, encoding)
    if plan.min_build:
        recipe["min_build"] = plan.min_build
    if plan.keys:
        recipe |= {"schema_version": KEYED_RECIPE_VERSION, "keys": plan.keys}
    record: PlanRecord = {
        "parent": _summary(parent, before, plan.parent.size, len(plan.parent.tensors)),
        "child": _summary(child, plan.child, plan.size, len(plan.pieces)),
        "recipe": recipe,
        "methods": [
            {"cut": str(cut), "method": method, "explanation": explanation} | _mixer(before, cut)
            for cut, (method, explanation) in plan.methods.items()
        ],
        "declaration": _declaration(plan),
        "block_origins": [list(pair) for pair in plan.origins] if len(plan.origins) < len(before.blocks) else None,
        "tensors_removed": [describe_tensor(tensor) for tensor in removed],
        "tensors_added": [_describe_piece(piece) | {"sha256": _sha256(piece, encoded)} for piece in added],
        "tensors_changed": [_describe_change(plan, piece, encoded) for piece in changed],
        "tensors_unchanged": len(plan.pieces) - len(added) - len(changed),
        "bytes_removed": max(plan.bytes_freed + bytes_added, 0),
        "bytes_added": bytes_added,
        "bytes_freed": plan.bytes_freed,
        "file_bytes_freed": plan.parent.size - plan.size,
        "kv_bytes_freed": plan.kv_bytes_freed,
        "kv": {
            "type": "f16",
            "context": plan.kv.context,
            "cache": plan.kv.cache,
            "parent_bytes": plan.kv.size(before.blocks),
            "child_bytes": plan.kv.size(plan.child.blocks),
        },
        "runtimes": runtimes(plan.child),
        "llama_cpp_build": oldest_llama_cpp(plan.child),
    }
    if before.state_bytes:
        record["state_bytes_freed"] = plan.state_bytes_freed
        record["state"] = {"parent_bytes": before.state_bytes, "child_bytes": plan.child.state_bytes}
    return record


def _mixer(anatomy: Anatomy, cut: object) -> dict[str, str]:
    kind = anatomy.mixer_of(cut) if isinstance(cut, Cut) else None
    return {"mixer": kind} if kind else {}


def describe_tensor(tensor: TensorInfo) -> TensorRecord:
    return {"name": tensor.name, "type": tensor.type.name, "shape": list(tensor.shape), "bytes": tensor.nbytes}


def json_value(field: Field) -> Any:
    """A key's value, with floats in their shortest spelling and any that JSON lacks as text."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        if not isinstance(value, float):
            return value
        short = str(np.float32(value)) if field.item_type.name == "FLOAT32" else repr(value)
        return float(short) if np.isfinite(value) else short

    return plain(field.value)


def _summary(file: FileName, anatomy: Anatomy, size: int, tensors: int) -> FileRecord:
    blocks = len(anatomy.blocks)
    return {**file, "bytes": size, "architecture": anatomy.architecture, "blocks": blocks, "tensors": tensors}


def _declaration(plan: Plan) -> dict[str, Any]:
    """The keys whose values are new. One that only moved from `llama.` to `deci.` is not."""
    prefix, old = f"{plan.child.architecture}.", plan.parent.fields
    return {
        key: json_value(field)
        for key, field in plan.fields.items()
        if field != old.get(f"{plan.parent.architecture}.{key.removeprefix(prefix)}" if key.startswith(prefix) else key)
    }


def _describe_piece(piece: Piece) -> TensorRecord:
    return describe_tensor(piece.info) | {"content": piece.content.value}


def _describe_change(plan: Plan, piece: Piece, encoded: Mapping[str, str]) -> TensorRecord:
    record, old = _describe_piece(piece), plan.parent.tensors[str(piece.source)].type
    if isinstance(piece, Encoded) or (piece.content is Content.ZEROS and old != piece.info.type):
        record["parent_type"] = old.name
    if piece.info.name in encoded:
        record["sha256"] = encoded[piece.info.name]
    return record


def _sha256(added: Piece, encoded: Mapping[str, str]) -> Any:
    if isinstance(added, Constant):
        return hashlib.sha256(b"".join(constant_chunks(added))).hexdigest()
    if isinstance(added, Encoded) and added.edit.packed is not None:
        return hashlib.sha256(added.edit.packed.tobytes()).hexdigest()
    return encoded.get(added.info.name)
