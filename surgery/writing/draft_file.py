"""A child whose new tensors are written to their places as they are made, so that they are never on the disk twice."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from surgery.model_file.header import aligned
from surgery.plan import Plan
from surgery.plan.edits import Requantise
from surgery.plan.pieces import Encoded
from surgery.plan.requantising import packed_shape
from surgery.support.hashing import Advance
from surgery.writing.stream import ChildStream, EncodedHashes, encoded_chunks


class DraftFile:
    """It goes on with what `path` holds, if that exists. It awaits the `Requantise` edits that have no bytes."""

    def __init__(self, plan: Plan, path: Path) -> None:
        self.plan, self.path, self._places = plan, path, dict(_awaited(plan))
        with path.open("ab") as file:
            file.truncate(plan.size)

    def put(self, edit: Requantise) -> None:
        """A tensor that a cut has dropped or zeroed is passed over."""
        if edit.tensor in self._places:
            piece, offset = self._places[edit.tensor]
            with self.path.open("r+b") as file:
                file.seek(offset)
                file.writelines(encoded_chunks(replace(piece, edit=edit)))

    def sync(self) -> None:
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())

    def packed(self, tensor: str, type_name: str) -> np.ndarray:
        """What was put, with zeros for all that the child lacks."""
        shape = packed_shape(self.plan.parent.tensors[tensor], type_name)
        if tensor not in self._places:
            return np.zeros(shape, np.uint8)
        piece, offset = self._places[tensor]
        stored = np.fromfile(self.path, np.uint8, piece.info.nbytes, offset=offset)
        if not (shares := piece.shares):
            return stored.reshape(shape)
        whole = np.zeros(shape, np.uint8)
        cycles = whole.reshape(-1, shares.count, shares.share_bytes)
        cycles[:, shares.kept] = stored.reshape(len(cycles), -1, shares.share_bytes)
        return whole

    def finish(self, advance: Advance) -> tuple[str, str, dict[str, str]]:
        """Write all the rest. It returns what `stream_to` does."""
        parent_sha256, encoded = self.plan.parent.known_sha256(), EncodedHashes()
        with ChildStream(self.plan, hash_parent=parent_sha256 is None) as stream, self.path.open("r+b") as file:
            for piece, chunk in stream.chunks():
                if isinstance(piece, Encoded) and piece.edit.packed is None:
                    chunk = file.read(len(chunk))
                else:
                    file.write(chunk)
                stream.child_hasher.update(chunk)
                encoded.update(piece, chunk)
                advance(len(chunk))
            hashes = parent_sha256 or stream.parent_sha256(), stream.child_hasher.hexdigest(), encoded.by_name()
        self.sync()
        return hashes


def _awaited(plan: Plan) -> Iterator[tuple[str, tuple[Encoded, int]]]:
    offset = len(plan.header)
    for piece in plan.pieces:
        offset = aligned(offset, plan.parent.alignment)
        if isinstance(piece, Encoded) and isinstance(piece.edit, Requantise) and piece.edit.packed is None:
            yield piece.edit.tensor, (piece, offset)
        offset += piece.info.nbytes
