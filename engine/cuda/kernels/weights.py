"""Kernels over stored weights, in the tiles of `engine.cuda.layout`. A row has `blocks` blocks of `size` bytes."""

from engine.cuda.kernels.thread import HALVINGS, ZERO, Pointer, across_block, blocks_share, gpu, threads_share
from engine.cuda.layout import MAX_THREADS, SPAN, TILE, WARP, WIDEST_PIECE
from engine.graph import Output

_SHARED_ROW = SPAN + 4  # so that the rows of a tile start in different banks
_SHARED_FLOATS, _MOST_PARTIALS = TILE * _SHARED_ROW, MAX_THREADS // WARP * TILE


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
    """out: [rows, blocks * weights], float32 or bfloat16. `size` and `weights` are constants.

    A thread block takes `SPAN` columns of a tile. They pass through shared memory, so that a warp writes along a row.
    """
    floats, each, spans = gpu.shared(ZERO, _SHARED_FLOATS), SPAN // weights, (blocks * weights + SPAN - 1) // SPAN
    for item in blocks_share((rows + TILE - 1) // TILE * spans):
        tile, first = item // spans, item % spans * each
        present = min(each, blocks - first)
        for index in across_block(present * TILE):
            block, place = index // TILE, index % TILE
            tile_block = gpu.at(tiles, (tile * blocks + first + block) * size * TILE)
            gpu.decode_block(type_name, tile_block, place, gpu.at(floats, place * _SHARED_ROW + block * weights))
        gpu.barrier()
        target, left = gpu.at(out, (tile * TILE * blocks + first) * weights), rows - tile * TILE
        for column in across_block(present * weights):
            for place in range(TILE):
                if place < left:
                    gpu.write(target, place * blocks * weights + column, floats[place * _SHARED_ROW + column])
        gpu.barrier()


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
    ahead: int,
    rolling: int,
    size: int,
    weights: int,
    each: int,
) -> None:
    """Each of `count` vectors times a matrix, or times its expert's, decoding in registers. `stride` is that of out.

    A thread block takes a tile, and a thread `each` of its rows. Enough threads for all rows form a slice, and the
    slices share out the blocks. The first `ahead` blocks are asked for at once, and if `rolling`, as many more
    are always on their way. The last four are constants.
    """
    partial, totals, lanes = gpu.shared(ZERO, _MOST_PARTIALS), gpu.registers(each), TILE // each
    place, slices, tile_count = gpu.thread() % lanes, gpu.threads() // lanes, (rows + TILE - 1) // TILE
    item = gpu.block()
    while item < count * tile_count:  # a `range` divides, which would cost a thread as much as one of its few blocks
        tile = item if count == 1 else item // count  # so that a tile's vectors find it in the cache
        vector, first = item - tile * count, tile * blocks
        if experts is not None:
            gpu.await_inputs()
            first += experts[vector] * tile_count * blocks
        stored, inputs = gpu.at(tiles, first * size * TILE), gpu.at(x, vector * blocks * weights)
        if gpu.thread() == 0 and ahead:
            gpu.prefetch(stored, ahead * size * TILE)
        gpu.await_inputs()
        for j in range(each):
            totals[j] = ZERO
        block = gpu.thread() // lanes
        while block < blocks:
            if gpu.thread() == 0 and rolling and block + ahead < blocks:
                gpu.prefetch(
                    gpu.at(stored, (block + ahead) * size * TILE), min(slices, blocks - block - ahead) * size * TILE
                )
            tile_block = gpu.at(stored, block * size * TILE)
            gpu.dot_block(type_name, tile_block, place, gpu.at(inputs, block * weights), totals, each)
            block += slices
        for j in range(each):
            total = totals[j]
            for step in range(HALVINGS):
                if 1 << step >= lanes:
                    total += gpu.exchange(total, 1 << step)
            if gpu.thread() % WARP < lanes:
                partial[gpu.thread() // WARP * TILE + j * lanes + place] = total
        gpu.barrier()
        row = tile * TILE + gpu.thread()
        if gpu.thread() < TILE and row < rows:
            total = ZERO
            for warp in range(gpu.threads() // WARP):
                total += partial[warp * TILE + gpu.thread()]
            if bias is not None:
                total += bias[row]
            out[vector * stride + row] = total
        gpu.barrier()
        item += gpu.blocks()
