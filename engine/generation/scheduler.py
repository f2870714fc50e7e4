"""Serves many jobs from one thread: each round reads some tokens of prompts, then decodes a token for the rest."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from engine.backend import FEW_ROWS, Array
from engine.generation.batching import DecodeStep
from engine.generation.job import Job
from engine.generation.model import Model
from engine.generation.reuse import CachedPrompt
from engine.generation.session import append, decode_step
from engine.generation.slots import MARGIN, CacheSlot
from surgery.support.errors import SurgeryError

_ROWS_ALONE = 256  # of prompts in one round, which bounds the wait of a new job and of a cancellation
_ROWS_BESIDE_DECODERS = 128
_ROWS_OF_LOGITS = 64
_RECORDED_ROWS = 32  # a recorded step keeps its activations. This many hold every set of four slots.


class QueueFullError(SurgeryError):
    """The same jobs may be taken later."""


@dataclass(eq=False)
class _Running:
    job: Job
    slot: CacheSlot
    prompt: CachedPrompt
    saves: list[int] | None = None  # None until it has begun
    following: int | list[int] | None = None  # what `Job.advance` gave; None while the prompt is read

    @property
    def is_rating(self) -> bool:
        """A score is a measurement, so nothing is rounded for speed. Such keys are not offered to other prompts."""
        return self.job.settings.rates_prompt and self.following is None


class Scheduler:
    """Any thread may submit and cancel. The one that loaded the model calls `run` or `step`."""

    def __init__(
        self, model: Model, *, parallel: int, queue: int, context: int, kv_type: str, activations: str
    ) -> None:
        self.parallel, self.queue, self.context = parallel, queue, context
        self._ops = model.network.ops
        self._slots = [CacheSlot(self._ops, model.session(context, kv_type, activations)) for _ in range(parallel)]
        self._free = list(self._slots)  # the longest unused first
        self._waiting: deque[Job] = deque()
        self._running: list[_Running] = []  # the one whose prompt has waited longest first
        self._steps: OrderedDict[tuple[CacheSlot, ...], DecodeStep] = OrderedDict()  # the last used last
        self._changed = threading.Condition()
        self._is_stopped = False

    @property
    def cache_bytes(self) -> int:
        return sum(slot.session.kv_bytes + slot.session.state_bytes for slot in self._slots)

    def warm(self) -> None:
        """Compile the kernels now, and meet any want of memory, so that no request has to."""
        slots = tuple(self._slots)
        slots[0].session.prefill([0])
        for count in sorted({*range(1, min(FEW_ROWS, len(slots)) + 1), len(slots)}):
            self._step_for(slots[:count])([0] * count, [0] * count)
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
        if parts := self._next_parts():
            with self._failing(list(parts)):
                self._read(parts)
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
                boundaries = job.writer.boundaries if job.settings.caches_prompt else ()
                prompt = CachedPrompt(np.array(job.prompt, np.int64), boundaries)
                # A slot that the prompt continues, or an empty one; failing that, the one that was used longest ago.
                lossless = [slot for slot in self._free if slot.held - slot.shared(prompt) <= MARGIN]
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

    def _next_parts(self) -> dict[_Running, list[int]]:
        """The tokens of this round's batch. Whoever has a part of it goes to the back of the line."""
        readers = [running for running in self._running if not isinstance(running.following, int)]
        left = _ROWS_ALONE if len(readers) == len(self._running) else _ROWS_BESIDE_DECODERS
        parts: dict[_Running, list[int]] = {}
        for running in [running for running in readers if running.is_rating == readers[0].is_rating]:
            with self._failing([running]):
                if left and (ids := self._next_part(running, left, parts)):
                    parts[running], left = ids, left - len(ids)
                    self._running.remove(running)
                    self._running.append(running)
        return parts

    def _next_part(self, running: _Running, most: int, others: Iterable[_Running]) -> list[int]:
        slot, prompt = running.slot, running.prompt
        if isinstance(running.following, list):
            return running.following[:most]
        if running.is_rating:
            if running.saves is None:
                slot.clear()
                running.saves = []
            return prompt.tokens[slot.session.length :][:most].tolist()
        self._catch_up(running)
        if any(other.following is None and other.prompt.offer_to(prompt) > slot.held + MARGIN for other in others):
            return []  # it can take them from that one in the next round
        return slot.next_part(most, running.saves or ())

    def _read(self, parts: dict[_Running, list[int]]) -> None:
        first = next(iter(parts))
        is_rating = first.is_rating
        rows = append({running.slot.session: ids for running, ids in parts.items()}, "float32" if is_rating else None)
        last_rows: dict[_Running, Array] = {}
        for running, hidden in zip(parts, rows, strict=True):
            if is_rating:
                with self._failing([running]):
                    self._rate(running, hidden)
                continue
            if isinstance(running.following, list):
                running.following = running.following[len(hidden) :]
            else:
                running.slot.note_read()
            if not running.following and running.slot.session.length >= len(running.job.prompt):
                last_rows[running] = hidden[-1:]
        if last_rows:
            self._advance(list(last_rows), first.slot.session.logits_of(self._ops.stack(list(last_rows.values()))))

    def _catch_up(self, running: _Running) -> None:
        """Take what any slot has of the prompt. Asking in every round lets equal prompts share their work."""
        job, slot, prompt = running.job, running.slot, running.prompt
        held = 0 if running.saves is None else slot.held
        fork = max(other.shared(prompt) for other in self._slots)
        source = max([slot, *self._slots], key=lambda other: other.reusable(prompt))
        slot.adopt(source, prompt)
        job.cached_tokens += slot.held - held
        if running.saves is None:
            running.saves = slot.places_to_save(fork, len(job.prompt) + job.settings.max_tokens)

    def _rate(self, running: _Running, hidden: Array) -> None:
        session = running.slot.session
        for first in range(0, len(hidden), _ROWS_OF_LOGITS):
            logits = session.logits_of(hidden[first : first + _ROWS_OF_LOGITS], "float32")
            running.job.rate_prompt(logits)
        if session.length == len(running.job.prompt):
            self._advance([running], logits[-1:])

    def _decode(self, decoders: Sequence[_Running]) -> None:
        sessions = [running.slot.session for running in decoders]
        tokens = [running.following for running in decoders if isinstance(running.following, int)]
        step = self._step_for(tuple(running.slot for running in decoders))
        logits = step(tokens, [session.length for session in sessions])
        for session in sessions:
            session.length += 1
        self._advance(decoders, logits)

    def _step_for(self, slots: tuple[CacheSlot, ...]) -> DecodeStep:
        if slots not in self._steps:
            while self._steps and len(slots) + sum(map(len, self._steps)) > max(_RECORDED_ROWS, 2 * self.parallel):
                self._steps.popitem(last=False)
            self._steps[slots] = decode_step([slot.session for slot in slots])
        self._steps.move_to_end(slots)
        return self._steps[slots]

    def _advance(self, concerned: Sequence[_Running], logits: np.ndarray) -> None:
        for running, row in zip(concerned, logits, strict=True):
            with self._failing([running]):
                running.following = running.job.advance(row, self.context - running.slot.session.length)
                if running.following is None:
                    self._end(running)
        for job in (running.job for running in concerned):  # only now, so that whoever sends them wakes once for all
            if job.pieces and not job.done:
                job.on_piece()
