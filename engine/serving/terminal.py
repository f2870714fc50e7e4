"""A conversation in the terminal, through the scheduler and the replies that the server uses."""

import secrets
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import click

from engine.generation.job import Delta, Job, JobSettings
from engine.generation.model import Model
from engine.generation.penalties import Penalties
from engine.generation.scheduler import Scheduler
from engine.sampling import Sampling
from engine.serving.chat import Chat
from surgery.support.console import printable, say, warn
from surgery.support.errors import SurgeryError

_HELP = "Ctrl-C stops a reply. A line that ends in \\ goes on. /clear starts afresh, and /exit or Ctrl-D leaves."


def write_generated(text: str) -> None:
    """A model must not send escape sequences to a terminal; a pipe gets its text unchanged."""
    sys.stdout.write(printable(text, keep="\n\t\u200c\u200d") if sys.stdout.isatty() else text)
    sys.stdout.flush()


def write_line(pieces: Iterable[str]) -> None:
    """The line is ended and flushed whatever stops it, so that no message runs on from the text."""
    has_begun = False
    try:
        for piece in pieces:
            has_begun = True
            write_generated(piece)
    finally:
        if has_begun:
            write_generated("\n")


class TerminalChat:
    """With a `seed` of None, each reply draws its own."""

    def __init__(
        self,
        model: Model,
        scheduler: Scheduler,
        system: str | None,
        max_tokens: int | None,
        sampling: Sampling,
        seed: int | None,
    ) -> None:
        self._scheduler, self._suppressed = scheduler, model.tokenizer.suppressed_ids
        self._chat = Chat(model.network.file, model.tokenizer)
        self._max_tokens, self._sampling, self._seed = max_tokens, sampling, seed
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, Any]] = []
        self._warned: set[str] = set()
        self._chat.begin([*self._opening, {"role": "user", "content": "Hello"}])  # refuses a model with no template

    def hold(self) -> None:
        """Until the input ends. At a terminal a refused message is only left out; in a pipe it ends the command."""
        is_typed = sys.stdin.isatty()
        if is_typed:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # it must not pass for a Ctrl-C, which ends nothing
            with suppress(ImportError):  # Windows has none, and its console edits lines itself
                import readline  # noqa: F401 (importing it gives `input` editing and a history)
            say(_HELP)
        for text in _messages(is_typed):
            if text.strip() == "/exit":
                return
            if text.strip() == "/clear":
                self._turns.clear()
            elif text.strip():
                try:
                    self._answer(text)
                except SurgeryError as error:
                    if not is_typed:
                        raise
                    say(f"Error: {error}")

    def _answer(self, text: str) -> None:
        message, scheduler = {"role": "user", "content": text}, self._scheduler
        reply = self._chat.begin([*self._opening, *self._turns, message], max_tokens=self._max_tokens)
        warn(note for note in reply.notes if note not in self._warned)
        self._warned.update(reply.notes)
        if (room := scheduler.context - len(reply.prompt)) < 1:
            raise SurgeryError(
                f"the conversation would have {len(reply.prompt):,} tokens, which leaves no room in a context of "
                f"{scheduler.context:,}. Start afresh with /clear, or give a larger --ctx."
            )
        sampling = replace(self._sampling, seed=secrets.randbits(64) if self._seed is None else self._seed)
        job = Job(reply, JobSettings(min(room, self._max_tokens or room), sampling, Penalties()), self._suppressed)
        shown = _Shown()
        with _interrupt_cancels(job):
            scheduler.submit([job])
            while not job.done:
                scheduler.step()
                while job.pieces:
                    for delta in job.pieces.popleft().deltas:
                        shown.add(delta)
        write_generated("\n")
        if job.error:
            raise job.error
        if job.cancelled:
            self._turns += [message, {"role": "assistant", "content": shown.content}] if shown.content else []
            return
        self._turns += [message, reply.message()]
        if reply.finish_reason == "length":
            limit = "-n" if job.generated_tokens < room else "--ctx"
            say(f"The reply was cut after {job.generated_tokens:,} tokens, by {limit}.")


class _Shown:
    """Prints a reply. Reasoning goes to stderr, dimmed, so that a pipe gets the answer alone."""

    def __init__(self) -> None:
        self.content, self._is_reasoning = "", False

    def add(self, delta: Delta) -> None:
        if thought := delta.get("reasoning_content"):
            click.secho(printable(thought, keep="\n\t"), dim=True, nl=False, err=True)
            self._is_reasoning = True
        if text := delta.get("content"):
            if self._is_reasoning:
                say("\n")
            self.content, self._is_reasoning = self.content + text, False
            write_generated(text)


def _messages(is_typed: bool) -> Iterator[str]:
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if is_typed else "")
        except EOFError:
            write_generated("\n" if is_typed else "")
            yield "\n".join(lines)
            return
        except KeyboardInterrupt:
            if not is_typed:
                raise
            say("\nType /exit or Ctrl-D to leave.")
            lines = []
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []


@contextmanager
def _interrupt_cancels(job: Job) -> Iterator[None]:
    """Between two rounds, so that the cache is left whole."""
    previous = signal.signal(signal.SIGINT, lambda *_: setattr(job, "cancelled", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
