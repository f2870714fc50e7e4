"""The package as users get it: built, installed outside the checkout, made read-only, and run."""

import json
import os
import shlex
import shutil
import stat
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.sweeps import graded_model

pytestmark = pytest.mark.install

CHECKOUT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
SMALL = "--ctx 64 --positions 256 --device cpu"
MAIN_JOB = (
    f"ablate map {SMALL}",  # on the starter corpus
    "surgery remove --sublayer attn:1 --evidence model-map/map.json -o child.gguf",
    "surgery verify child.gguf --parent model.gguf",
    f"ablate score -m child.gguf --reference model.gguf {SMALL}",
    "ablate card child.gguf",
    f"ablate search -o found.gguf --blocks 1 --repair linear --recall-ctx 0 {SMALL}",
    "gguf-engine run -m child.gguf -p Hello -n 2 --device cpu",
)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new git repository, so that a build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file() or (CHECKOUT / name).is_symlink():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name, follow_symlinks=False)
    for command in ("init", "add .", "-c user.name=test -c user.email=test -c commit.gpgsign=false commit -m test"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, repository)
    return next(folder.glob("*.whl"))


def link_dependencies(site_packages):
    """Only what is declared and what that needs, so that an undeclared import fails as it would for a user."""
    declared = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    wanted, seen = [Requirement(line) for line in declared], set()
    while wanted:
        if (requirement := wanted.pop()) in seen:
            continue
        seen.add(requirement)
        distribution = metadata.distribution(requirement.name)
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site_packages / name).is_symlink():
                (site_packages / name).symlink_to(distribution.locate_file(name))
        wanted += [
            needed
            for needed in map(Requirement, distribution.requires or [])
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in {"", *requirement.extras})
        ]


def own_paths(folder):
    paths = (Path(parent, name) for parent, folders, files in os.walk(folder) for name in (*folders, *files))
    return [path for path in paths if not path.is_symlink()]


def test_the_wheel_holds_every_file_of_the_three_packages_and_nothing_else(repository, wheel):
    sources = run("git", "ls-files", "-z", "surgery", "engine", "ablation", cwd=repository).split("\0")[:-1]
    sources.remove("surgery/schemas")  # a link to the published ones
    sources += [f"surgery/schemas/{path.name}" for path in (repository / "manifests/schemas").iterdir()]

    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == set(sources)
    assert {f"{package}/py.typed" for package in ("surgery", "engine", "ablation")} <= set(sources)


def install(source, home, *options, linked=False):
    """Into a new environment, whose folders are returned."""
    venv.create(home, symlinks=os.name != "nt")
    paths = sysconfig.get_paths("venv", {"base": home, "platbase": home})
    if linked:
        link_dependencies(Path(paths["purelib"]))
    run(*PIP, "--python", home, "install", *options, source)
    return paths


def test_an_install_from_git_is_the_wheel_file_for_file(repository, wheel, tmp_path):
    """So what the next test shows of one holds for both."""
    paths = install(f"git+{repository.as_uri()}", tmp_path / "environment", "--no-deps", "--no-compile")

    site_packages = Path(paths["purelib"])
    files = {path.relative_to(site_packages).as_posix(): path for path in site_packages.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        expected = {name: archive.read(name) for name in archive.namelist() if not name.endswith("/RECORD")}
    assert {name: files.pop(name).read_bytes() for name in expected} == expected
    assert all(".dist-info/" in name for name in files)
    assert all(shutil.which(command.split()[0], path=paths["scripts"]) for command in MAIN_JOB)


def test_a_read_only_install_does_the_main_job(wheel, tmp_path, pytestconfig):
    home, work = tmp_path / "environment", tmp_path / "work"
    paths = install(wheel, home, linked=pytestconfig.getoption("--install") == "linked")
    for path in own_paths(home):
        path.chmod(path.stat().st_mode & ~(stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH))
    before = {path: path.stat().st_mtime_ns for path in own_paths(home)}

    work.mkdir()
    graded_model(work / "model.gguf")
    variables = os.environ | {
        "GGUF_SURGERY_CACHE": str(tmp_path / "cache"),  # empty, so the install compiles its kernels
        "NUMBA_OPT": "1",  # compiles sooner; at 0, numba could not cache them
        "PYTHONDONTWRITEBYTECODE": "1",  # as root, Python would write the linked modules' bytecode
        "PYTHONPATH": "",
    }
    for program, *arguments in map(shlex.split, MAIN_JOB):
        run(Path(paths["scripts"], program), *arguments, cwd=work, env=variables)

    assert json.loads((work / "child.gguf.envelope.json").read_bytes())["measurements"][0]["held_out"]
    assert all(
        "<svg" in (work / page).read_text("utf-8") for page in ("model-map/report.html", "child.gguf.report.html")
    )
    assert "meets the bar" in (work / "README.md").read_text("utf-8")
    # Permissions do not stop root, so see that nothing tried.
    assert {path: path.stat().st_mtime_ns for path in own_paths(home)} == before
