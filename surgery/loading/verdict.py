"""Whether a runtime runs a file as the model that it describes: to load it and compute another is a "no"."""

from typing import Literal, NamedTuple


class Verdict(NamedTuple):
    loads: Literal["yes", "no", "untested"]
    note: str = ""


YES = Verdict("yes")


def no(reason: str) -> Verdict:
    return Verdict("no", reason)
