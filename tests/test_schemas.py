import json
from importlib import resources
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

import surgery
from surgery.cli import main
from tests.support.schemas import faults, validators, written_under


def test_the_published_schemas_are_the_shipped_ones_and_are_sound():
    published = {path.name: path.read_bytes() for path in (Path(__file__).parents[1] / "manifests/schemas").iterdir()}
    shipped = {file.name: file.read_bytes() for file in resources.files("surgery").joinpath("schemas").iterdir()}

    assert published == shipped
    for validator in validators().values():
        Draft202012Validator.check_schema(validator.schema)


def test_the_documents_in_manifests_are_valid():
    documents = [json.loads(path.read_bytes()) for path in (Path(__file__).parents[1] / "manifests").rglob("*.json")]

    assert [fault for document in documents for fault in faults(document)] == []
    assert any("schema_version" in document for document in documents)


def test_the_check_on_every_test_sees_what_is_written_and_printed(tiny, tmp_path, _serialised):
    surgery.remove(tiny(), "attn:1", tmp_path / "child.gguf")
    printed = CliRunner().invoke(main, ["inspect", str(tiny()), "--json"]).stdout
    written = (tmp_path / "SURGERY.json").read_text()

    assert {printed, written} <= _serialised[0]
    assert list(written_under(tmp_path)) == [written]
    assert faults(json.loads(written.replace('"form": "declared"', '"form": 1')))
    assert faults(json.loads(printed) | {"blocks": [{}]})


@pytest.mark.parametrize("version", [*validators(), "gguf-surgery.new.v1"])
def test_an_empty_document_breaks_every_schema(version):
    assert faults({"schema_version": version})
