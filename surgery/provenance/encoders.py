"""Gets the bytes of a recipe's requantised tensors from the encoder that it names. `surgery` itself encodes nothing."""

from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from surgery.model_file import ModelFile
from surgery.plan.edits import Edit
from surgery.provenance.documents import Recipe
from surgery.support.errors import SurgeryError

GROUP = "gguf_surgery.encoders"


class RecipeEncoder(Protocol):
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


class OtherMethodError(SurgeryError):
    """An encoder keeps none of its earlier methods. `release` has the recipe's, if the encoder knows which does."""

    def __init__(self, release: str | None) -> None:
        self.release = release
        super().__init__(
            "this recipe's tensors were encoded by a method that this release does not have. Replay it with "
            f"{release or 'the release that made the file'}, or check a copy with `surgery verify`."
        )


def encoder_of(recipe: Recipe) -> RecipeEncoder:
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
    encoder: RecipeEncoder = installed[name].load()
    return encoder
