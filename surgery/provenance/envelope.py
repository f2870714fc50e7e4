"""Read the envelope sidecar that lies beside a model, whichever runtime wrote it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NotRequired, cast

from typing_extensions import TypedDict

from surgery.model_file import ModelFile
from surgery.provenance.results import BarRecord, Count, Measurement, RuntimeRecord, Sha256, Verdict
from surgery.support.arguments import PathName, checked
from surgery.support.atomic import to_json
from surgery.support.console import printable
from surgery.support.hashing import Advance
from surgery.support.validation import CheckedAs, InvalidValueError, Spec, Wanted, one_of, parse

__all__ = ["SCHEMA_VERSION", "Envelope", "EnvelopeDocument", "read_envelope", "sidecar_path"]

SCHEMA_VERSION = "xyntetik.runner.envelope.v1"
MAX_BYTES = 1 << 20


class Artifact(TypedDict):
    path: str
    sha256: Sha256
    bytes: Count
    architecture: str
    blocks: Count
    reference: str


class Quality(TypedDict):
    gate: BarRecord
    checks: Annotated[dict[str, Annotated[str, one_of("pass", "fail")]], Spec(min_length=1)]


class _Dated(TypedDict):
    date: str


class EnvelopeDocument(TypedDict):
    """MODEL.envelope.json: a model measured against its parent, as we write it. Another runtime's has other fields."""

    schema_version: Annotated[str, one_of(SCHEMA_VERSION)]
    verdict: Verdict
    artifact: Artifact
    runtime: RuntimeRecord
    quality: Quality
    measured: Annotated[dict[str, str], CheckedAs(_Dated)]
    limits: str
    measurements: Annotated[
        list[Measurement],
        Spec(
            "One for each reference, corpus and protocol. The first is the latest, and gives the verdict.", min_length=1
        ),
    ]


class _AnyArtifact(TypedDict, total=False):
    sha256: Annotated[str, Spec(pattern="^([0-9a-fA-F]{64})?$"), Wanted("a SHA-256")] | None


class _AnyQuality(TypedDict, total=False):
    checks: dict[str, Any] | None


class _AnyEnvelope(TypedDict):
    """The fields that we act on, whichever runtime wrote them."""

    schema_version: Annotated[str, one_of(SCHEMA_VERSION)]
    verdict: Verdict
    artifact: NotRequired[_AnyArtifact | None]
    quality: NotRequired[_AnyQuality | None]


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
            parse(EnvelopeDocument, self.document)
            to_json(self.document)
        except (InvalidValueError, ValueError):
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
        unbound = "" if _digest(self.document) else "; it has no hash to tie it to this file"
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
        parse(_AnyEnvelope, document)
    except (OSError, ValueError, RecursionError, InvalidValueError) as error:
        return Envelope(problem=f"{path.name} is damaged ({_reason(error)})")
    digest, checks = _digest(document), (document.get("quality") or {}).get("checks") or {}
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


def _digest(document: Mapping[str, Any]) -> str:
    """It is empty if the sidecar names no hash."""
    return ((document.get("artifact") or {}).get("sha256") or "").lower()


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError | UnicodeDecodeError | RecursionError):
        return "it is not valid JSON"
    if isinstance(error, InvalidValueError):
        return f"its {error.where or 'content'} {error.problem}"
    return str(error.strerror if isinstance(error, OSError) else error)
