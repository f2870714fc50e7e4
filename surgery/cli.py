"""The `surgery` command. Each subcommand imports what it needs, so that `--help` is instant."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from surgery.plan.forms import FORMS
from surgery.support import console
from surgery.support.errors import SurgeryError

if TYPE_CHECKING:
    from surgery.model_file import ModelFile
    from surgery.provenance.removal import Removal

_output_option = click.option("-o", "--output", metavar="FILE", help="[default: ./<stem>-attn48-removed.gguf]")


def _form_option(help_text: str) -> Callable[..., Any]:
    return click.option("--form", type=click.Choice(FORMS), default="declared", show_default=True, help=help_text)


@click.group(cls=console.Commands)
@click.version_option(package_name="gguf-surgery")
def main() -> None:
    """Remove sublayers from a GGUF model without changing any other byte.

    \b
    Example:
      surgery inspect model.gguf
      surgery remove -m model.gguf --sublayer attn:2
      surgery verify model-attn2-removed.gguf --parent model.gguf
    """


@main.command()
@console.model_option
@click.option(
    "--sublayer",
    "cuts",
    metavar="CUTS",
    multiple=True,
    help="attn:N, mlp:N, block:N or expert:N.E, counted from 0. Takes lists (attn:48,mlp:3) and ranges (block:10-12); "
    "repeatable.",
)
@click.option("--keep-experts", type=click.IntRange(1), metavar="K", help="Keep each block's K best, by --evidence.")
@click.option("--drop-prediction", is_flag=True, help="Drop the multi-token-prediction blocks, which changes no logit.")
@_output_option
@_form_option("declared drops the tensors; stock is the smallest file that llama.cpp runs; zeroed keeps every shape.")
@console.min_build_option
@click.option(
    "--evidence",
    metavar="FILE",
    help="The map.json that justifies the cuts, or the experts.json or imatrix that ranks the experts.",
)
@click.option("--parent-source", metavar="OWNER/REPO@REV", help="Where the parent is published.")
@click.option("--dry-run", is_flag=True, help="Say what would be freed, and write nothing.")
@click.option("--sync", is_flag=True, help="Wait until the file is on the disk, so that it survives a power cut.")
@console.kv_options
@console.json_option
def remove(model: str | None, cuts: tuple[str, ...], output: str | None, as_json: bool, **options: Any) -> None:
    """Write a copy of a model without some sublayers or experts, and its SURGERY.json.

    \b
    Example:
      surgery remove -m model.gguf --sublayer attn:3
      surgery remove -m model.gguf --sublayer block:4-5 --form stock -o for-llama-cpp.gguf
    """
    from surgery.provenance import removal

    if not cuts and options["keep_experts"] is None and not options["drop_prediction"]:
        raise click.UsageError("Missing option '--sublayer', '--keep-experts' or '--drop-prediction'.")
    result = removal.remove(model, cuts, output, show_progress=True, **options)
    _report(result, as_json, options["dry_run"])
    if options["dry_run"]:
        try:
            removal.check_output(result.plan.parent, result.path, result.plan.size)
        except SurgeryError as obstacle:
            console.say(f"A real run would be refused: {obstacle}")
    for caution in result.cautions():
        console.say(caution)


@main.command()
@click.argument("path", metavar="[MODEL]", required=False)
@console.model_option
@_form_option("The form in which the cuts are costed.")
@console.kv_ctx_option
@click.option("--kv-cache", type=click.Choice(["full", "window"]), hidden=True, expose_value=False)  # both are shown
@click.option("--update", is_flag=True, help="First move an hf: name to its repository's newest commit.")
@console.json_option
def inspect(path: str | None, model: str | None, form: str, kv_ctx: int, update: bool, as_json: bool) -> None:
    """Show a model's blocks, and what each cut would free.

    \b
    Example:
      surgery inspect model.gguf --form stock --kv-ctx 32768
    """
    from surgery.sources import locate
    from surgery.views import display, inspection

    if path is not None and model is not None:
        raise click.UsageError("Name the model once, with or without --model.")
    model = model if path is None else path
    if update:
        locate.update(model)
    report = inspection.inspect(_open(model), form, kv_ctx)
    (console.show_json if as_json else display.show_inspection)(report)


@main.command()
@click.argument("a")
@click.argument("b")
@click.option("--headers-only", is_flag=True, help="Compare keys, names, types and shapes, but not the tensors' bytes.")
@click.option("--exit-code", is_flag=True, help="Exit with 1 if the models differ.")
@console.json_option
def diff(a: str, b: str, headers_only: bool, exit_code: bool, as_json: bool) -> None:
    """Show how the keys and tensors of two models differ.

    \b
    Example:
      surgery diff model.gguf model-attn3-removed.gguf
    """
    from surgery.views import display
    from surgery.views.diff import diff

    first, second = _open(a), _open(b)
    with console.progress("Comparing", first.size) as advance:
        report = diff(first, second, compare_bytes=not headers_only, advance=advance)
    (console.show_json if as_json else display.show_diff)(report)
    if exit_code and not report["same"]:
        raise click.exceptions.Exit(1)


@main.command()
@click.argument("child")
@click.option("--parent", metavar="MODEL", required=True, help="The model that CHILD was cut from.")
@console.json_option
def verify(child: str, parent: str, as_json: bool) -> None:
    """Prove that CHILD is exactly what its SURGERY.json says.

    Exits with 0 only if it is, and otherwise names the first difference.

    \b
    Example:
      surgery verify model-attn3-removed.gguf --parent model.gguf
    """
    from surgery.provenance.documents import encoded_tensors, in_words
    from surgery.provenance.verify import verify
    from surgery.sources.locate import open_model

    cut, original = _open(child), open_model(parent)
    with console.progress("Verifying", 2 * cut.size) as advance:
        result = verify(cut, original, advance)
    recipe = result.record["recipe"]
    if as_json:
        console.show_json(
            {
                "schema_version": "gguf-surgery.verify.v1",
                "ok": result.ok,
                "difference": result.difference,
                "child": {"name": cut.path.name, "sha256": result.child_sha256},
                "parent": {"name": original.path.name, "sha256": result.parent_sha256},
                "recipe": recipe,
            }
        )
    if not result.ok:
        raise SurgeryError(f"{cut.path.name} is not what its provenance says: {result.difference}.")
    if not as_json:
        console.show(
            f"Verified: {cut.path.name} is {original.path.name} {in_words(recipe)}, in the {recipe['form']} form.\n"
            f"{result.record['tensors_unchanged']} tensors keep every byte; SHA-256 {result.child_sha256}."
        )
        if encoded_tensors(result.record):
            console.show(
                "The requantised tensors have their recorded hashes. Only `surgery replay` encodes them again."
            )


@main.command()
@click.argument("recipe", type=click.Path(path_type=Path))
@console.model_option
@click.option("-o", "--output", metavar="FILE", help="[default: the recorded name, in this folder]")
@click.option(
    "--child", metavar="NAME", help="Which of a SURGERY.json's models to make: its name, or its hash's start."
)
@click.option(
    "--matrices", metavar="FILE", help="For a repaired model: an .npz with a matrix under each block's number."
)
@click.option(
    "--corpus", metavar="PATH", multiple=True, help="For a model fitted on your own text: that text; repeatable."
)
@console.json_option
def replay(
    recipe: Path, model: str | None, output: str | None, matrices: str | None, as_json: bool, **options: Any
) -> None:
    """Make a model again from a recipe or a SURGERY.json, to the same hash.

    \b
    Example:
      surgery replay SURGERY.json -m model.gguf --child model-attn3-removed.gguf -o again.gguf
    """
    from surgery.provenance.replay import read_matrices, replay

    repairs = read_matrices(Path(matrices)) if matrices else None
    _report(replay(recipe, model, output, repairs=repairs, show_progress=True, **options), as_json, dry_run=False)


@main.command()
@click.argument("model")
@click.option("-o", "--output", metavar="DIR", default=".", help="[default: this folder]")
def fetch(model: str, output: str) -> None:
    """Put MODEL in a folder as a GGUF, for another program to open. A checkpoint is converted.

    \b
    Example:
      surgery fetch model.gguf -o original
    """
    from surgery.writing.copies import fetch

    console.show(f"The model is {fetch(model, Path(output).expanduser())}.")


def _open(spec: str | None) -> "ModelFile":
    from surgery.model_file import ModelFile
    from surgery.sources.locate import locate

    return ModelFile.open(locate(spec))


def _report(result: "Removal", as_json: bool, dry_run: bool) -> None:
    from surgery.views.display import show_removal

    if as_json:
        console.show_json(
            {"schema_version": "gguf-surgery.remove.v1", "output": str(result.path), "dry_run": dry_run} | result.record
        )
    else:
        show_removal(result.record, str(result.path), dry_run)
