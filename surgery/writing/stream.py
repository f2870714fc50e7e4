"""Stream a planned child out of its parent, reading the parent once and hashing both on the way."""

import hashlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from io import RawIOBase
from itertools import accumulate, product
from pathlib import Path
from typing import Any, assert_never

import numpy as np

from surgery.model_file import ModelFile
from surgery.model_file.header import aligned
from surgery.plan import Plan
from surgery.plan.pieces import Constant, Content, Copy, Encoded, Piece, Shares
from surgery.support.errors import SurgeryError
from surgery.support.hashing import Advance
from surgery.writing.direct import DirectWriter

CHUNK_BYTES = 2 << 20
BUFFERS = 16  # how far the copy may run ahead of the hashes

Chunk = bytes | memoryview


class Hasher:
    """SHA-256 on a thread of its own; hashlib releases the GIL."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self.seconds = 0.0  # spent hashing

    def _absorb(self, chunk: Chunk) -> None:
        started = time.perf_counter()
        self._digest.update(chunk)
        self.seconds += time.perf_counter() - started

    def update(self, chunk: Chunk) -> None:
        self._pending.append(self._thread.submit(self._absorb, chunk))
        if len(self._pending) > BUFFERS:
            self._pending.popleft().result()

    def mark(self) -> Future[None] | None:
        """Something to wait on, after which every chunk given so far may be overwritten."""
        return self._pending[-1] if self._pending else None

    def hexdigest(self) -> str:
        return self._thread.submit(self._digest.hexdigest).result()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


class EncodedHashes:
    """The SHA-256 of each tensor whose bytes an edit brings, which the recipe cannot make again."""

    def __init__(self) -> None:
        self._digests = defaultdict[str, Any](hashlib.sha256)

    def update(self, piece: Piece | None, chunk: Chunk) -> None:
        if isinstance(piece, Encoded):
            self._digests[piece.info.name].update(chunk)

    def by_name(self) -> dict[str, str]:
        return {name: digest.hexdigest() for name, digest in self._digests.items()}


class ChildStream(ExitStack):
    """The bytes of a planned child. A chunk is valid until the next is asked for, and for `child_hasher`.

    Files are read, not mapped: mapped pages would count as this process's memory. A tensor whose edit has no bytes
    comes as zeros, for a caller that only checks the rest.
    """

    def __init__(self, plan: Plan, *, hash_parent: bool) -> None:
        super().__init__()
        self.plan, self.hash_parent = plan, hash_parent
        self.parent_hasher, self.child_hasher = Hasher(), Hasher()
        self.callback(self.parent_hasher.close)
        self.callback(self.child_hasher.close)
        parent: ModelFile = plan.parent
        self._shard, self._file = 0, parent.reader(0)
        self.callback(lambda: self._file.close())
        self._starts = [0, *accumulate(parent.sizes)]
        self._hashed = 0  # how much of the parent's shards, joined, has gone to its hasher
        self._ring: deque[tuple[bytearray, list[Any]]] = deque((bytearray(), []) for _ in range(BUFFERS))

    def chunks(self) -> Iterator[tuple[Piece | None, Chunk]]:
        """Every byte of the child in order, with the tensor that it belongs to; None for the header and padding."""
        plan, at = self.plan, len(self.plan.header)
        yield None, plan.header
        for piece in plan.pieces:
            start = aligned(at, plan.parent.alignment)
            if start > at:
                yield None, bytes(start - at)
            for chunk in self._content(piece):
                yield piece, chunk
            at = start + piece.info.nbytes
        if plan.size > at:
            yield None, bytes(plan.size - at)

    def parent_sha256(self) -> str:
        self._hash_until(self._starts[-1])
        return self.parent_hasher.hexdigest()

    def _content(self, piece: Piece) -> Iterator[Chunk]:
        match piece:
            case Copy():
                yield from self._read(*self.plan.parent.place(piece.source), piece.info.nbytes)
            case Shares():
                yield from self._shares(piece)
            case Constant():
                yield from constant_chunks(piece)
            case Encoded() if piece.edit.packed is None:
                yield from constant_chunks(Constant(piece.info, None, Content.ZEROS))
            case Encoded():
                yield from encoded_chunks(piece)
            case _:
                assert_never(piece)

    def _shares(self, piece: Shares) -> Iterator[Chunk]:
        (shard, offset), size = self.plan.parent.place(piece.source), self.plan.parent.tensors[piece.source].nbytes
        cycle = piece.count * piece.share_bytes
        if cycle > CHUNK_BYTES:
            for start, share in product(range(offset, offset + size, cycle), piece.kept):
                yield from self._read(shard, start + share * piece.share_bytes, piece.share_bytes)
            return
        for chunk in self._read(shard, offset, size, CHUNK_BYTES // cycle * cycle):
            shares = np.frombuffer(chunk, np.uint8).reshape(-1, piece.count, piece.share_bytes)
            yield shares.take(piece.kept, axis=1).tobytes()

    def _read(self, shard: int, offset: int, size: int, step: int = 0) -> Iterator[memoryview]:
        """Part of a shard. Tensors nearly always come in the parent's order, and then one read serves both hashes."""
        step = step or CHUNK_BYTES
        for at in range(offset, offset + size, step):
            position = self._starts[shard] + at
            self._hash_until(position)
            chunk = self._fill(shard, at, min(step, offset + size - at))
            if self.hash_parent and position == self._hashed:
                self.parent_hasher.update(chunk)
                self._hashed += len(chunk)
            yield chunk

    def _hash_until(self, position: int) -> None:
        while self.hash_parent and self._hashed < position:
            shard = next(i for i, end in enumerate(self._starts[1:]) if self._hashed < end)
            size = min(CHUNK_BYTES, position - self._hashed, self._starts[shard + 1] - self._hashed)
            self.parent_hasher.update(self._fill(shard, self._hashed - self._starts[shard], size))
            self._hashed += size

    def _open(self, shard: int) -> RawIOBase:
        """One at a time, since a model may have more shards than a process has descriptors."""
        if shard != self._shard:
            self._file.close()
            self._shard, self._file = shard, self.plan.parent.reader(shard)
        return self._file

    def _fill(self, shard: int, offset: int, size: int) -> memoryview:
        # The buffer handed out last has by now been given to the hashers that want it.
        self._ring[-1][1][:] = filter(None, (self.parent_hasher.mark(), self.child_hasher.mark()))
        buffer, users = self._ring.popleft()
        for user in users:
            user.result()
        if len(buffer) < size:
            buffer = bytearray(size if size < CHUNK_BYTES // 16 else CHUNK_BYTES)
        self._ring.append((buffer, []))
        chunk, file = memoryview(buffer)[:size], self._open(shard)
        file.seek(offset)
        done = 0
        while done < size:
            if not (count := file.readinto(chunk[done:])):
                path = self.plan.parent.paths[shard]
                raise SurgeryError(f"{path} got shorter while it was being read. Try again once it is complete.")
            done += count
        return chunk


def constant_chunks(piece: Constant) -> Iterator[Chunk]:
    size = piece.info.nbytes
    chunk = np.full(-(-min(size, CHUNK_BYTES) // 4), piece.content is Content.ONES, "<f4").view(np.uint8).data
    return (chunk[: size - at] for at in range(0, size, len(chunk) or 1))


def encoded_chunks(piece: Encoded) -> Iterator[Chunk]:
    """Views of the edit's own bytes, but for shares so small that they are gathered."""
    whole, shares = np.asarray(piece.edit.packed).reshape(-1), piece.shares
    runs = [whole]
    if shares:
        cycles = whole.reshape(-1, shares.count, shares.share_bytes)
        if step := CHUNK_BYTES // cycles[0].size:
            return (cycles[at : at + step].take(shares.kept, axis=1).tobytes() for at in range(0, len(cycles), step))
        runs = [cycle[share] for cycle in cycles for share in shares.kept]
    return (run[at : at + CHUNK_BYTES].data for run in runs for at in range(0, len(run), CHUNK_BYTES))


def stream_to(plan: Plan, target: Path, advance: Advance) -> tuple[str, str, dict[str, str]]:
    """Write the child to `target`. Returns the SHA-256 of the parent, of the child and of each `Encoded` piece."""
    parent_sha256, encoded = plan.parent.known_sha256(), EncodedHashes()
    with ChildStream(plan, hash_parent=parent_sha256 is None) as stream, target.open("xb", buffering=0) as file:
        writer = DirectWriter(file, lambda: stream.child_hasher.seconds)
        for piece, chunk in stream.chunks():
            stream.child_hasher.update(chunk)
            encoded.update(piece, chunk)
            writer.write(chunk)
            advance(len(chunk))
        writer.finish()
        return parent_sha256 or stream.parent_sha256(), stream.child_hasher.hexdigest(), encoded.by_name()
