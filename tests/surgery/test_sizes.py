import click
import pytest
from click.testing import CliRunner

import surgery
from ablation.cli import main as ablate
from ablation.fit.options import FitOptions
from ablation.settings import Settings
from surgery.support.errors import SurgeryError
from surgery.support.sizes import ByteSize, TokenCount, parse_size
from tests.support.commands import PROGRAMS

GIB = 1 << 30
FILES = "model.gguf", "out.gguf"


@pytest.fixture
def asked(monkeypatch):
    """What `ablate fit` makes of some options."""
    seen = []

    def record(options):
        seen.append(options)
        raise click.exceptions.Exit

    def ask(*words):
        result = CliRunner().invoke(ablate, ["fit", *words, "-o", "out.gguf"])
        return seen.pop() if seen else result.output

    monkeypatch.setattr("ablation.fit.forecast.foresee", record)
    return ask


@pytest.mark.parametrize(
    ("typed", "memory", "file"),
    [
        ("4G", 4 * GIB, 4 * GIB),
        ("4GiB", 4 * GIB, 4 * GIB),
        ("12Gi", 12 * GIB, 12 * GIB),
        (".5G", GIB // 2, GIB // 2),
        ("4GB", 4 * GIB, 4_000_000_000),
        (" 4.1\xa0gb", int(4.1 * GIB), 4_100_000_000),
        ("150kB", 150 << 10, 150_000),
        ("100B", 100, 100),
    ],
)
def test_only_a_files_gb_is_decimal(typed, memory, file):
    assert (parse_size(typed), parse_size(typed, decimal=True)) == (memory, file)


@pytest.mark.parametrize("typed", ["8000", "", ".", "0", "0G", "-1G", "1e9", "8 gigs", "1,5G", "nanG", "4iB"])
def test_a_size_without_a_number_or_a_unit_is_refused(typed):
    with pytest.raises(click.BadParameter, match="such as 8G"):
        ByteSize()(typed)


def test_a_unit_may_be_a_word_of_its_own(asked):
    options = asked("--budget", "12", "GB", "--budget=.5", "Gi", "--memory", "2", "g")

    assert (options.budget, options.memory) == ((12 * GIB, GIB // 2), 2 * GIB)
    assert asked("--file-size", "4", "GB").file_size == (4_000_000_000,)
    assert "unexpected extra argument" in asked("--folder", "12", "GB")


@pytest.mark.parametrize("words", [("--budget", "12"), ("--file-size", "4.5"), ("--memory", "2")])
def test_a_small_bare_number_is_taken_for_a_forgotten_unit(asked, words):
    assert f"Did you mean {words[1]}G?" in asked(*words)


def test_counts_of_tokens_take_k(asked):
    options = asked("--kv-ctx", "32k", "--ctx", "1.5K", "--positions", "1M", "--fit-positions", "700")

    assert (options.kv_ctx, options.fit_positions) == (32768, 700)
    assert (options.ctx, options.positions) == (1536, 1 << 20)
    assert "is not a valid count" in asked("--kv-ctx", "32x")


def test_python_takes_the_same_sizes():
    assert FitOptions(*FILES, file_size=["4GB", "4G", 5000]).file_size == (4_000_000_000, 4 * GIB, 5000)
    assert FitOptions(*FILES, budget="12 GB").budget == (12 * GIB,)
    assert FitOptions(*FILES, fit_positions="2k").fit_positions == 2048
    with pytest.raises(SurgeryError, match="Did you mean 12G"):
        FitOptions(*FILES, budget=12)


def test_every_count_of_tokens_takes_k(tiny):
    options = [
        option for group in PROGRAMS.values() for command in group.commands.values() for option in command.params
    ]
    counts = [option for option in options if option.name.endswith(("ctx", "positions", "tokens"))]
    settings = Settings(ctx="1k", positions="2k", memory="1G")

    assert {type(option.type) for option in counts} == {TokenCount}
    assert (settings.ctx, settings.positions, settings.memory) == (1024, 2048, GIB)
    assert FitOptions(*FILES, kv_ctx="32k").kv_ctx == 32768
    assert surgery.remove(tiny(), "attn:1", dry_run=True, kv_ctx="32k").record["kv"]["context"] == 32768
