import errno
import io
import math

import numpy as np
import pytest

from surgery.writing import direct
from surgery.writing.direct import DirectWriter

BLOCK = 8192
SIZES = [0, 1, BLOCK - 1, BLOCK, 5, 3 * BLOCK + 7, 0, 100]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(direct, "BLOCK_BYTES", BLOCK)


class RefusesOnce(io.FileIO):
    refused = False

    def write(self, data):
        if not self.refused:
            self.refused = True
            raise OSError(errno.EINVAL, "Invalid argument")
        return super().write(data)


class WritesShort(io.FileIO):
    def write(self, data):
        return super().write(data[: BLOCK // 2])


@pytest.mark.optional
@pytest.mark.parametrize(
    ("kind", "affordable", "stays_direct"),
    [
        (io.FileIO, math.inf, True),
        (io.FileIO, -math.inf, False),
        (RefusesOnce, math.inf, False),
        (WritesShort, math.inf, False),
    ],
    ids=["fast disk", "slow disk", "refused", "short writes"],
)
def test_every_byte_arrives_in_order_whichever_way_it_is_written(tmp_path, kind, affordable, stays_direct):
    chunks = [np.random.default_rng(seed).bytes(size) for seed, size in enumerate(SIZES)]
    with kind(tmp_path / "out", "xb") as file:
        writer = DirectWriter(file, lambda: affordable)
        if not writer.is_direct:
            pytest.skip("this file system has no direct writes")
        for chunk in chunks:
            writer.write(chunk)
        assert writer.is_direct == stays_direct
        writer.finish()
    assert (tmp_path / "out").read_bytes() == b"".join(chunks)
