"""Fills the templates, in which no value can become markup."""

import re
from collections.abc import Callable, Iterable
from pathlib import PureWindowsPath
from typing import Any

import jinja2
from markupsafe import Markup

from ablation.documents import apps
from ablation.documents.llama_server import memory_in_words
from ablation.probes.recall import recall_warning
from surgery.plan.edits import summarise
from surgery.provenance.results import Measurement, ModelRecord
from surgery.support.console import as_file, command_line, human_bytes, printable

NOT_MEASURED = "not measured"
_HARMLESS = "\n\t\xa0\u3000\u200c\u200d"  # spaces and joiners, which some scripts need


def environment(escape: Callable[[str], str], *, html: bool) -> jinja2.Environment:
    """Every value loses its control and direction characters, and then goes through `escape`, unless it is Markup."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ablation.report"),
        autoescape=html,
        finalize=lambda value: value if isinstance(value, Markup) else escape(printable(value, keep=_HARMLESS)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {
        "size": human_bytes,
        "whole": _formatted(","),
        "nats": nats,
        "percent": _formatted(".2%"),
        "figure": _formatted(".4g"),
        "chance": _formatted(".2g"),
        "printable": printable,
        "command": command,
        "local": local,
        "summarise": summarise,
        "memory_in_words": memory_in_words,
        "with_cache": with_cache,
        "with_mixer": with_mixer,
        "recall_warning": recall_warning,
    }
    templates.globals["apps"] = apps
    return templates


def with_cache(measurement: Measurement) -> str:
    """The end of a clause, which is empty for the usual cache."""
    kv_type = measurement["protocol"].get("kv_type")
    return f" with a {kv_type} KV cache" if kv_type else ""


def with_mixer(cut: str, model: ModelRecord) -> str:
    """`attn:2 (delta net)` in a model with several kinds of mixer, and otherwise the cut alone."""
    mixers = enumerate(model.get("mixers", ()))
    named = {f"{kind}:{block}": mixer for block, mixer in mixers for kind in ("attn", "block") if mixer}
    return f"{cut} ({named[cut]})" if cut in named else cut


def command(words: Iterable[object]) -> Markup:
    """A line to paste into a shell, for a web page."""
    return Markup.escape(command_line(list(map(str, words))))


def local(name: str) -> str:
    """A recorded name as an argument that can only mean a file in the current folder."""
    return as_file(PureWindowsPath(name).name if re.search(r"[/\\]", name) else name)


def nats(value: Any) -> str:
    """Four decimals, unless they would show nothing."""
    return _formatted(".1e" if isinstance(value, float) and 0 < abs(value) < 5e-5 else ".4f")(value)


def _formatted(spec: str) -> Callable[[Any], str]:
    return lambda value: NOT_MEASURED if value is None or isinstance(value, jinja2.Undefined) else format(value, spec)
