"""A pytest plugin that holds every JSON document the product writes or prints during a test to its schema."""

import json
from functools import cache
from pathlib import Path

import click
import pytest
from jsonschema import Draft202012Validator

from surgery.provenance.envelope import SCHEMA_VERSION as ENVELOPE_VERSION
from surgery.support import atomic

PUBLISHED = Path(__file__).parents[2] / "manifests" / "schemas"


@cache
def validators():
    """By the `schema_version` that each schema asks for."""
    schemas = [json.loads(file.read_bytes()) for file in PUBLISHED.iterdir()]
    rules = [(schema["properties"]["schema_version"], Draft202012Validator(schema)) for schema in schemas]
    return {version: validator for rule, validator in rules for version in rule.get("enum") or [rule["const"]]}


def faults(document):
    """Where a document breaks its published schema. One that is not ours has none."""
    version = document.get("schema_version") if isinstance(document, dict) else None
    if not str(version).startswith("gguf-surgery.") and version != ENVELOPE_VERSION:
        return []
    if version not in validators():
        return [f"{version} has no schema"]
    errors = list(validators()[version].iter_errors(document))
    if errors:
        return [f"{version} at {error.json_path}: {error.message[-200:]}" for error in errors]
    # A record takes a measurement of any shape, but the product's own are an envelope's.
    measurements = [entry for record in document.get("surgeries", []) for entry in record["measurements"]]
    envelope = validators()[ENVELOPE_VERSION]
    measurement = envelope.evolve(schema=envelope.schema["$defs"]["Measurement"])
    return [
        f"a measurement in {version} at {error.json_path}: {error.message[-200:]}"
        for entry in measurements
        if "verdict" in entry
        for error in measurement.iter_errors(entry)
    ]


def written_under(folder):
    """The JSON files that are in the product's own layout, and so not ones that a test has damaged on purpose."""
    for path in folder.rglob("*.json"):
        try:
            text = path.read_text() if path.is_file() else ""
            if atomic.to_json(json.loads(text)) == text:
                yield text
        except (OSError, ValueError, RecursionError):
            continue


@pytest.fixture(scope="session", autouse=True)
def emitted():
    """The JSON that this process has written or printed since the last check, even if it was overwritten later."""
    texts, replace, echo = set(), atomic._replace, click.echo

    def noting_replace(partial, path):
        if path.suffix == ".json":
            texts.add(partial.read_text())
        replace(partial, path)

    def noting_echo(message=None, *arguments, **options):
        if isinstance(message, str) and message.startswith('{\n  "'):
            texts.add(message)
        echo(message, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atomic, "_replace", noting_replace)
        patch.setattr(click, "echo", noting_echo)
        yield texts


@pytest.fixture(autouse=True)
def _json_matches_its_schema(request, emitted):
    # What a subprocess writes is found in the test's folder.
    folder = request.getfixturevalue("tmp_path") if "tmp_path" in request.fixturenames else None
    yield
    texts = emitted | set(written_under(folder) if folder else ())
    emitted.clear()
    found = [fault for text in texts for fault in faults(json.loads(text))]
    assert not found, "\n".join(found[:10])
