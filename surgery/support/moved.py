"""Keeps the import paths of earlier releases working. The project's own code uses none of them."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The modules that went, under the same name, from the top of their package into a stage's folder.
_INTO = {
    "surgery.support": "atomic cache console errors hashing",
    "surgery.model_file": "header",
    "surgery.sources": "hub locate importer importer.cached importer.config importer.convert importer.source "
    "importer.vocabulary",
    "surgery.anatomy": "blocks families",
    "surgery.plan.forms": "renumbering stock",
    "surgery.writing": "direct",
    "surgery.provenance": "envelope evidence record removal replay runtimes verify",
    "surgery.views": "diff display inspection",
    "engine.tensor_types": "staging",
    "engine.architectures": "rope weights",
    "engine.generation": "bench chat model sampling session",
    "ablation.windows": "fingerprints",
    "ablation.sweep": "cluster lockstep metrics racing runner sizing store",
    "ablation.probes": "paired recall task",
    "ablation.measuring": "mapping scoring",
    "ablation.commands": "notebook options",
}
# By old path, the modules that now hold its names.
HOMES = {
    **{f"{stage.split('.')[0]}.{name}": f"{stage}.{name}" for stage, names in _INTO.items() for name in names.split()},
    "surgery.cuts": "surgery.anatomy.cuts surgery.support.console",
    "surgery.draft": "surgery.plan.draft surgery.plan.pieces",
    "engine.stream": "engine.architectures.stream engine.architectures.sublayer",
    "surgery.documents": "surgery.support.json_files",
    "surgery.forms": "surgery.plan.forms.declared",
    "surgery.rewrite": "surgery.writing.stream",
    "engine.cuda.single_token": "engine.cuda.backend engine.cuda.graph",
    "ablation.display": "ablation.commands.display ablation.report.stored",
    "ablation.report.commands": "ablation.cli",
    "ablation.report.runs": "ablation.commands.jobs",
    "ablation.documents": "ablation.corpus.documents ablation.corpus.files",
}


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in HOMES else None

    def exec_module(self, module: ModuleType) -> None:
        """A module that moved whole is the same object under both paths. One that was split gathers its names."""
        homes = [import_module(home) for home in HOMES[module.__name__].split()]
        for home in reversed(homes):
            vars(module).update({name: value for name, value in vars(home).items() if not name.startswith("__")})
        sys.modules[module.__name__] = homes[0] if len(homes) == 1 else module


def serve_old_paths() -> None:
    sys.meta_path.insert(0, _OldPaths())
