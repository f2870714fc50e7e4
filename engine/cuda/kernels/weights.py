"""Kernels over stored weights, in the tiles of `engine.cuda.layout`. A row has `blocks` blocks of `size` bytes."""

from engine.cuda.kernels.thread import ZERO, Output, Pointer, gpu, threads_share
from engine.cuda.layout import MAX_THREADS, TILE, WIDEST_PIECE


def interleave(source: Pointer, tiles: Output, rows: int, row_bytes: int, blocks: int, size: int) -> None:
    """Rearrange rows as the file stores them into tiles. What pads the last tile or a float row's last block is 0."""
    for item in threads_share((rows + TILE - 1) // TILE * TILE * blocks):
        tile_block, place = item // TILE, item % TILE
        row, first = tile_block // blocks * TILE + place, tile_block % blocks * size
        present = row_bytes - first if row < rows else 0
        start, width = 0, WIDEST_PIECE
        while start < size:
            while start + width > size:
                width //= 2
            target = (tile_block * size + start) * TILE + place * width - start
            for i in range(start, start + width):
                tiles[target + i] = source[row * row_bytes + first + i] if i < present else 0
            start += width


def expand(type_name: str, tiles: Pointer, out: Output, rows: int, blocks: int, size: int, weights: int) -> None:
    """out: [rows, blocks * weights], float32 or bfloat16."""
    for item in threads_share((rows + TILE - 1) // TILE * TILE * blocks):
        tile_block, place = item // TILE, item % TILE
        row = tile_block // blocks * TILE + place
        if row < rows:
            target = gpu.at(out, (row * blocks + tile_block % blocks) * weights)
            gpu.decode_block(type_name, gpu.at(tiles, tile_block * size * TILE), place, target)


def multiply_vector(
    type_name: str,
    tiles: Pointer,
    x: Pointer,
    experts: Pointer,
    bias: Pointer,
    out: Output,
    count: int,
    rows: int,
    stride: int,
    blocks: int,
    size: int,
    weights: int,
) -> None:
    """Each of `count` vectors times a matrix, or times its expert's, decoding in registers. `stride` is that of out.

    A thread block takes a tile. Its threads form slices of `TILE`, and the slices share out the blocks of the rows.
    """
    partial, tile_count = gpu.shared(ZERO, MAX_THREADS), (rows + TILE - 1) // TILE
    place, slices = gpu.thread() % TILE, gpu.threads() // TILE
    vector, tile = 0, gpu.block()
    while True:  # no `range` or `divmod`: their divisions would cost a thread as much as one of its few blocks
        while tile >= tile_count:
            vector, tile = vector + 1, tile - tile_count
        if vector >= count:
            return
        first, block, total = tile * blocks, gpu.thread() // TILE, ZERO
        if experts is not None:
            first += experts[vector] * tile_count * blocks
        while block < blocks:
            tile_block = gpu.at(tiles, (first + block) * size * TILE)
            total += gpu.dot_block(type_name, tile_block, place, gpu.at(x, (vector * blocks + block) * weights))
            block += slices
        partial[gpu.thread()] = total
        gpu.barrier()
        row = tile * TILE + place
        if gpu.thread() < TILE and row < rows:
            for other in range(1, slices):
                total += partial[other * TILE + place]
            if bias is not None:
                total += bias[row]
            out[vector * stride + row] = total
        gpu.barrier()
        tile += gpu.blocks()
