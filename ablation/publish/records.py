"""A file's record and envelope as they are published: under its new name, and naming no text of the publisher's."""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any, TypeVar

from ablation.publish.release import ReleasedFile
from ablation.study.privacy import OWN_TEXT
from surgery.model_file import ModelFile
from surgery.provenance import Record
from surgery.provenance.envelope import EnvelopeDocument

_Stored = TypeVar("_Stored", Record, EnvelopeDocument)
_SENTENCES = ("warnings", "not_certified_because")


def published_record(file: ReleasedFile, shards: ModelFile | None) -> Record:
    """`shards` are the file's as they were written, if it was split."""
    record = _without_own_text(file.proved.record)
    record["child"]["name"] = record["recipe"]["child"]["name"] = file.name
    if shards:
        record["shards"] = {"names": file.names, "sha256": shards.sha256(show_progress=True)}
    return record


def published_envelope(file: ReleasedFile, shards: ModelFile | None) -> EnvelopeDocument:
    """Shards hold the same keys and tensors, so the measurements are theirs too."""
    envelope = _without_own_text(file.proved.envelope)
    envelope["artifact"]["path"] = file.names[0]
    if shards:
        envelope["artifact"] |= {"sha256": shards.sha256(show_progress=True), "bytes": shards.size}
    return envelope


def _without_own_text(stored: _Stored) -> _Stored:
    """With no passage, and no corpus's name but ours and a proof corpus's, which readers are to look for."""
    copy, names = deepcopy(stored), set[str]()
    parts = list(_objects_in(copy))
    for part in parts:
        if "passages" in part:
            part["passages"] = []
        corpus = part.get("corpus")
        is_public = part.get("default_corpus") or "first_scored" in (part.get("protocol") or {})
        if isinstance(corpus, dict) and not (is_public or corpus.get("model_written")):
            names.update(str(corpus.get("name", "")).split(", "))
            corpus["name"] = OWN_TEXT
            for ours in _objects_in(part):
                for number, source in enumerate(ours.get("by_source", []), 1):
                    names.add(source["name"])
                    source["name"] = f"part {number}"
    if names := names - {""}:
        longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        named = re.compile(rf"(?<![\w.-])({longest_first})(?![\w-])")
        for part in parts:
            part |= {key: [named.sub(OWN_TEXT, text) for text in part[key]] for key in _SENTENCES if key in part}
    return copy


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects_in(item)
