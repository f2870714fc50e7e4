"""Fills a card's template, in which no value can become Markdown, HTML or a link."""

import re
from collections.abc import Iterable, Mapping, Sequence

import yaml
from markupsafe import Markup

from ablation.report.templating import environment, local
from surgery.provenance.documents import FileName
from surgery.sources.hub_names import name_on_the_hub
from surgery.support.console import command_line, printable

# What Markdown, HTML or a formula gives a meaning to, and the marks at which an address would become a link.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$#@!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.IGNORECASE)


def render(template: str, **values: object) -> str:
    templates = environment(_escaped, html=False)
    templates.filters |= {"code": _code, "commands": _commands, "verbatim": _verbatim, "for_readers": for_readers}
    templates.filters["unbroken"] = lambda text: Markup(_escaped(text).replace(" ", "&nbsp;"))
    return templates.get_template(template).render(values)


def front_matter(
    licence: str | None,
    source: str | None,
    *,
    is_pruned: bool,
    is_requantised: bool = False,
    more: Mapping[str, object] | None = None,
) -> Markup:
    fields = {
        "license": licence,
        "base_model": source,
        "base_model_relation": source and is_requantised and "quantized",
        "library_name": "gguf",
        "pipeline_tag": "text-generation",
        "tags": ["gguf", "pruned", "gguf-surgery"] if is_pruned else ["gguf", "gguf-surgery"],
        **(more or {}),
    }
    return Markup(yaml.safe_dump({key: value for key, value in fields.items() if value}))


def for_readers(model: FileName) -> str:
    """A recorded model as an argument: by its name on the Hub, since no reader has the publisher's cache."""
    return name_on_the_hub(model.get("source"), model.get("revision"), model["name"]) or local(model["name"])


def _escaped(text: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _fence(text: str, least: int) -> str:
    """More backticks than any run in the text."""
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _code(value: object) -> Markup:
    text = printable(value)
    space = " " if "`" in text else ""
    return Markup(f"{_fence(text, 1)}{space}{text}{space}{_fence(text, 1)}")


def _commands(commands: Iterable[Sequence[str]]) -> Markup:
    """A card is read on any machine, so cmd.exe gets lines of its own where it needs other quotes."""
    listed = list(commands)
    posix, cmd = ("\n".join(command_line(words, for_cmd=for_cmd) for words in listed) for for_cmd in (False, True))
    if posix == cmd:
        return Markup(_block("sh", posix))
    return Markup(f"{_block('sh', posix)}\n\nIn cmd.exe:\n\n{_block('bat', cmd)}")


def _verbatim(text: str) -> Markup:
    return Markup(_block("text", printable(text, keep="\n\t")))


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
