"""Windows' rule, on Linux: a file that is open or mapped cannot be deleted, renamed or replaced."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch


def _in_use():
    used = {line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            used.add(str(descriptor.readlink()))
    return used


@contextmanager
def as_on_windows():
    """Fails afterwards, since the code under test may swallow an error. Lock files are their library's business."""
    refused = []

    def checked(function):
        def call(*paths, **options):
            folder = options.get("dir_fd")
            names = {os.path.realpath(Path(f"/proc/self/fd/{folder}" if folder else "", os.fsdecode(p))) for p in paths}
            refused.extend(name for name in names & _in_use() if not name.endswith(".lock"))
            return function(*paths, **options)

        return call

    guarded = ("unlink", "remove", "rename", "replace") if Path("/proc/self/maps").exists() else ()
    with patch.dict(vars(os), {name: checked(getattr(os, name)) for name in guarded}):
        yield
    assert refused == []
