import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform == "win32", reason="no program can shorten a mapped file")
def test_a_shortened_map_is_caught_again_after_a_library_took_the_signal(tmp_path):
    (tmp_path / "file").write_bytes(b"x" * 100_000)
    script = """
import os, pathlib, signal, sys
from surgery.model_file.mapping import MappedFile, catch_bus_errors_again
mapped = MappedFile.open(pathlib.Path(sys.argv[1]))
signal.signal(signal.SIGBUS, signal.SIG_DFL)
catch_bus_errors_again()
os.truncate(sys.argv[1], 0)
print(mapped[90_000], mapped.has_changed())
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "file"], capture_output=True, text=True)
    assert done.stdout == "0 True\n"
