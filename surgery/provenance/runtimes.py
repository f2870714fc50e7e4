"""Which runtimes load a file, judged from its whole header."""

from typing import Literal

from typing_extensions import TypedDict

from surgery.anatomy import Anatomy
from surgery.loading import builds, engine, llama_cpp, ollama, runner

_JUDGES = {
    "gguf-engine": engine.judge,
    "llama.cpp": llama_cpp.judge,
    "xyntetik-runner": runner.judge,
    "Ollama 0.24": ollama.judge_earlier,
    "Ollama 0.30 and later": ollama.judge_current,
}


class Runtime(TypedDict):
    name: str
    loads: Literal["yes", "no", "untested"]
    note: str


def runtimes(anatomy: Anatomy) -> list[Runtime]:
    verdicts = {name: judge(anatomy) for name, judge in _JUDGES.items()}
    return [Runtime(name=name, loads=loads, note=note) for name, (loads, note) in verdicts.items()]


def oldest_llama_cpp(anatomy: Anatomy) -> int | None:
    """The oldest build known to run the file rightly. Older ones were not tried."""
    return builds.oldest_build(anatomy) if llama_cpp.judge(anatomy).loads == "yes" else None
