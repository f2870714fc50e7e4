"""Which of the files in a results folder a job may replace: only those that it can show the same job wrote."""

import os
from pathlib import Path
from typing import Any

from ablation.study.evaluator import NO_MODEL, corpus_identity, known_by_hash
from ablation.sweep.store import Identity, refuse_other_job
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json, version_of


def earlier_results(path: Path, version: str, identity: Identity) -> Any:
    """The document that this job will replace, or None. Anything else at `path` is refused."""
    if not os.path.lexists(path):
        return None
    try:
        document = read_json(path, "a result")
        theirs = _identity_of(document) if version_of(document) == version else None
    except (SurgeryError, AttributeError, KeyError, TypeError):
        theirs = None
    if theirs is None:
        raise not_ours(path)
    if document.get("rows") or document.get("rankings"):  # an attempt that measured nothing binds nobody
        refuse_other_job(f"{path.parent} holds a {path.name}", theirs, identity)
    return document


def _identity_of(document: dict[str, Any]) -> Identity:
    corpus, protocol = document["corpus"], document["protocol"]
    identity: dict[str, tuple[str, str]] = {}
    for role in ("model", "reference"):
        if role in document:
            model = document[role]
            identity[role] = known_by_hash(model["name"], model["sha256"]) if model else NO_MODEL
    identity["corpus"] = corpus_identity(corpus["name"], corpus["sha256"], protocol.get("parse_special", False))
    return identity | {f"protocol (--{name})": (str(protocol[name]),) * 2 for name in ("ctx", "seed")}


def check_sheet(path: Path, first_columns: str) -> None:
    """Refuse a CSV file that does not begin with these headings, which are separated by spaces."""
    headings = ",".join(first_columns.split()).encode()
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(headings)) == headings:
                return
    if os.path.lexists(path):
        raise not_ours(path)


def not_ours(path: Path) -> SurgeryError:
    return SurgeryError(
        f"{path} is damaged or is not this command's, so it will not be replaced. Move it away, or choose another "
        "output folder."
    )
