"""A pytest plugin that holds every JSON document the product writes or prints during a test to its schema."""

import json
import sys
from functools import cache
from importlib import resources

import pytest
from jsonschema import Draft202012Validator

from surgery.provenance.envelope import SCHEMA_VERSION as ENVELOPE_VERSION
from surgery.support import atomic

_to_json = atomic.to_json


@cache
def validators():
    """By the `schema_version` that each schema asks for."""
    schemas = [json.loads(file.read_bytes()) for file in resources.files("surgery").joinpath("schemas").iterdir()]
    rules = [(schema["properties"]["schema_version"], Draft202012Validator(schema)) for schema in schemas]
    return {version: validator for rule, validator in rules for version in rule.get("enum") or [rule["const"]]}


def faults(document):
    """Where a document breaks its schema, or those of the documents inside it. One that is not ours has none."""
    version = document.get("schema_version") if isinstance(document, dict) else None
    if not str(version).startswith("gguf-surgery.") and version != ENVELOPE_VERSION:
        return []
    if version not in validators():
        return [f"{version} has no schema"]
    errors = list(validators()[version].iter_errors(document))
    if errors:
        return [f"{version} at {error.json_path}: {error.message[-200:]}" for error in errors]
    records = document.get("surgeries", [])
    measurements = [*(entry for record in records for entry in record["measurements"]), document.get("held_out")]
    measurements += [file["held_out"] for file in document.get("files", [])]
    envelope = validators()[ENVELOPE_VERSION]
    measurement = envelope.evolve(schema=envelope.schema["$defs"]["measurement"])
    return [fault for record in records for fault in faults(record["recipe"])] + [
        f"a measurement in {version} at {error.json_path}: {error.message[-200:]}"
        for entry in measurements
        if entry and "verdict" in entry
        for error in measurement.iter_errors(entry)
    ]


def written_under(folder):
    """The JSON files that are in the product's own layout, and so not ones that a test has damaged on purpose."""
    for path in folder.rglob("*.json"):
        try:
            text = path.read_text() if path.is_file() else ""
            if _to_json(json.loads(text)) == text:
                yield text
        except (OSError, ValueError, RecursionError):
            continue


@pytest.fixture(scope="session", autouse=True)
def _serialised():
    """What this process writes or prints, even if it is overwritten later: the product's texts, and the tests' own."""
    products, stand_ins = set(), set()

    def to_json(document):
        text = _to_json(document)
        if sys._getframe(1).f_code.co_name in ("write_json", "show_json"):  # the other callers only hash or measure
            (stand_ins if sys._getframe(2).f_globals["__name__"].startswith("tests.") else products).add(text)
        return text

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atomic, "to_json", to_json)
        yield products, stand_ins


@pytest.fixture(autouse=True)
def _json_matches_its_schema(request, _serialised):
    # What a subprocess writes is found in the test's folder.
    folder = request.getfixturevalue("tmp_path") if "tmp_path" in request.fixturenames else None
    yield
    products, stand_ins = _serialised
    texts = products | set(written_under(folder) if folder else ()) - stand_ins
    products.clear()
    found = [fault for text in texts for fault in faults(json.loads(text))]
    assert not found, "\n".join(found[:10])
