"""Running a Jinja template within limits of time, memory and output.

Jinja's sandbox limits only what a template can reach. Nothing can stop `"x" * 10**11` or `9 ** 9 ** 9` from inside the
process that computes it, so templates run in one other process, which is kept for as long as they behave.
"""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError

# Each limit is for a short conversation, and grows with its size.
SECONDS = 5.0
MEMORY = 256 << 20
LONGEST = 1 << 18  # characters


class RaisedError(Exception):
    """The template would not take these variables. Others may do."""


class BrokenError(Exception):
    """The template is of no use. The message continues "the template"."""


def run(source: str, variables: Mapping[str, Any]) -> str:
    packed = pickle.dumps(variables)
    size = len(packed) + len(source)
    seconds, memory, longest = SECONDS * (1 + size / 2**18), MEMORY + 64 * size, LONGEST + 16 * size
    match _worker.ask((source, seconds, memory, longest, packed)):
        case "text", text:
            return text
        case "raised", message:
            raise RaisedError(message)
        case "invalid", message:
            raise BrokenError(f"is not valid Jinja: {message!r}")
        case "too long", _:
            raise BrokenError(f"wrote more than {longest:,} characters for one conversation")
        case "too large", _:
            raise BrokenError(f"took more than {human_bytes(memory)} of memory for one conversation")
    raise BrokenError(f"did not finish one conversation in {seconds:.0f} seconds")


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def ask(self, request: object) -> tuple[str, str] | None:
        """None if the process ended instead of replying."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            return self._exchange(request)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                process.kill()

    def forget(self) -> None:
        """After a fork, the process and the lock are the parent's."""
        self._process, self._lock = None, threading.Lock()

    def _start(self) -> None:
        self.stop()
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("worker.py"))]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        if self._exchange(sys.path) is None:
            raise SurgeryError("chat templates run in a second process, and this Python could not start one.")

    def _exchange(self, request: object) -> tuple[str, str] | None:
        assert self._process and self._process.stdin and self._process.stdout
        reply = None
        try:
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                pickle.dump(request, self._process.stdin)
                self._process.stdin.flush()
                reply = pickle.load(self._process.stdout)
        finally:
            if reply is None:  # after Ctrl-C too, or the next request would read this one's reply
                self.stop()
        return reply


_worker = _Worker()
atexit.register(_worker.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_worker.forget)
