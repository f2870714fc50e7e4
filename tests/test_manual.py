"""The manual and the help texts stay true: their commands run, and their options and links exist."""

import re
import shlex
from pathlib import Path

import click
import pytest

from testkit import llama_cpp
from testkit.serving import llama_serving
from tests.support.commands import PROGRAMS, run
from tests.support.fitting import FASTEST, other_text, size_at
from tests.support.open_files import as_on_windows
from tests.support.sweeps import corpus_file, graded_model
from tests.support.tiny import tiny_model

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "manifests/README.md", *MANUAL]
CHAT = {"tokenizer.chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}"}


def code(page, language, start=""):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"^```(?:{language})\n(.*?)^```", text[text.index(start) :], re.M | re.S)


def command_lines(page, language="sh", start=""):
    """On a page whose examples are run, a `console` block is one that needs a download."""
    lines = "".join(code(page, language, start)).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith((*PROGRAMS, "mkdir "))]


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """A current folder with the two files that the examples start from."""
    monkeypatch.chdir(tmp_path)
    graded_model(tmp_path / "model.gguf", blocks=8, keys=CHAT)
    corpus_file(tmp_path / "my-text.txt", 2500)
    with as_on_windows():
        yield tmp_path


def follow(words):
    if words[0] == "mkdir":
        return Path(words[1]).mkdir()
    return run(*words)


def test_the_guide_ends_with_a_fitted_file_that_llama_cpp_serves(downloads):
    size = size_at("model.gguf", 6)
    stand_ins = {"hf:HuggingFaceTB/SmolLM2-135M-Instruct": "model.gguf", "90M": str(size)}
    lines = [[stand_ins.get(word, word) for word in words] for words in command_lines("guide.md")]
    printed = {words[1]: follow(words) for words in lines}

    guide = (ROOT / "docs/guide.md").read_text("utf-8")
    promised = re.findall(r"^\| `(.+?)` \|", guide, re.M)
    assert sorted(path.name for path in Path("publish").iterdir()) == sorted(promised)
    assert 0.9 * size < Path("publish/fitted.gguf").stat().st_size <= size
    assert Path("results/report.html").exists() and "preset" in printed["fit"]

    command = printed["fit"].splitlines()[-1]
    assert f"```sh\n{command.replace('-c 256', '-c 4096')}\n```" in guide  # the tiny model's context is shorter
    program, *arguments = shlex.split(command)
    with llama_serving([llama_cpp.program(program), *arguments, "--threads", 1]) as server:
        status, reply = server.ask("/completion", {"prompt": "Why", "n_predict": 4, "grammar": "root ::= [a-z]{9}"})
    assert (status, reply["tokens_predicted"]) == (200, 4)


def test_the_examples_of_publishing_run(downloads):
    other_text(downloads / "wiki.test.raw")
    Path("questions.jsonl").write_text('{"question": "2 + 2 =", "choices": ["3", "4"], "answer": 1}')
    stand_ins = {
        "hf:ibm-granite/granite-3.1-1b-a400m-instruct": "model.gguf",
        "hf:someone/granite-GGUF:Q4_K_M": "model.gguf",
    }
    quickly = {"fit": ["--corpus", "my-text.txt", *map(str, FASTEST)], "publish": ["--license", "mit"]}
    for words in command_lines("publishing.md"):
        printed = follow([stand_ins.get(word, word) for word in words] + quickly[words[1]])

    assert printed.splitlines()[-1] in (ROOT / "docs/publishing.md").read_text("utf-8")


def test_the_examples_of_pruning_and_of_what_follows_it_run(downloads):
    later = [command_lines("surgery.md", start="## Verifying"), command_lines("measuring.md", start="## Reports")]
    for words in command_lines("pruning.md") + later[0] + later[1]:
        follow(words)

    written = ("model-map/report.html", "smaller.gguf", "smaller-search/report.html", "card.md", "score.html")
    assert [name for name in written if not Path(name).exists()] == []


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
    for program, name, *arguments in (words for words in command_lines(page, "sh|console") if words[0] in PROGRAMS):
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
    assert all(f"| [`{program} {name}`](" in page for name in PROGRAMS[program].commands)
    for key, option in real.items():
        default, meaning = listed[key]
        if isinstance(option.default, str | int | float) and not option.is_flag:
            assert default == str(option.default), key
        assert all(f"`{choice}`" in meaning for choice in getattr(option.type, "choices", ())), key


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.M | re.S)


def resolves(target, anchor):
    if not target.exists() or not anchor:
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.M)
    return anchor[1:] in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    links = re.findall(r"\]\(([^):#]*)(#[^)]*)?\)", prose(page))
    return [name + anchor for name, anchor in links if not resolves(page.parent / name if name else page, anchor)]


def test_every_relative_link_and_anchor_resolves(tmp_path):
    sample = tmp_path / "page.md"
    sample.write_text("# A `b`\n```sh\n# c\n```\n[1](#a-b) [2](page.md#a-b) [3](#c) ![4](gone.png)")

    assert broken_links(sample) == ["#c", "gone.png"]
    assert {page: links for page in PAGES if (links := broken_links(page))} == {}


def test_every_page_that_the_code_names_exists():
    folders = ("surgery", "engine", "ablation", "benchmarks", "testkit", "tests", "manifests/schemas")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*")]
    texts = [file.read_text("utf-8") for file in files if file.suffix in (".py", ".toml", ".json", ".html", ".md")]
    named = set(re.findall(r"(docs/[\w-]+\.md)(#[\w-]+)?", "\n".join(texts)))

    assert named
    assert [name + anchor for name, anchor in named if not resolves(ROOT / name, anchor)] == []


def test_every_file_that_the_page_on_the_code_names_exists():
    folders = ("surgery", "engine", "ablation", "benchmarks", "testkit", "tests", "manifests")
    paths = [f"/{path.relative_to(ROOT).as_posix()}" for folder in folders for path in (ROOT / folder).glob("**/*")]
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", prose(ROOT / "docs/code.md"))) - {f"{f}/" for f in folders}

    assert len(named) > 50
    assert [name for name in named if not any(path.endswith("/" + name.rstrip("/")) for path in paths)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[\w+\]\(docs/(.+?)\)", prose(ROOT / "README.md"), re.M)

    assert sorted(listed) == [page.name for page in MANUAL]
