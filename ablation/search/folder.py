"""A search's folder. Several searches may share one, and none replaces what another's model needs."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ablation.documents.records import SEARCH_VERSION, SearchDocument
from ablation.study.ownership import earlier_results, not_ours
from ablation.sweep.store import Identity
from surgery.provenance.replay import read_matrices
from surgery.support.atomic import aside, check_results, whole_or_nothing, write_json
from surgery.support.console import say
from surgery.support.errors import SurgeryError


class SearchFolder:
    """Making one refuses what the search could not write, or may not replace."""

    def __init__(self, folder: Path, out: Path, identity: Identity) -> None:
        if folder.resolve() == out.resolve():
            raise SurgeryError(f"{out} is given as both the model to write and the search's folder. Change one.")
        self._name, self._findings = out.name, folder / "search.json"
        self._matrices = folder / f"{out.stem}-matrices.npz"
        check_results(self._findings, folder / "report.html", self._matrices)
        self.earlier: SearchDocument | None = earlier_results(self._findings, SEARCH_VERSION, identity)
        if os.path.lexists(self._matrices) and not self.earlier:
            raise not_ours(self._matrices)

    def write_findings(self, document: SearchDocument) -> None:
        if self.earlier and (output := self.earlier.get("output")):
            if (output["name"], self.earlier["choice"]) != (self._name, document["choice"]):
                say(f"The results for {output['name']} are kept as {self._findings.rename(aside(self._findings))}.")
            self.earlier = None
        write_json(self._findings, document)

    def write_matrices(self, matrices: Mapping[int, np.ndarray]) -> None:
        if os.path.lexists(self._matrices):
            if self._holds(matrices):
                return
            say(f"The matrices of an earlier {self._name} are kept as {self._matrices.rename(aside(self._matrices))}.")
        with whole_or_nothing(self._matrices) as partial, partial.open("wb") as file:
            np.savez_compressed(file, allow_pickle=False, **{str(block): values for block, values in matrices.items()})

    def _holds(self, matrices: Mapping[int, np.ndarray]) -> bool:
        try:
            stored = read_matrices(self._matrices)
        except (SurgeryError, OSError):
            return False
        return stored.keys() == matrices.keys() and all(np.array_equal(stored[b], matrices[b]) for b in stored)
