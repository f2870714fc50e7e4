import ast
import os
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from engine import compiling

ROOT = Path(__file__).parents[2]

RUN = """
import hashlib, sys, engine, surgery.support.console
surgery.support.console.PLAIN_PROGRESS_SECONDS = 0
model = engine.load(sys.argv[1], "cpu")
session = model.session(8, "f16", "int16")
session.prefill([1, 2, 3])
print(hashlib.sha256(model.logits(list(range(20))).tobytes() + session.decode(4).tobytes()).hexdigest())
print("numba.np.arraymath" in sys.modules)
"""


def test_a_second_run_gives_the_same_bits_without_loading_the_compiler(tiny, tmp_path):
    command = [sys.executable, "-c", RUN, tiny("llama", tensor_type="Q8_0")]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}

    first, second = (
        subprocess.run(command, env=environment, capture_output=True, text=True, check=True) for _ in range(2)
    )

    logits, loaded_the_compiler = first.stdout.split()
    assert loaded_the_compiler == "True"
    assert "Compiling the kernels" in first.stderr
    assert "[compiling kernel 1]\n[compiling kernel 2]\n" in first.stderr
    assert second.stdout.split() == [logits, "False"]
    assert "ompiling" not in second.stderr


def imported_by(source):
    """The project's files and the outside packages that a file imports, at its top or anywhere else."""
    names = set()
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"a relative import in {source}"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    for name in names:
        parts = name.split(".")
        stems = [ROOT.joinpath(*parts[:count]) for count in range(len(parts), 0, -1)]
        files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.exists()]
        if parts[0] not in sys.stdlib_module_names:
            yield files[0] if files else parts[0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_key_covers_all_that_the_kernels_import(device):
    # These print messages, read options, find the cache and write to it. Nothing of theirs reaches a kernel.
    harmless = {ROOT / f"surgery/support/{name}.py" for name in ("atomic", "cache", "console", "errors", "sizes")}
    harmless.add(ROOT / "surgery/anatomy/recurrence.py")  # gives the sizes of arrays, which kernels take as arguments
    sources, providers = set(compiling.sources(device)), packages_distributions()
    providers |= {"cuda": ["cuda-bindings"], "nvmath": ["nvmath-python"]}  # which may not be installed

    imported = {found for source in sources for found in imported_by(source)}

    assert sources >= set((ROOT / "engine" / device).rglob("*.py"))
    assert {file for file in imported if isinstance(file, Path)} - harmless <= sources
    packages = {name for name in imported if isinstance(name, str)} - {"click"}  # only for the commands' options
    assert {name for name in packages if not set(providers[name]) & set(compiling.PACKAGES[device])} == set()


def test_the_key_moves_with_a_source_a_package_and_a_kernel(tmp_path, monkeypatch):
    engine = shutil.copytree(ROOT / "engine", tmp_path / "engine", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(compiling, "_ENGINE", engine)
    monkeypatch.setattr(compiling, "_fingerprint", compiling._fingerprint.__wrapped__)
    keys = [compiling.cache_key("cpu"), compiling.cache_key("cpu", "float16")]

    (engine / "network.py").write_text("")
    assert compiling.cache_key("cpu") == keys[0]
    (engine / "backend.py").write_text("TOP_TOKENS = 21")
    keys.append(compiling.cache_key("cpu"))
    (tmp_path / "gguf-99.dist-info").mkdir()
    (tmp_path / "gguf-99.dist-info" / "METADATA").write_text("Name: gguf\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    keys.append(compiling.cache_key("cpu"))

    assert len(set(keys)) == 4
