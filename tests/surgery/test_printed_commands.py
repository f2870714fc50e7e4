"""Printed commands are run in real POSIX shells, and read by the documented rules of cmd.exe and the C runtime."""

import os
import random
import re
import sys
from pathlib import Path

import click
import pytest

from surgery.support import console
from surgery.support.console import command_line, show_command
from tests.support.shell import words_in_a_shell

SHARED = [
    "a b",
    "a\xa0b",
    "模型\u3000一",
    "a\u202fb",
    "it's",
    "a&b|c<d>e^f",
    "(a);b",
    "50%",
    "%PATH%",
    "a%PATH:a=b%%OS%",
]
SHARED += ["[a]*?", "#a", "~a", "=a", "{a,b}", "", r"C:\my models\a.gguf", "می\u200cخواهم"]
APART = ['a"b&c', "$HOME", "`id`", "a!b", "folder\\", r"\\host\share", '\\"%OS%"']
UNSHOWABLE = ["a\x1b[2Jb", "-a\nb\n", "a\u202eb%s'\\", os.fsdecode(b"caf\xe9")]


def random_words(count):
    rng = random.Random(0)
    return ["".join(rng.choices([*"a \xa0\"'\\%$`!&^=-", "OS"], k=rng.randint(1, 8))) for _ in range(count)]


def in_cmd(line):
    assert not re.search(r"%(PATH|OS)(:[^%]*)?%", line), "a variable is expanded"
    assert not re.search("[&|<>^()]", "".join(line.split('"')[::2])), "an operator is outside quotes"
    words, is_quoted, rest = [""], False, line
    while rest:
        if match := re.match(r'(\\+)"', rest):
            pairs, odd = divmod(len(match[1]), 2)
            words[-1] += "\\" * pairs + '"' * odd
            rest = rest[len(match[1]) + odd :]
        elif is_quoted and rest.startswith('""'):
            words[-1], rest = words[-1] + '"', rest[2:]
        else:
            character, rest = rest[0], rest[1:]
            if character == '"':
                is_quoted = not is_quoted
            elif character == " " and not is_quoted:
                words.append("")
            else:
                words[-1] += character
    return words


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_posix_shell_gets_every_word_back(shell):
    words = [*SHARED, *APART, *UNSHOWABLE, *random_words(500)]

    assert words_in_a_shell(command_line(words, for_cmd=False), shell) == words


def test_cmd_gets_every_word_back():
    words = [*SHARED, *APART, *random_words(500)]

    assert in_cmd(command_line(words, for_cmd=True)) == words


def test_one_line_serves_both_for_ordinary_names():
    assert command_line(SHARED, for_cmd=True) == command_line(SHARED, for_cmd=False)
    assert command_line(["surgery", "--sublayer", "attn:1,mlp:2", "a b"]) == 'surgery --sublayer attn:1,mlp:2 "a b"'


def test_what_is_shown_is_what_runs(capsys):
    show_command([*SHARED, Path("-a"), Path("~b"), Path("hf:c")], "Next: ")

    assert words_in_a_shell(capsys.readouterr().out.removeprefix("Next: ")) == [*SHARED, "./-a", "./~b", "./hf:c"]


@pytest.mark.parametrize("for_cmd", [False, True])
def test_no_control_character_reaches_the_terminal(for_cmd):
    assert command_line([word.rstrip() for word in UNSHOWABLE], for_cmd=for_cmd).isprintable()


def test_on_windows_only_wildcards_are_expanded(monkeypatch, tmp_path):
    for name in ("a.gguf", "[a].gguf"):
        (tmp_path / name).touch()
    group = console.Commands(
        commands=[click.Command("echo", params=[click.Argument(["words"], nargs=-1)], callback=dict)]
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(console, "ON_WINDOWS", True)
    monkeypatch.setattr(sys, "argv", ["surgery", "echo", "[a].gguf", "$PATH", "*.gguf"])

    assert group.main(standalone_mode=False)["words"] == ("[a].gguf", "$PATH", "[a].gguf", "a.gguf")
