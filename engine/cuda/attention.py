"""Shares out attention among threads: a batch's by its queries, and a token's by its keys."""

from engine import shapes
from engine.backend import Batch, Heads, Past
from engine.cuda.device import DeviceArray as Array
from engine.cuda.device import StaticInt
from engine.cuda.kernels import attention, token_attention
from engine.cuda.launching import Launcher
from engine.cuda.layout import THREADS, WARP

_BATCH_SUMS, _TOKEN_SUMS = 64, 32  # in a thread's registers
_MOST_TOGETHER = 8  # heads, for which a token's keys are read once
_WARPS = 16  # of a token's, for each multiprocessor


def attend_batch(
    ops: Launcher, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past, out: Array
) -> None:
    group, (length, _) = heads.count // heads.kv_count, shapes.held_as(past.type_name, heads.size)
    share = -(-heads.size // attention.SIDE) * attention.FOUR  # of a head's values, for a thread
    each = max(1, min(attention.MOST_QUERIES, _BATCH_SUMS // share))
    ops.launch(
        attention.attend,
        -(-len(q) * group // (each * attention.DOWN)) * heads.kv_count,
        THREADS,
        *(q, k, v, past.keys, past.values, past.type_name, batch.positions, heads.sinks, out),
        *(len(q), heads.reach, past.keys.shape[1], float(heads.scale)),
        *map(StaticInt, (heads.kv_count, group, length, heads.size, each, each * share)),
    )


def attend_token(
    ops: Launcher, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past, out: Array
) -> None:
    each, group, (_, capacity, length) = -(-heads.size // WARP), heads.count // heads.kv_count, past.keys.shape
    together = max(n for n in range(1, _MOST_TOGETHER + 1) if n == 1 or (group % n == 0 and n * each <= _TOKEN_SUMS))
    runs = heads.count // together
    parts = max(1, min(ops.device.processors * _WARPS // runs, capacity // token_attention.LEAST_KEYS + 1))
    sums, states = ops.empty((heads.count, parts, heads.size)), ops.empty((heads.count, parts, 2))
    ops.launch_threads(
        token_attention.attend_in_parts,
        runs * parts * WARP,
        *(q, k, v, past.keys, past.values, past.type_name, batch.positions, heads.sinks, sums, states),
        *(heads.reach, capacity, parts, float(heads.scale)),
        *map(StaticInt, (heads.count, group, length, heads.size, each, together, each * together)),
    )
    sizes = heads.count, heads.reach, parts, StaticInt(heads.size)
    ops.launch(token_attention.merge, heads.count * each, THREADS, sums, states, batch.positions, out, *sizes)
