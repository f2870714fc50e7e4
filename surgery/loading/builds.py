"""The builds of llama.cpp that the tests run, and what in a file calls for the later one."""

from collections.abc import Iterator
from typing import NamedTuple

from surgery.anatomy import Anatomy, gemma3_slides

OLDER_BUILD, NEWER_BUILD = 9222, 11549
WINDOW_PATTERN = "attention.sliding_window_pattern"


class Need(NamedTuple):
    build: int  # the oldest known to meet it
    reason: str  # what the older build does instead, as a clause
    silent: bool  # the older build loads the file, and computes another model


def needs(anatomy: Anatomy) -> Iterator[Need]:
    family, blocks = anatomy.family, anatomy.blocks
    if family.windows == "period" and anatomy.get(f"{anatomy.architecture}.attention.sliding_window"):
        pattern = anatomy.get(f"{anatomy.architecture}.{WINDOW_PATTERN}")
        if [bool(block.window) for block in blocks] != gemma3_slides(pattern, len(blocks), family.window_period):
            yield Need(NEWER_BUILD, f"build {OLDER_BUILD} ignores an array in {WINDOW_PATTERN}", silent=True)


def oldest_build(anatomy: Anatomy) -> int:
    """Of a file that llama.cpp runs at all."""
    return max((need.build for need in needs(anatomy)), default=OLDER_BUILD)
