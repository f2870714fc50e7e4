"""Make a cut model again from a recipe or a SURGERY.json, and prove it by its hash."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Annotated, cast
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.provenance import surgery_json
from surgery.provenance.documents import RECIPE_VERSIONS, Recipe, ValidRecipe, edits_of
from surgery.provenance.encoders import OtherMethodError, encoder_of
from surgery.provenance.removal import Provenance, Removal, check_output, default_output, write
from surgery.sources.locate import open_model
from surgery.support import scratch
from surgery.support.arguments import PathName, Paths, by_block, checked
from surgery.support.errors import SurgeryError
from surgery.support.json_files import read_json, validate, version_of


@checked
def replay(
    recipe_path: PathName,
    model: PathName | None = None,
    output: PathName | None = None,
    *,
    child: str | None = None,
    repairs: Annotated[Mapping[int, ArrayLike], by_block] | None = None,
    corpus: Paths = (),
    show_progress: bool = False,
) -> Removal:
    """Replay a recipe on `model`. From a SURGERY.json, `model` may be any ancestor of the chosen `child`.

    A recipe does not hold the fitted matrices of a repair, so a repaired model needs them in `repairs`. Nor does it
    hold requantised tensors: their encoder makes them again, from `corpus` if they were fitted on the user's own text.
    """
    chains, tools = _chains(Path(recipe_path), child)
    parents = {step["parent"]["sha256"] for chain in chains for step in chain}
    parent = open_model(model).known_as(parents, show_progress=show_progress)
    steps = _steps_from(chains, parent, parent.sha256(), Path(recipe_path))
    texts = [Path(text) for text in cast(Iterable[str | Path], corpus)]
    if texts and not any("types" in step for step in steps):
        raise SurgeryError("this recipe requantises nothing, so it needs no text. Leave out --corpus.")
    for step in steps:
        if "types" in step:
            encoder_of(step)
            continue  # which may supply the repairs too
        needed = step.get("repaired", [])
        if needed and (step is not steps[-1] or sorted(repairs or {}) != sorted(needed)):
            raise SurgeryError(
                f"this recipe repairs block {', '.join(map(str, needed))} with fitted matrices that it does not hold, "
                "so it replays only with them (--matrices). Without them, run the search again or verify a copy."
            )
    named = steps[-1].get("child", {}).get("name")
    # A recipe may come from anyone, so only the last part of its file name is used.
    path = Path(output) if output is not None else Path(PureWindowsPath(named).name) if named else None
    if path:
        check_output(parent, path, 0)

    def run(step: Recipe, source: ModelFile, target: Path | None) -> Removal:
        planned = plan(source, edits_of(step), step["form"], min_build=step.get("min_build"), keys=step.get("keys"))
        target = target or default_output(source, planned.cuts, planned.slices)
        expected, published = step.get("child", {}).get("sha256"), step["parent"].get("source")
        provenance = Provenance(
            published and f"{published}@{step['parent'].get('revision') or ''}", encoding=step.get("encoding")
        )
        with ExitStack() as stack:
            if "types" in step:
                check_output(source, target, 2 * planned.size)  # the encoder's files, and then the child
                work = stack.enter_context(scratch.temporary(target.parent, "replay"))
                try:
                    packed = encoder_of(step)(source, planned.edits, step["encoding"], work, texts, show_progress)
                except OtherMethodError as error:
                    raise OtherMethodError(error.release or tools.get(expected)) from None
                planned = planned.with_bytes(packed)
            if repairs and planned.repaired:
                planned = planned.with_matrices(repairs)
            return write(planned, target, provenance, show_progress=show_progress, expected_sha256=expected)

    if len(steps) == 1:
        return run(steps[0], parent, path)
    with (
        scratch.temporary(path.parent if path else Path(), "replay") as work,
        ExitStack() as opened,  # closed first: Windows deletes no file that is mapped
    ):
        for number, step in enumerate(steps[:-1]):
            folder = work / str(number)
            folder.mkdir()
            made = run(step, parent, folder / PureWindowsPath(step["child"]["name"]).name).path
            parent = opened.enter_context(ModelFile.open(made))
        return run(steps[-1], parent, path)


@checked
def read_matrices(path: PathName) -> dict[int, ArrayLike]:
    """Repair matrices from an .npz, as `numpy.savez(path, **{"3": matrix})` writes it."""
    try:
        with np.lib.npyio.NpzFile(Path(path).open("rb"), own_fid=True) as arrays:
            return {int(block): np.asarray(arrays[block], np.float32) for block in arrays}
    except (ValueError, BadZipFile) as error:
        raise SurgeryError(f"{path} is not an .npz with a matrix under each repaired block's number.") from error


def _chains(path: Path, child: str | None) -> tuple[list[list[Recipe]], dict[str | None, str]]:
    """For each model that the file can make, its recipes, oldest first. Then the release that made each, by hash."""
    document = read_json(path, "a recipe or a SURGERY.json")
    if version_of(document) in RECIPE_VERSIONS:
        return [[validate(document, ValidRecipe, path)]], {}
    records = surgery_json.read_records(path)
    if not records:
        raise SurgeryError(f"{path} holds no recipe. Give a recipe or the SURGERY.json beside a cut model.")
    chosen = [
        r for r in records if child is None or child == r["child"]["name"] or r["child"]["sha256"].startswith(child)
    ]
    if not chosen:
        raise SurgeryError(f"{path} has no record of {child}. It has {', '.join(r['child']['name'] for r in records)}.")
    histories = [[*record.get("earlier", []), record] for record in chosen]
    chains = [[step["recipe"] | {"child": step["child"]} for step in history] for history in histories]
    return chains, {step["child"]["sha256"]: step.get("tool", "")[:60] for history in histories for step in history}


def _steps_from(chains: list[list[Recipe]], parent: ModelFile, sha256: str, path: Path) -> list[Recipe]:
    found = {
        chain[-1].get("child", {}).get("sha256"): chain[start:]
        for chain in chains
        for start, step in enumerate(chain)
        if step["parent"]["sha256"] == sha256
    }
    if not found:
        wanted = chains[0][0]["parent"]
        raise SurgeryError(
            f"{parent.path} (SHA-256 {sha256[:12]}) is not the parent that {path} starts from, which is "
            f"{wanted['name']} ({wanted['sha256'][:12]}). Give that file with --model."
        )
    if len(found) > 1:
        names = ", ".join(steps[-1]["child"]["name"] for steps in found.values())
        raise SurgeryError(f"{path} records {len(found)} models made from this one: {names}. Choose one with --child.")
    return next(iter(found.values()))
