"""Makes the published JSON Schemas from the documents' types. `python -m testkit.schemas` writes them."""

import json
from pathlib import Path

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from ablation.documents.fit import FitDocument
from ablation.documents.forecast import Forecast
from ablation.documents.records import CompareDocument, ExpertsDocument, ImatrixDocument, MapDocument, SearchDocument
from engine.generation.bench import BenchDocument
from surgery.provenance.documents import ValidRecipe
from surgery.provenance.envelope import EnvelopeDocument
from surgery.provenance.surgery_json import SurgeryDocument
from surgery.views.documents import Diff, Inspection, RemoveDocument, VerifyDocument

FOLDER = Path(__file__).parents[1] / "manifests" / "schemas"
DOCUMENTS = {
    "bench": BenchDocument,
    "compare": CompareDocument,
    "diff": Diff,
    "envelope": EnvelopeDocument,
    "experts": ExpertsDocument,
    "fit": FitDocument,
    "forecast": Forecast,
    "imatrix": ImatrixDocument,
    "inspect": Inspection,
    "map": MapDocument,
    "recipe": ValidRecipe,
    "remove": RemoveDocument,
    "search": SearchDocument,
    "surgery": SurgeryDocument,
    "verify": VerifyDocument,
}


class _WithoutFieldTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema) -> bool:
        return False


def generate() -> dict[str, str]:
    """Each schema's text, by the name of its file."""
    texts = {}
    for name, kind in DOCUMENTS.items():
        schema = TypeAdapter(kind).json_schema(schema_generator=_WithoutFieldTitles)
        definitions = schema.pop("$defs")
        if "$ref" in schema:  # a type with an invariant of its own
            schema = definitions.pop(schema.pop("$ref").rpartition("/")[2]) | schema
        schema = {"$schema": GenerateJsonSchema.schema_dialect, **schema, "$defs": definitions}
        texts[f"{name}.schema.json"] = json.dumps(schema, indent=2) + "\n"
    return texts


if __name__ == "__main__":
    for file, text in generate().items():
        (FOLDER / file).write_bytes(text.encode())
