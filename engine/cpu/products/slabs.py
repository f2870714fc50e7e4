"""What the batch products share: a task's part of the result, a slab's decoding, and the tiles at an edge."""

from engine.cpu.runtime.launch import call_kernel
from engine.cpu.simd.target import LANES, TILE_COLUMNS
from engine.cpu.simd.vector import Pointer, at, copy, inlined, prefetch, round_up

MAX_DEPTH = 256
STRIDE = MAX_DEPTH + 16  # of rows in scratch: not a power of two, so that they do not evict each other
SLAB = 1024  # the most depth that is decoded at once, so that a tile of results is fetched once for all of it
Tile = tuple[Pointer, int]  # its first value, and its stride


@inlined
def part_of(task: int, starts: Pointer, width: int, task_columns: int) -> tuple[int, int, int, int, int]:
    """Its number, its first and end rows, its first column and its number of columns."""
    part, column_block = divmod(task, round_up(width, task_columns) // task_columns)
    first = column_block * task_columns
    return part, starts[part], starts[part + 1], first, min(task_columns, width - first)


@inlined
def decode_lanes(decode: int, source: Pointer, row_bytes: int, size: int, lanes: int, span: int, out: Pointer) -> None:
    """`span` weights, which are `size` bytes, of up to LANES rows of the matrix. The next rows' are prefetched."""
    for lane in range(min(LANES, lanes)):
        for line in range(0, size, 64):
            prefetch(source, (lane + LANES) * row_bytes + line)
        call_kernel(decode, span, at(out, lane * STRIDE), at(source, lane * row_bytes))


@inlined
def copy_tile(source: Tile, target: Tile, height: int, breadth: int) -> None:
    for row in range(height):
        copy(at(source[0], row * source[1]), at(target[0], row * target[1]), breadth)


@inlined
def open_tile(
    addend: Tile, target: Tile, spare: Pointer, height: int, breadth: int, is_edge: bool
) -> tuple[Tile, Tile]:
    """What a tile's sums start from, and where they go. At an edge both are `spare`, which is then to be copied out."""
    if not is_edge:
        return addend, target
    copy_tile(addend, (spare, TILE_COLUMNS), height, breadth)
    return (spare, TILE_COLUMNS), (spare, TILE_COLUMNS)
