"""The process in which Jinja templates run. It is started as a script, and imports nothing of this project.

Requests and replies are pickled on stdin and stdout. It ends itself when a request runs out of time.
"""

import faulthandler
import json
import pickle
import signal
import sys
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    sys.path[:] = pickle.load(requests)
    _compile("")
    reply = ("ready", "")
    while True:
        pickle.dump(reply, replies)
        replies.flush()
        _limit_memory(None)
        try:
            source, seconds, memory, longest, variables = pickle.load(requests)
        except EOFError:
            return
        faulthandler.dump_traceback_later(seconds, exit=True)  # its thread needs no GIL, so it ends any operation
        _limit_memory(memory)
        reply = _render(source, pickle.loads(variables), longest)
        faulthandler.cancel_dump_traceback_later()


def _render(source: str, variables: Mapping[str, Any], longest: int) -> tuple[str, str]:
    outcome, pieces, length = "invalid", [], 0
    try:
        template = _compile(source)
        outcome = "raised"
        for piece in template.generate(variables, raise_exception=_raise_exception):
            pieces.append(piece)
            length += len(piece)
            if length > longest:
                return "too long", ""
        return "text", "".join(pieces)
    except MemoryError:
        return "too large", ""
    except Exception as error:  # a template is a program from the file, and can raise anything
        return outcome, str(error)[:300]


def _limit_memory(more: int | None) -> None:
    if sys.platform == "linux":  # other systems have no such limit, or do not enforce it
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_AS)
        size = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize() + more if more else hard
        resource.setrlimit(resource.RLIMIT_AS, (hard if 0 <= hard < size else size, hard))


@lru_cache(maxsize=8)
def _compile(source: str) -> Any:
    """In the dialect that templates are written for, which is that of `transformers`."""
    from jinja2 import ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


if __name__ == "__main__":
    serve()
