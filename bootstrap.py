"""Sets the project up in ./.venv, with nothing but Python and pip, and then does one of two things.

python bootstrap.py quick-look    fit a small real model into 90 MiB and run it, in ./quick-look
python bootstrap.py test [ARGS]   run the tests; ARGS go to pytest
"""

import hashlib
import os
import shlex
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PROGRAMS = ROOT / ".venv" / ("Scripts" if os.name == "nt" else "bin")
MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = ["--file-size", "90M", "--fit-positions", "8192", "--positions", "2048", "--ctx", "256"]
SIDE_BY_SIDE = ["--numprocesses", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
HAS_NUMBA_CUDA = sys.platform != "darwin" and sys.version_info < (3, 15)
TEST_EXTRAS = "[test,lint,cluster,cuda-check]" if HAS_NUMBA_CUDA else "[test,lint,cluster]"


def run(folder: Path, program: str, *arguments: str) -> None:
    print(f"\n$ {shlex.join([program, *arguments])}", flush=True)
    if status := subprocess.call([PROGRAMS / program, *arguments], cwd=folder):
        sys.exit(status)


def install(extras: str = "") -> None:
    """Does nothing if the same requirements were installed before."""
    requirements = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + extras.encode()).hexdigest()[:16]
    done = PROGRAMS.parent / f"installed-{requirements}"
    if not done.exists():
        venv.create(PROGRAMS.parent, with_pip=True, symlinks=os.name != "nt")
        run(
            ROOT, "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", f".{extras}"
        )
        done.touch()


def quick_look() -> None:
    install()
    folder = ROOT / "quick-look"
    folder.mkdir(exist_ok=True)
    print("This is a quick look, on a small model and little text. It shows the tools at work.")
    run(folder, "ablate", "fit", "-m", MODEL, "-o", "fitted.gguf", *QUICK)
    run(folder, "gguf-engine", "run", "-m", "fitted.gguf", "--chat", "-p", "Why is the sky blue?", "-n", "60", "-v")
    print(f"\nEverything is in {folder}. Open fitted-fit/report.html there; the commands are in {PROGRAMS}.")


def main(command: str = "", *arguments: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this file runs before pip has checked anything)
        sys.exit("gguf-surgery needs Python 3.11 or later.")
    if command == "quick-look" and not arguments:
        quick_look()
    elif command == "test":
        install(TEST_EXTRAS)
        run(ROOT, "python", "-m", "pytest", *SIDE_BY_SIDE, *arguments)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
