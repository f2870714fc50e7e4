"""Keeps the names of the files inside a corpus's folders out of the results that get published."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ablation.corpus.folders import entries, is_ours
from ablation.settings import Settings

OWN_TEXT = "the publisher's text"  # what a corpus of the user's is called where it is published


def without_file_names(warnings: Sequence[str], settings: Settings) -> list[str]:
    """The paths that the user typed keep their names, which say what a figure was measured on."""
    given = [settings.corpus] if isinstance(settings.corpus, str | Path) else settings.corpus
    folders = filter(Path.is_dir, (Path(os.path.expanduser(path)) for path in given))  # noqa: PTH111 - as when read
    said = "\n".join(warnings)
    named = [
        name
        for folder in folders
        for file in entries(folder)
        if (name := file.relative_to(folder).as_posix()) in said and not is_ours(file)
    ]
    if not named:
        return list(warnings)
    longest_first = "|".join(map(re.escape, sorted(named, key=len, reverse=True)))
    return [re.sub(rf"(?<![\w/-])({longest_first})(?![\w/-])", "a file", warning) for warning in warnings]
