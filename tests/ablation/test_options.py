"""A command's flags, its record and its Python function have the same options."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import ablation
from ablation.cli import main
from ablation.settings import Settings
from surgery import SurgeryError

COMMANDS = sorted(main.commands.keys() - {"report", "card"})
DEVICE_FLAGS = {"device_memory", "precision"}  # which Python takes in `device_options`


def function_of(command):
    function = getattr(ablation, f"run_{command}")
    return function, inspect.signature(function).parameters


@pytest.mark.parametrize("command", COMMANDS)
def test_each_flag_is_a_keyword_with_the_same_default(command):
    _, keywords = function_of(command)
    flags = {flag.name: flag.to_info_dict()["default"] for flag in main.commands[command].params}

    only_flags = set() if command == "publish" else {"as_json", *DEVICE_FLAGS}
    assert flags.keys() - keywords.keys() - {"verbose", "dry_run"} == only_flags
    assert keywords.keys() - flags.keys() <= inspect.signature(Settings).parameters.keys()
    for name in flags.keys() & keywords.keys():
        if isinstance(flags[name], str | int | float):
            assert flags[name] == keywords[name].default, name


@pytest.mark.parametrize("command", COMMANDS)
def test_each_keyword_refuses_a_value_of_another_type(command):
    function, keywords = function_of(command)
    required = {name: "absent.gguf" for name, keyword in keywords.items() if keyword.default is keyword.empty}

    for name in keywords:
        with pytest.raises(SurgeryError, match=f"{name} must be .*, not <object"):
            function(**required | {name: object()})
    with pytest.raises(SurgeryError, match=rf"'{name}x' is not an option here\. Did you mean {name}"):
        function(**required, **{f"{name}x": 1})


def test_mypy_sees_the_keywords(tmp_path):
    pytest.importorskip("mypy")
    script = """import ablation
ablation.run_fit(model="a.gguf", out="b.gguf", file_size=["4G", 5000], types="Q4_0", max_kld=0.1)
ablation.run_fit("a.gguf", "b.gguf", file_sise="4G")
ablation.run_map("a.gguf", exhaustive="yes")
ablation.run_search("a.gguf", "b.gguf", maximize="speed")
"""
    root = Path(ablation.__file__).parents[1]
    # Only the modules that declare the keywords are read, which is quick.
    declaring = (
        "ablation",
        "ablation.commands.*",
        "ablation.*.options",
        "ablation.settings",
        "surgery.support.arguments",
    )
    settings = tmp_path / "mypy.ini"
    settings.write_text(
        f"[mypy]\nfollow_imports = skip\nignore_missing_imports = true\ncache_dir = {tmp_path}\n"
        f"[mypy-{','.join(declaring)}]\nfollow_imports = silent\n"
    )
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "--config-file", settings, "-c", script]

    printed = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout

    errors = [line for line in printed.splitlines() if ": error: " in line]
    assert [line.split(":")[1] for line in errors] == ["3", "4", "5"], printed
    assert 'Unexpected keyword argument "file_sise" for "run_fit"; did you mean "file_size"?' in errors[0]
