"""Read the envelope sidecar that lies beside a model, whichever runtime wrote it."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict, cast, get_args

from surgery.model_file import ModelFile
from surgery.provenance.results import BarRecord, Measurement, RuntimeRecord, Verdict
from surgery.support.arguments import PathName, checked
from surgery.support.atomic import to_json
from surgery.support.console import printable
from surgery.support.errors import SurgeryError
from surgery.support.hashing import Advance
from surgery.support.json_files import validate

__all__ = ["SCHEMA_VERSION", "Envelope", "EnvelopeDocument", "read_envelope", "sidecar_path"]

SCHEMA_VERSION = "xyntetik.runner.envelope.v1"
MAX_BYTES = 1 << 20
_VERDICTS = get_args(Verdict)


class Artifact(TypedDict):
    path: str
    sha256: str
    bytes: int
    architecture: str
    blocks: int
    reference: str


class Quality(TypedDict):
    gate: BarRecord
    checks: dict[str, str]  # by name: pass or fail


class EnvelopeDocument(TypedDict):
    """The sidecar as we write it. Another runtime's has other fields."""

    schema_version: str
    verdict: Verdict
    artifact: Artifact
    runtime: RuntimeRecord
    quality: Quality
    measured: dict[str, str]
    limits: str
    measurements: list[Measurement]  # the latest first


@dataclass(frozen=True)
class Envelope:
    """What a sidecar says about its model. One with a `problem` says nothing: it has no verdict and never blocks."""

    verdict: str | None = None  # "certified", "experimental" or "outside-envelope"
    bar_met: bool | None = None  # None when no check failed, but not all are known to have passed
    failed_checks: tuple[str, ...] = ()
    problem: str | None = None  # why the sidecar is void or damaged
    document: dict[str, Any] = field(default_factory=dict, repr=False)  # any runtime's JSON, so of no one shape

    @property
    def blocks_load(self) -> bool:
        """Whether a runtime should refuse the model unless the user forces it."""
        return self.verdict == "outside-envelope"

    def written_by(self, runtime: str) -> EnvelopeDocument | None:
        """The document, if it is this file's, is whole, and the runtime of that name wrote it."""
        try:
            validate(self.document, "envelope", "the envelope")
            to_json(self.document)
        except (SurgeryError, ValueError):
            return None
        matches = not self.problem and self.document["runtime"]["name"] == runtime
        return cast(EnvelopeDocument, self.document) if matches else None

    def summary(self) -> str:
        """One line that is safe to print."""
        if self.problem:
            return printable(f"envelope ignored: {self.problem}")
        bar = {True: "bar met", False: "bar not met", None: "bar not measured"}[self.bar_met]
        if self.failed_checks:
            names = ", ".join(name[:40] for name in self.failed_checks[:8])
            bar += f" (failed: {names}{', ...' if len(self.failed_checks) > 8 else ''})"
        unbound = "" if _lookup(self.document, "artifact", "sha256") else "; it has no hash to tie it to this file"
        measured = self.document.get("measured")
        kv_type = measured.get("kv_type") if isinstance(measured, dict) else None
        cache = f" with a {str(kv_type)[:20]} KV cache" if kv_type else ""
        return printable(f"envelope {self.verdict}{cache}, {bar}{unbound}")


def sidecar_path(model_path: str | Path) -> Path:
    """The model's whole file name, then `.envelope.json`."""
    return Path(f"{Path(model_path)}.envelope.json")


@checked
def read_envelope(model_path: PathName, advance: Advance | None = None) -> Envelope | None:
    """The model's envelope, or None if it has no sidecar. A bad sidecar gives an envelope with a `problem`.

    The model is hashed only if the sidecar names a hash, and only once while it is unchanged; `advance` is told of
    each stretch of bytes read. A model that cannot be opened raises SurgeryError.
    """
    path = sidecar_path(model_path)
    if not os.path.lexists(path):
        return None
    try:
        document = _load(path)
        digest, checks = _checked(document)
    except (OSError, ValueError, RecursionError) as error:
        return Envelope(problem=f"{path.name} is damaged ({_reason(error)})")
    if digest and digest != ModelFile.open(model_path).sha256(advance):
        problem = f"{path.name} is void, since its SHA-256 is that of another file; score this one again"
        return Envelope(problem=problem, document=document)

    failed = tuple(name for name, status in checks.items() if status == "fail")
    passed = bool(checks) and all(status == "pass" for status in checks.values())
    return Envelope(document["verdict"], passed if passed or failed else None, failed, document=document)


def _load(path: Path) -> Any:
    if not path.is_file():  # opening a named pipe would wait for ever
        raise ValueError("it is not a file")
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
    return json.loads(data)


def _checked(document: Any) -> tuple[str, dict[str, Any]]:
    """The hash, which may be empty, and the checks. Raises ValueError where a field that we act on is malformed."""
    if _lookup(document, "schema_version") != SCHEMA_VERSION:
        raise ValueError(f"its schema_version is not {SCHEMA_VERSION}")
    if document.get("verdict") not in _VERDICTS:
        raise ValueError(f"its verdict is none of {', '.join(_VERDICTS)}")
    digest, checks = _lookup(document, "artifact", "sha256"), _lookup(document, "quality", "checks")
    if digest is not None and not (isinstance(digest, str) and re.fullmatch("([0-9a-fA-F]{64})?", digest)):
        raise ValueError("its artifact.sha256 is not a SHA-256")
    if checks is not None and not isinstance(checks, dict):
        raise ValueError("its quality.checks is not an object")
    return (digest or "").lower(), checks or {}


def _lookup(value: Any, *names: str) -> Any:
    for name in names:
        if value is None:
            break
        if not isinstance(value, dict):
            raise ValueError(f"what should hold {name} is not an object")
        value = value.get(name)
    return value


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError | RecursionError):
        return "it is not valid JSON"
    return str(error.strerror if isinstance(error, OSError) else error)
