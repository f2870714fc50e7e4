"""The manual and the help texts stay true: their commands run, and their options and links exist."""

import re
import shlex
from pathlib import Path

import click
import pytest

from tests.support.commands import PROGRAMS, run
from tests.support.open_files import as_on_windows
from tests.support.sweeps import corpus_file, graded_model
from tests.support.tiny import tiny_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "manifests/README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHAT = {"tokenizer.chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}


def code(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.M | re.S)


def command_lines(page):
    lines = "".join(code(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith((*PROGRAMS, "mkdir "))]


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """A current folder with the two files that the examples start from."""
    monkeypatch.chdir(tmp_path)
    graded_model(tmp_path / "model.gguf", blocks=8, keys=CHAT)
    corpus_file(tmp_path / "my-text.txt", 2500)
    with as_on_windows():
        yield tmp_path


def test_the_walk_ends_with_the_folder_that_it_describes(downloads):
    for words in command_lines("walk.md") + command_lines("reports.md"):
        if words[0] == "mkdir":
            Path(words[1]).mkdir()
        else:
            run(*words)

    promised = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs/walk.md").read_text("utf-8"), re.M)
    assert sorted(path.name for path in (downloads / "publish").iterdir()) == sorted(promised)
    assert all(Path(name).exists() for name in ("model-map/report.html", "model-search/report.html", "card.md"))


def test_the_python_page_runs(downloads, capsys):
    exec("".join(code("python.md", "python")), {})

    assert "envelope experimental, bar met" in capsys.readouterr().out


def test_every_help_has_an_example_of_its_own_command_that_runs(downloads):
    tiny_model(downloads / "moe.gguf", "granitemoe", blocks=1)
    examples = []
    for program, group in PROGRAMS.items():
        for command in ([], *([name] for name in group.commands)):
            example = re.search(r"Example:\n((?: {4}.*\n)+)", run(program, *command, "--help"))
            assert example, (program, command)
            lines = [shlex.split(line) for line in example[1].splitlines()]
            assert all(words[: 1 + len(command)] == [program, *command] for words in lines)
            examples += lines

    makers_first = sorted(examples, key=lambda words: words[1] not in ("remove", "map"))
    for program, name, *arguments in makers_first:
        if name == "serve":  # it runs until it is stopped, as in tests/engine/server
            PROGRAMS[program].commands[name].make_context(name, arguments)
        else:
            run(program, name, *arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_a_pages_commands_have_real_options(page):
    for program, name, *arguments in (words for words in command_lines(page) if words[0] in PROGRAMS):
        if not name.startswith("-") and "--help" not in arguments:
            command = PROGRAMS[program].commands[name]
            assert set(filter(re.compile("--?[a-z]").match, arguments)) <= {
                spelling for option in command.params for spelling in option.opts
            }, arguments


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_commands_page_lists_every_option_with_its_default_and_choices(program):
    page = (ROOT / "docs/commands.md").read_text("utf-8")
    section = page.partition(f"## `{program}`")[2].partition("\n## ")[0]
    listed = {
        (name, *re.findall(r"`(-[\w-]+)", option)): (default.strip(), meaning)
        for option, names, default, meaning in re.findall(r"^\| (`-.*?) \| (.*?) \|(.*?)\|(.*)\|$", section, re.M)
        for name in names.split(", ")
    }
    real = {
        (name, *option.opts): option
        for name, command in PROGRAMS[program].commands.items()
        for option in command.params
        if isinstance(option, click.Option) and not option.hidden
    }

    assert set(listed) == set(real)
    assert all(f"| `{program} {name}` |" in page for name in PROGRAMS[program].commands)
    for key, option in real.items():
        default, meaning = listed[key]
        if isinstance(option.default, str | int | float) and not option.is_flag:
            assert default == str(option.default), key
        assert all(f"`{choice}`" in meaning for choice in getattr(option.type, "choices", ())), key


def broken_links(page):
    def prose(path):
        return re.sub(r"^ *```.*?^ *```", "", path.read_text("utf-8"), flags=re.M | re.S)

    def anchors(path):
        headings = re.findall(r"^#+ (.*)", prose(path), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    return [
        name + anchor
        for name, anchor in re.findall(r"\]\(([^):#]*)(#[^)]*)?\)", prose(page))
        if not (target := page.parent / name if name else page).exists()
        or (anchor and anchor[1:] not in anchors(target))
    ]


def test_every_relative_link_and_anchor_resolves(tmp_path):
    sample = tmp_path / "page.md"
    sample.write_text("# A `b`\n```sh\n# c\n```\n[1](#a-b) [2](page.md#a-b) [3](#c) ![4](gone.png)")

    assert broken_links(sample) == ["#c", "gone.png"]
    assert {page: links for page in PAGES if (links := broken_links(page))} == {}
