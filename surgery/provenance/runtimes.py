"""Which runtimes load a file, judged from its anatomy."""

from typing import TypedDict

from surgery.anatomy import Anatomy
from surgery.anatomy.families import UNKNOWN, Role


class Runtime(TypedDict):
    name: str
    loads: str  # yes, no or untested
    note: str


def runtimes(anatomy: Anatomy) -> list[Runtime]:
    verdicts = {"gguf-engine": _engine(anatomy), "llama.cpp": _llama_cpp(anatomy), "xyntetik-runner": _runner(anatomy)}
    return [Runtime(name=name, loads=loads, note=note) for name, (loads, note) in verdicts.items()]


def _engine(anatomy: Anatomy) -> tuple[str, str]:
    if anatomy.family is UNKNOWN:
        return "no", f"it does not know the architecture {anatomy.architecture}"
    return "yes", ""


def _llama_cpp(anatomy: Anatomy) -> tuple[str, str]:
    refusal = "no", "it does not read declared cuts; write --form stock for it"
    if anatomy.family.idle_attention != "dropped":
        if anatomy.absent or any(block.is_linear for block in anatomy.blocks):
            return refusal
        if anatomy.family is UNKNOWN:
            return "untested", "it should, if it runs other models of this architecture"
        return "yes", ""
    for block in anatomy.blocks:
        if (not block.has_attention and block.named(Role.ATTENTION_NORM)) or (
            not block.has_mlp and block.named(Role.MLP_NORM)
        ):
            return refusal
        if block.has_attention and not block.has_mlp:
            return "no", f"it loads, but silently skips the attention of block {block.index}, which has no MLP"
    return ("yes", "") if anatomy.blocks[0].has_attention and anatomy.blocks[-1].has_mlp else refusal


def _runner(anatomy: Anatomy) -> tuple[str, str]:
    if anatomy.family.idle_attention == "dropped":
        return "no", f"it does not know the {anatomy.architecture} architecture"
    if any(block.is_linear for block in anatomy.blocks):
        return "no", "it refuses linear blocks"
    if len({block.heads for block in anatomy.blocks} - {0}) > 1:
        return "no", "it refuses unequal head counts"
    return "untested", "versions that have --remove-sublayer read this declaration" if anatomy.absent else ""
