import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from surgery.anatomy.cuts import parse_cuts
from surgery.cli import main
from surgery.model_file import ModelFile
from surgery.provenance.removal import default_output
from surgery.support import console
from surgery.writing import stream as rewrite
from testkit.sparse import gemma4_31b


@pytest.fixture
def here(tiny, tmp_path, monkeypatch):
    """A current folder that holds one model, which must never change."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny(), "m.gguf")
    yield tmp_path
    assert (tmp_path / "m.gguf").read_bytes() == tiny().read_bytes()


def run(command, *more):
    return CliRunner().invoke(main, [*command.split(), *map(str, more)], catch_exceptions=False)


def listing():
    return sorted(path.name for path in Path().iterdir())


def test_remove_inspect_diff_verify_and_replay(here):
    removed = run("remove --sublayer attn:1 --sublayer mlp:2-3")
    child = "m-attn1-mlp2-3-removed.gguf"

    assert listing() == ["SURGERY.json", child, "m.gguf"]
    assert "(344,064 B) of weights" in removed.stdout
    assert "(524,288 B) of 2.0 MiB (f16, full-length cache, context 4,096)" in removed.stdout
    assert "llama.cpp: no" in removed.stdout
    assert "attn:1, mlp:2, mlp:3" in run("inspect", child).stdout
    assert json.loads(run("inspect --json").stdout)["name"] == "m.gguf"
    assert "0 at 2-3" in run("diff m.gguf", child).stdout
    assert run("verify --parent m.gguf", child).stdout.startswith("Verified")
    assert json.loads(run("replay SURGERY.json -o again.gguf --json").stdout)["output"] == "again.gguf"
    assert [run("diff --exit-code --json", child, other).exit_code for other in ("again.gguf", "m.gguf")] == [0, 1]
    wrong = run("verify --json --parent again.gguf", child)
    assert (wrong.exit_code, json.loads(wrong.stdout)["ok"]) == (1, False)


def test_a_dry_run_writes_nothing_and_predicts_the_real_one(here):
    dry = json.loads(run("remove --sublayer attn:1 --form stock --json --dry-run").stdout)
    assert listing() == ["m.gguf"]

    real = json.loads(run("remove --sublayer attn:1 --form stock --json --sync").stdout)

    assert {key for key in real if real[key] != dry[key]} == {"dry_run", "parent", "child", "recipe"}
    assert dry["child"]["bytes"] == Path(real["output"]).stat().st_size
    again = run("remove --sublayer attn:1 --dry-run")
    assert (again.exit_code, "would be refused" in again.stderr) == (0, True)


def test_inspect_costs_every_cut_in_both_caches(tmp_path):
    report = json.loads(run("inspect --json --kv-ctx 32768", gemma4_31b(tmp_path / "31b.gguf")).stdout)

    costs = {cost["cut"]: cost for cost in report["cuts"]}
    assert len(costs) == 180
    sizes = ("bytes_freed", "kv_bytes_freed", "kv_window_bytes_freed")
    assert [costs["attn:48"][size] for size in sizes] == [74_319_872, 512 << 20, 16 << 20]
    assert [costs["attn:47"][size] for size in sizes[1:]] == [256 << 20, 256 << 20]
    assert round(report["kv"]["full_bytes"] / 1e6, 1) == 29_527.9


def test_inspect_describes_files_that_cannot_be_cut(tiny):
    broken = run("inspect", tiny(tensors={"blk.1.attn_q.weight": None}))
    projector = run("inspect", tiny(keys={"general.architecture": "clip\x1b[2J"}))

    assert (broken.exit_code, projector.exit_code) == (0, 0)
    assert "blk.1.attn_q.weight is missing" in broken.stdout
    assert "clip\\x1b[2J" in projector.stdout
    assert "\x1b" not in projector.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-m absent.gguf --sublayer attn:1", "absent.gguf does not exist"),
        ("-m notes --sublayer attn:1", "not a GGUF"),
        ("-m short --sublayer attn:1", "1,000 bytes are missing"),
        ("--sublayer attn:4", "numbered 0 to 3"),
        ("--sublayer attn:1 --sublayer attn:1", "listed twice"),
        ("--sublayer attn:1 -o m.gguf", "is the input"),
        ("--sublayer attn:1 -o link", "is the input"),
        ("--sublayer attn:1 -o notes", "already exists"),
        ("--sublayer attn:1 -o .", "is a folder"),
        ("--sublayer attn:1 -o no/child.gguf", "folder no does not exist"),
        ("--sublayer attn:1 -o SURGERY.json", "where the provenance goes"),
        ("--sublayer attn:1 --evidence notes", "not valid JSON"),
        ("--sublayer attn:1 --parent-source /home/me/models", "not a published source"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(here, arguments, cause):
    Path("notes").write_text("some text")
    Path("short").write_bytes(Path("m.gguf").read_bytes()[:-1000])
    Path("link").symlink_to("m.gguf")
    before = listing()

    result = run(f"remove {arguments}")

    assert (result.exit_code, result.stdout, result.stderr.count("\n"), listing()) == (1, "", 1, before)
    assert cause in result.stderr


def test_free_space_is_checked_first(here, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage("."): usage._replace(free=4096))  # noqa: B008

    assert "needs 1.9 MiB and the disk has 4.0 KiB" in run("remove --sublayer attn:1").stderr
    assert listing() == ["m.gguf"]


def test_a_model_in_a_read_only_folder_is_cut_into_another(here, monkeypatch):
    (here / "out").mkdir()
    access = os.access  # permissions do not bind root, who runs most containers
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).resolve() != here and access(path, mode))

    assert "is read-only" in run("remove --sublayer attn:1").stderr
    assert run("remove --sublayer attn:1 -o out/child.gguf").exit_code == 0
    assert listing() == ["m.gguf", "out"]


def fail_midway(monkeypatch, failure):
    chunks = rewrite.ChildStream.chunks

    def failing(stream):
        for number, chunk in enumerate(chunks(stream)):
            if number == 20:
                assert len(list(Path().glob(".*.partial"))) == 1
                failure()
            yield chunk

    monkeypatch.setattr(rewrite.ChildStream, "chunks", failing)


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        (full_disk, 1, "the disk is full, so child.gguf was not written"),
        (lambda: signal.raise_signal(signal.SIGINT), 130, "Interrupted"),
        (lambda: signal.raise_signal(signal.SIGTERM), 130, "Interrupted"),
        (lambda: os.utime("m.gguf", (1, 1)), 1, "changed while it was being read"),
    ],
)
def test_a_failure_midway_leaves_nothing(here, monkeypatch, failure, status, message):
    fail_midway(monkeypatch, failure)

    result = run("remove --sublayer attn:1 -o child.gguf")

    assert (result.exit_code, listing()) == (status, ["m.gguf"])
    assert message in result.stderr


def test_a_file_that_takes_the_name_meanwhile_is_not_overwritten(here, monkeypatch):
    fail_midway(monkeypatch, lambda: Path("child.gguf").write_text("mine"))

    assert "already exists" in run("remove --sublayer attn:1 -o child.gguf").stderr
    assert (listing(), Path("child.gguf").read_text()) == (["child.gguf", "m.gguf"], "mine")


def test_after_a_kill_no_model_has_the_name_and_the_next_run_tidies_up(here):
    dies = "import os, surgery.cli as c, surgery.writing.stream as h; "
    dies += "h.Hasher.hexdigest = lambda _: os._exit(9); c.main()"
    command = "remove --sublayer attn:1 -o child.gguf"

    assert subprocess.run([sys.executable, "-c", dies, *command.split()], check=False).returncode == 9
    assert [Path(name).suffix for name in listing()] == [".partial", ".gguf"]
    assert run(command).exit_code == 0
    assert listing() == ["SURGERY.json", "child.gguf", "m.gguf"]


def test_help_imports_nothing_heavy_and_the_package_never_imports_numba():
    script = (
        "import sys, surgery.cli; assert not {'numpy', 'gguf', 'rich', 'jsonschema', 'pydantic'} & set(sys.modules); "
        "import surgery.provenance.replay, surgery.provenance.verify, surgery.views.inspection, surgery.views.display; "
        "assert not {'numba', 'engine', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_default_name_stays_short_and_distinct(tiny):
    names = [default_output(ModelFile.open(tiny()), parse_cuts(f"attn:{n}" for n in range(s, 90, 2))) for s in (0, 1)]

    assert names[0] != names[1]
    assert all(len(name.name) < 40 for name in names)


def test_a_log_gets_plain_progress_with_the_time_remaining(monkeypatch, capsys):
    clock = iter([0, 5, 30])
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))

    with console.progress("Mapping [red]", 8) as advance:
        advance(1)
        advance(1)

    assert capsys.readouterr().err == "Mapping [red]: 25%, about 1 min 30 s remaining\n"
