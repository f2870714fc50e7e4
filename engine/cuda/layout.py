"""How quantised weights lie on the device: the file's bytes, in an order that makes every read coalesced.

`TILE` rows are stored together, one quantisation block after another. A block is split into pieces of 16 bytes and
then of 8, 4, 2 and 1, and each piece is stored for all rows of the tile side by side. A thread takes one block of one
row, so neighbours read neighbouring pieces, and a decoder's offsets are all known when the kernel is compiled.
"""

from numba.cuda import config

SIMULATED = bool(config.ENABLE_CUDASIM)

# The simulator starts a Python thread for each CUDA thread, so it gets the least that still has several of everything.
WARP, THREADS, MAX_THREADS, MAX_BLOCKS, TILE = (2, 4, 4, 2, 2) if SIMULATED else (32, 256, 512, 1 << 16, 16)
WIDEST_PIECE = 16
SPAN = 512  # columns that are expanded together: a whole number of blocks of every type


def pieces(block_bytes: int) -> list[tuple[int, int]]:
    """The start and width of each piece of a block."""
    found, start, width = [], 0, WIDEST_PIECE
    while start < block_bytes:
        while start + width > block_bytes:
            width //= 2
        found.append((start, width))
        start += width
    return found


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
