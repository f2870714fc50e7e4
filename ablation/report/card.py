"""A Hugging Face model card, from a model's provenance and envelope alone."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml
from markupsafe import Markup

from ablation.report.stored import envelope_of
from ablation.report.templating import command, environment, local
from surgery import provenance
from surgery.model_file import ModelFile
from surgery.provenance.removal import hash_model
from surgery.provenance.results import Measurement
from surgery.sources.locate import locate
from surgery.support.atomic import whole_or_nothing
from surgery.support.console import printable, say
from surgery.support.errors import SurgeryError

# What Markdown, HTML or a formula gives a meaning to, and the marks at which an address would become a link.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def write_card(
    model: str | Path, output: str | Path | None = None, *, licence: str | None = None, overwrite: bool = False
) -> Path:
    file = ModelFile.open(locate(model))
    path = file.path.with_name("README.md") if output is None else Path(output).expanduser()
    if path.suffix.lower() != ".md":
        raise SurgeryError(f"a card is Markdown, so it cannot be {path}. Give a name that ends in .md.")
    if path.exists() and not overwrite:
        raise SurgeryError(f"{path} already exists. Choose another --output, or replace it with --overwrite.")
    record = provenance.find_record(file.path, hash_model(file, show_progress=True))
    if record is None:
        raise SurgeryError(
            f"no {provenance.FILE_NAME} beside {file.path} has a record of it. A card describes a model that "
            "`surgery remove` or `ablate search` wrote; keep the two files together."
        )
    results = envelope_of(file.path)
    envelope = results.envelope if results else None
    record["child"]["name"] = file.path.name  # it may have been renamed for publishing
    text = _render(record, envelope["measurements"] if envelope else [], licence)
    with whole_or_nothing(path, overwrite=overwrite, sync=False) as partial:
        partial.write_bytes(text.encode())
    if not envelope:
        say("The model has no envelope, so the card says that it was not measured. `ablate score` writes one.")
    return path


def _render(record: provenance.Record, measurements: list[Measurement], licence: str | None) -> str:
    steps = [*record.get("earlier", []), record]
    front_matter = {
        "license": licence,
        "base_model": steps[0]["parent"].get("source"),
        "library_name": "gguf",
        "pipeline_tag": "text-generation",
        "tags": ["gguf", "pruned", "gguf-surgery"],
    }
    templates = environment(lambda text: _MARKUP.sub(r"\\\g<0>", printable(text)), html=False)
    templates.filters |= {"code": _code, "commands": _commands}
    return templates.get_template("card.md").render(
        front_matter=Markup(yaml.safe_dump({key: value for key, value in front_matter.items() if value})),
        record=record,
        steps=steps,
        measurements=measurements,
        m=measurements[0] if measurements else None,
        removals=[
            [
                *("surgery", "remove", "-m", local(step["parent"]["name"])),
                *("--sublayer", ",".join(step["recipe"]["cuts"]), "--form", step["recipe"]["form"]),
                *("-o", local(step["child"]["name"])),
            ]
            for step in steps
        ],
    )


def _fence(text: str, least: int) -> str:
    """More backticks than any run in the text."""
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(value: object) -> Markup:
    text = printable(value)
    space = " " * ("`" in text)
    return Markup(f"{_fence(text, 1)}{space}{text}{space}{_fence(text, 1)}")


def _commands(commands: Iterable[Sequence[str]]) -> Markup:
    text = "\n".join(map(command, commands))
    return Markup(f"{_fence(text, 3)}sh\n{text}\n{_fence(text, 3)}")
