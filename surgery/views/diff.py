"""What differs between two GGUF files of any architecture: keys, and tensors' names, types, shapes and bytes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np

from surgery.anatomy.roles import is_per_expert, split_name
from surgery.model_file import SPLIT_KEYS, ModelFile
from surgery.model_file.header import Field
from surgery.provenance.record import json_value
from surgery.support.hashing import CHUNK_BYTES, Advance
from surgery.views.documents import Diff, Items, KeyChange, TensorChange, Value

MAX_SHOWN_ITEMS = 256
MAX_SHOWN_BYTES = 4096
LIKENESS_BYTES = 1024


def diff(a: ModelFile, b: ModelFile, *, compare_bytes: bool = True, advance: Advance = lambda _: None) -> Diff:
    """The differences as JSON. One that repeats across blocks is listed once, with its `blocks`.

    A `moved` tensor of `b` has the bytes that `a` holds `shift` blocks further on.
    `advance` is told of the bytes of `a`'s tensors, as they are dealt with.
    """
    groups: dict[tuple[Any, ...], list[tuple[int | None, str]]] = defaultdict(list)
    kept = _kept_experts(a, b) if compare_bytes else {}
    same, moves = 0, _Moves(a, a.tensors if compare_bytes else ())
    for name in dict.fromkeys((*a.tensors, *b.tensors)):
        change = _tensor_change(a, b, name, compare_bytes)
        if name in kept:
            change = ("sliced", str(a.tensors[name].shape[0]), str(b.tensors[name].shape[0]))
        elif change and name in b.tensors and (shift := moves.shift(b, name)):
            change = ("moved", shift, None)
        advance(a.tensors[name].nbytes if name in a.tensors else 0)
        if change is None:
            same += 1
            continue
        block, pattern = _folded(name)
        groups[change[0], pattern, *change[1:]].append((block, name))
    order = ("only_in_a", "only_in_b", "moved", "sliced", "shape", "type", "bytes")
    tensors = []
    for (kind, pattern, in_a, in_b), members in sorted(groups.items(), key=lambda item: order.index(item[0][0])):
        blocks = sorted(block for block, _ in members if block is not None)
        group = TensorChange(change=kind, name=pattern, blocks=blocks, tensors=[name for _, name in members])
        tensors.append(group | {"shift": in_a} if kind == "moved" else group | {"a": in_a, "b": in_b})
    keys = list(_key_changes(a, b))
    # Where the experts have a new type, the router's rows still say which of them stayed.
    witnesses = {_folded(name)[0]: name for name in kept if name.endswith((".ffn_down_exps.weight", "_inp.weight"))}
    document: Diff = {
        "schema_version": "gguf-surgery.diff.v1",
        "a": {"name": a.path.name, "bytes": a.size, "tensors": len(a.tensors)},
        "b": {"name": b.path.name, "bytes": b.size, "tensors": len(b.tensors)},
        "bytes_compared": compare_bytes,
        "same": not keys and not tensors,
        "same_tensors": same,
        "keys": keys,
        "tensors": tensors,
        "experts_lost": [
            {"block": block, "experts": sorted(set(range(a.tensors[name].shape[0])) - set(kept[name]))}
            for block, name in witnesses.items()
            if block is not None
        ],
    }
    a.check_unwritten()
    b.check_unwritten()
    return document


def ranges(numbers: Iterable[int]) -> str:
    """Sorted numbers as `0-3, 7, 9-10`."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _folded(name: str) -> tuple[int | None, str]:
    """A tensor's block, and its name with N for the block. A vision tower's `v.blk.3.` folds as well."""
    tower, blk, rest = name.partition("blk.")
    parts = split_name(blk + rest)
    return (parts[0], f"{tower}blk.N.{parts[1]}") if parts else (None, name)


def _tensor_change(a: ModelFile, b: ModelFile, name: str, compare_bytes: bool) -> tuple[str, Any, Any] | None:
    if name not in b.tensors:
        return "only_in_a", None, None
    if name not in a.tensors:
        return "only_in_b", None, None
    first, second = a.tensors[name], b.tensors[name]
    if first.shape != second.shape:
        return "shape", f"{first.type.name} {list(first.shape)}", f"{second.type.name} {list(second.shape)}"
    if first.type != second.type:
        return "type", first.type.name, second.type.name
    return ("bytes", None, None) if compare_bytes and not _same_bytes(a, name, b, name) else None


def _kept_experts(a: ModelFile, b: ModelFile) -> dict[str, list[int]]:
    """The tensors of `b` that hold only some of `a`'s experts, unchanged and the same ones throughout a block."""
    blocks: dict[int, list[str]] = defaultdict(list)
    for name, tensor in b.tensors.items():
        parts, old = split_name(name), a.tensors.get(name)
        is_shorter = old and old.type == tensor.type and old.shape[1:] == tensor.shape[1:] and old.shape > tensor.shape
        if parts and is_per_expert(parts[1]) and is_shorter and tensor.nbytes:
            blocks[parts[0]].append(name)
    kept: dict[str, list[int]] = {}
    for names in blocks.values():
        candidates = iter(enumerate(_expert_digests(a, names)))  # each search goes on where the last one ended
        found = [next((i for i, old in candidates if old == new), -1) for new in _expert_digests(b, names)]
        kept |= dict.fromkeys(names, found) if -1 not in found else {}
    return kept


def _expert_digests(model: ModelFile, names: list[str]) -> Iterator[tuple[bytes, ...]]:
    tensors = (model.tensors[name] for name in names)
    for shares in zip(*(_chunks(model, t.name, t.nbytes // t.shape[0] or 1) for t in tensors), strict=False):
        yield tuple(hashlib.sha256(share).digest() for share in shares)


class _Moves:
    """Finds a tensor of the second model under another block's number in the first, as after a renumbering."""

    def __init__(self, model: ModelFile, names: Iterable[str]) -> None:
        self.model = model
        self.blocks: dict[tuple[Any, ...], list[tuple[int, str]]] = defaultdict(list)
        for name in names:
            if (block := _folded(name)[0]) is not None:
                self.blocks[self._likeness(model, name)].append((block, name))

    def shift(self, other: ModelFile, name: str) -> int | None:
        """How many blocks further on the same bytes are, if exactly one tensor could be theirs."""
        block = _folded(name)[0]
        found = self.blocks.get(self._likeness(other, name), []) if self.blocks and block is not None else []
        if block is None or len(found) != 1 or found[0][1] == name:
            return None
        return found[0][0] - block if _same_bytes(self.model, found[0][1], other, name) else None

    @staticmethod
    def _likeness(model: ModelFile, name: str) -> tuple[Any, ...]:
        tensor = model.tensors[name]
        return _folded(name)[1], tensor.type, tensor.shape, next(_chunks(model, name, LIKENESS_BYTES), b"")


def _same_bytes(a: ModelFile, name_in_a: str, b: ModelFile, name_in_b: str) -> bool:
    return all(x == y for x, y in zip(_chunks(a, name_in_a), _chunks(b, name_in_b), strict=True))


def _chunks(model: ModelFile, name: str, step: int = CHUNK_BYTES) -> Iterator[bytes]:
    shard, offset = model.place(name)
    size = model.tensors[name].nbytes
    with model.paths[shard].open("rb") as file:
        file.seek(offset)
        for at in range(0, size, step):
            yield file.read(min(step, size - at))


def _key_changes(a: ModelFile, b: ModelFile) -> Iterator[KeyChange]:
    # A relabelled architecture renames every key under it; those are matched up, so that only real changes show.
    old, new = f"{a.architecture}.", f"{b.architecture}."
    partners = {key: key for key in a.fields if key in b}
    for key in a.fields:
        if key not in b and key.startswith(old) and (renamed := new + key.removeprefix(old)) in b and renamed not in a:
            partners[key] = renamed
    matched = set(partners.values())
    for key in (*a.fields, *(key for key in b.fields if key not in matched)):
        first, second = a.fields.get(key), b.fields.get(partners.get(key, key))
        if first != second and key not in SPLIT_KEYS:
            change = "only_in_a" if not second else "only_in_b" if not first else _value_change(first, second)
            yield {
                "key": key,
                "change": change,
                "a": _shown(first),
                "b": _shown(second),
                "items": _items(first, second),
            }


def _value_change(first: Field, second: Field) -> str:
    return "type" if first.type_name != second.type_name and first.value == second.value else "value"


def _shown(field: Field | None) -> Value | None:
    if field is None:
        return None
    small = (field.count or 0) <= MAX_SHOWN_ITEMS and len(field.raw) <= MAX_SHOWN_BYTES
    return {"type": field.type_name, "value": json_value(field) if small else None}


def _items(first: Field | None, second: Field | None) -> Items | None:
    """Where two arrays of one length differ. A single number counts as repeated, as per-block keys do."""
    if not first or not second or len(counts := {first.count, second.count} - {None}) != 1:
        return None
    (count,) = counts
    x, y = (f.value if f.count is not None else [f.value] * int(count or 0) for f in (first, second))
    differing = np.flatnonzero([i != j for i, j in zip(x, y, strict=True)])
    return {"count": len(differing), "first": differing[:MAX_SHOWN_ITEMS].tolist()}
