"""Serves many jobs from one thread: each round reads a part of one prompt, then decodes a token for all the rest."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from engine.generation.batching import DecodeStep
from engine.generation.job import Job
from engine.generation.model import Model
from engine.generation.slots import MARGIN, Slot
from surgery.support.errors import SurgeryError

_ROWS_ALONE = 256  # of a prompt in one round, which bounds the wait of a new job and of a cancellation
_ROWS_BESIDE_DECODERS = 64
_ROWS_OF_LOGITS = 64
_RECORDED_ROWS = 32  # a recorded step keeps its activations. This many hold every set of four slots.


class QueueFullError(SurgeryError):
    """The same jobs may be taken later."""


@dataclass(eq=False)
class _Running:
    job: Job
    slot: Slot
    prompt: np.ndarray
    saves: list[int] | None = None  # None until it has begun
    following: int | list[int] | None = None  # what `Job.advance` gave; None while the prompt is read


class Scheduler:
    """Any thread may submit and cancel. The one that loaded the model calls `run` or `step`."""

    def __init__(
        self, model: Model, *, parallel: int, queue: int, context: int, kv_type: str, activations: str
    ) -> None:
        self.parallel, self.queue, self.context = parallel, queue, context
        self._slots = [Slot(model.network.ops, model.session(context, kv_type, activations)) for _ in range(parallel)]
        self._free = list(self._slots)  # the longest unused first
        self._waiting: deque[Job] = deque()
        self._running: list[_Running] = []  # the one whose prompt has waited longest first
        self._steps: OrderedDict[tuple[Slot, ...], DecodeStep] = OrderedDict()  # the last used last
        self._changed = threading.Condition()
        self._is_stopped = False

    @property
    def kv_bytes(self) -> int:
        return sum(slot.session.kv_bytes for slot in self._slots)

    def warm(self) -> None:
        """Compile the kernels now, and meet any want of memory, so that no request has to."""
        slots = tuple(self._slots)
        slots[0].session.prefill([0])
        for group in (slots[:1], slots):
            self._step_for(group)([0] * len(group), [0] * len(group))
        slots[0].clear()

    def load(self) -> tuple[int, int]:
        """The slots that are free, and the jobs that wait."""
        with self._changed:
            return len(self._free), len(self._waiting)

    def check_room(self, jobs: int) -> None:
        free, waiting = self.load()
        if waiting + jobs > free + self.queue:
            raise QueueFullError(
                f"the server is busy: {self.parallel - free} of its {self.parallel} slots are in use, and {waiting} "
                "sequences are waiting. Try again shortly."
            )

    def submit(self, jobs: Sequence[Job]) -> None:
        """All or none. Each prompt holds valid ids, and fits in the context with its `max_tokens`."""
        with self._changed:
            self.check_room(len(jobs))
            self._waiting += jobs
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """A waiting job leaves at once, and a running one before its next round. It does nothing to an ended one."""
        with self._changed:
            job.cancelled = True
            if job in self._waiting:
                self._waiting.remove(job)
                job.end()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def run(self) -> None:
        """Until `stop`."""
        while not self._is_stopped:
            self.step()
            with self._changed:
                if not (self._running or self._waiting or self._is_stopped):
                    self._changed.wait(0.5)  # on Windows a signal does not end a wait

    def step(self) -> None:
        for running in [running for running in self._running if running.job.cancelled]:
            self._end(running)
        self._admit()
        if reader := next((running for running in self._running if not isinstance(running.following, int)), None):
            self._running.remove(reader)
            self._running.append(reader)
            with self._failing([reader]):
                self._read(reader, _ROWS_BESIDE_DECODERS if self._decoders() else _ROWS_ALONE)
        if decoders := self._decoders():
            with self._failing(decoders):
                self._decode(decoders)

    def _decoders(self) -> list[_Running]:
        """In the order of their slots, so that a set of slots is recorded once."""
        decoders = (running for running in self._running if isinstance(running.following, int))
        return sorted(decoders, key=lambda running: self._slots.index(running.slot))

    def _admit(self) -> None:
        with self._changed:
            while self._waiting and self._free:
                job = self._waiting.popleft()
                prompt = np.array(job.prompt, np.int64)
                # A slot that the prompt continues, or an empty one; failing that, the one that was used longest ago.
                lossless = [slot for slot in self._free if len(slot.tokens) - slot.shared(prompt) <= MARGIN]
                slot = max(lossless, key=lambda slot: slot.shared(prompt), default=self._free[0])
                self._free.remove(slot)
                self._running.append(_Running(job, slot, prompt))

    def _end(self, running: _Running, error: Exception | None = None) -> None:
        with self._changed:
            self._running.remove(running)
            self._free.append(running.slot)
        running.job.end(error)

    @contextmanager
    def _failing(self, concerned: Sequence[_Running]) -> Iterator[None]:
        """A failure ends these jobs and no others. It may have left their caches half written."""
        try:
            yield
        except Exception as error:
            for running in concerned:
                if not running.job.done:
                    running.slot.clear()
                    self._end(running, error)

    def _read(self, running: _Running, most: int) -> None:
        session = running.slot.session
        if isinstance(ending := running.following, list):
            hidden, running.following = session.append(ending[:most]), ending[most:]
            if not running.following:
                self._advance(running, session.logits_of(hidden[-1:])[0])
        elif running.job.settings.rates_prompt:
            self._rate_prompt(running, most)
        else:
            self._catch_up(running)
            hidden = running.slot.read(running.prompt, most, running.saves or ())
            if session.length == len(running.prompt):
                self._advance(running, session.logits_of(hidden[-1:])[0])

    def _catch_up(self, running: _Running) -> None:
        """Take what any slot has of the prompt. Asking in every round lets equal prompts share their work."""
        job, slot, prompt = running.job, running.slot, running.prompt
        held = 0 if running.saves is None else len(slot.tokens)
        fork = max(other.shared(prompt) for other in self._slots)
        source = max([slot, *self._slots], key=lambda other: other.reusable(prompt))
        slot.adopt(source, source.reusable(prompt))
        job.cached_tokens += len(slot.tokens) - held
        if running.saves is None:
            running.saves = slot.places_to_save(prompt, fork, len(prompt) + job.settings.max_tokens)

    def _rate_prompt(self, running: _Running, most: int) -> None:
        """A score is a measurement, so nothing is rounded for speed. Such keys are not offered to other prompts."""
        job, session = running.job, running.slot.session
        if running.saves is None:
            running.slot.clear()
            running.saves = []
        hidden = session.append(job.prompt[session.length : session.length + most], "float32")
        for first in range(0, len(hidden), _ROWS_OF_LOGITS):
            logits = session.logits_of(hidden[first : first + _ROWS_OF_LOGITS], "float32")
            job.rate_prompt(logits)
        if session.length == len(job.prompt):
            self._advance(running, logits[-1])

    def _decode(self, decoders: Sequence[_Running]) -> None:
        sessions = [running.slot.session for running in decoders]
        tokens = [running.following for running in decoders if isinstance(running.following, int)]
        step = self._step_for(tuple(running.slot for running in decoders))
        rows = step(tokens, [session.length for session in sessions])
        for running, logits in zip(decoders, rows, strict=True):
            running.slot.session.length += 1
            with self._failing([running]):
                self._advance(running, logits)

    def _step_for(self, slots: tuple[Slot, ...]) -> DecodeStep:
        if slots not in self._steps:
            while self._steps and len(slots) + sum(map(len, self._steps)) > max(_RECORDED_ROWS, 2 * self.parallel):
                self._steps.popitem(last=False)
            self._steps[slots] = slots[0].session.step_with([slot.session for slot in slots[1:]])
        self._steps.move_to_end(slots)
        return self._steps[slots]

    def _advance(self, running: _Running, logits: np.ndarray) -> None:
        running.following = running.job.advance(logits, self.context - running.slot.session.length)
        if running.following is None:
            self._end(running)
