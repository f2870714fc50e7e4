"""Gets the bytes of a recipe's requantised tensors from the encoder that it names. `surgery` itself encodes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Protocol, assert_never

import numpy as np

from surgery.model_file import ModelFile
from surgery.plan.edits import Edit, Remove, Replace, Requantise, Slice
from surgery.provenance.documents import Recipe, edits_of
from surgery.support.errors import SurgeryError

GROUP = "gguf_surgery.encoders"


class Encoder(Protocol):
    def __call__(
        self,
        parent: ModelFile,
        edits: Sequence[Edit],
        encoding: dict[str, Any],
        scratch: Path,
        corpus: Sequence[Path],
        show_progress: bool,
        /,
    ) -> Mapping[str, np.ndarray]:
        """The packed bytes of each `Requantise` by its tensor, and perhaps of each `Replace` by its cut."""


def encoder_of(recipe: Recipe) -> Encoder:
    """Only an installed package can add an encoder, so a recipe cannot make anything else run."""
    if "encoding" not in recipe:
        raise SurgeryError(
            "this recipe gives tensors new types, but does not say how they were encoded, so it cannot be replayed. "
            "`surgery verify` checks a copy."
        )
    name, installed = recipe["encoding"]["encoder"], entry_points(group=GROUP)
    if name not in installed.names:
        raise SurgeryError(
            f"this recipe needs the encoder {name[:60]!r}, which is not installed (there is "
            f"{', '.join(sorted(installed.names)) or 'none'}). Install the release that made the file."
        )
    encoder: Encoder = installed[name].load()
    return encoder


def encoded_edits(
    recipe: Recipe, parent: ModelFile, scratch: Path, corpus: Sequence[Path], show_progress: bool
) -> list[Edit]:
    """The recipe's edits with their bytes, which may be maps of files in `scratch`."""
    edits = edits_of(recipe)
    packed = encoder_of(recipe)(parent, edits, recipe["encoding"], scratch, corpus, show_progress)

    def filled(edit: Edit) -> Edit:
        match edit:
            case Requantise(tensor):
                return replace(edit, packed=packed.get(tensor))
            case Replace(cut):
                return Replace(cut, packed.get(str(cut)))
            case Remove() | Slice():
                return edit
            case _:
                assert_never(edit)

    return list(map(filled, edits))
