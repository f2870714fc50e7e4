"""The three programs, run in this process."""

from click.testing import CliRunner

import ablation.cli
import engine.cli
import surgery.cli

PROGRAMS = {"surgery": surgery.cli.main, "gguf-engine": engine.cli.main, "ablate": ablation.cli.main}


def run(program, *arguments):
    """The standard output of a command that must succeed."""
    result = CliRunner().invoke(PROGRAMS[program], arguments, catch_exceptions=False)
    assert result.exit_code == 0, (arguments, result.output)
    return result.stdout
