import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

import surgery
from surgery.cli import main
from surgery.support.errors import SurgeryError
from surgery.support.json_files import validate, version_of
from testkit.schemas import DOCUMENTS, generate
from tests.support.schemas import PUBLISHED, faults, validators, written_under

ROOT = Path(__file__).parents[1]
STORED = sorted([*(ROOT / "tests/released").rglob("*.json"), *(ROOT / "manifests").glob("[ref]*/*.json")])
OURS = [path for path in STORED if version_of(json.loads(path.read_bytes()))]


def test_the_published_schemas_are_those_of_the_types_and_are_sound():
    published = {path.name: path.read_text() for path in PUBLISHED.iterdir()}

    assert published == generate(), "run: python -m testkit.schemas"
    for validator in validators().values():
        Draft202012Validator.check_schema(validator.schema)


def type_of(document):
    name = document["schema_version"].split(".")[-2]
    return DOCUMENTS[name]


def is_refused(document, kind):
    try:
        validate(document, kind, "it")
    except SurgeryError:
        return True
    return False


@pytest.mark.parametrize("path", OURS, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_a_stored_document_is_valid_and_is_read_as_it_is(path):
    document = json.loads(path.read_bytes()) | {"of a later release": 1}
    before = json.dumps(document)

    assert faults(document) == []
    assert json.dumps(validate(document, type_of(document), path)) == before


def members(value):
    """Each object or list within a document, with each of its keys or its first index."""
    keys = list(value) if isinstance(value, dict) else [0] if isinstance(value, list) and value else []
    for key in keys:
        yield value, key
        yield from members(value[key])


@pytest.mark.parametrize("path", OURS, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_the_product_and_the_published_schema_refuse_the_same_damage(path):
    document, rng = json.loads(path.read_bytes()), random.Random(0)
    kind, schema, refusals = type_of(document), validators()[document["schema_version"]], 0
    for holder, key in rng.choices(list(members(document)), k=20):
        sound, holder[key] = holder[key], rng.choice([None, -1, 1.5, "", [], {}, True])
        refusals += is_refused(document, kind)
        assert is_refused(document, kind) != schema.is_valid(document), (key, holder[key])
        holder[key] = sound
    assert refusals


def test_a_file_whose_name_is_not_utf_8_keeps_its_recipe():
    recipe = json.loads((ROOT / "tests/released/df4a597/files/recipe.json").read_bytes())
    recipe["parent"]["name"] = "caf\udce9.gguf"

    assert not is_refused(recipe, type_of(recipe))


def test_inspecting_a_model_does_not_import_pydantic(tiny):
    program = "import sys, surgery.cli; surgery.cli.main(standalone_mode=False); assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, "inspect", tiny()], check=True, capture_output=True, cwd=ROOT)


def test_the_check_on_every_test_sees_what_is_written_and_printed(tiny, tmp_path, emitted):
    surgery.remove(tiny(), "attn:1", tmp_path / "child.gguf")
    printed = CliRunner().invoke(main, ["inspect", str(tiny()), "--json"]).stdout
    written = (tmp_path / "SURGERY.json").read_text()

    assert {printed, written} <= emitted
    assert list(written_under(tmp_path)) == [written]
    assert faults(json.loads(written.replace('"form": "declared"', '"form": 1')))
    assert faults(json.loads(printed) | {"blocks": [{}]})


@pytest.mark.parametrize("version", [*validators(), "gguf-surgery.new.v1"])
def test_an_empty_document_breaks_every_schema(version):
    assert faults({"schema_version": version})
