"""A block's experts, with the scale that a file may give each one's matrices."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from engine.architectures.sublayer import Scope
from engine.architectures.weights import Weights
from engine.backend import Activation, Array, Backend, Routing
from surgery.anatomy import Anatomy, BlockSpec
from surgery.loading.tensors import OLLAMA_EXPERT_SCALES

_IDENTITY = (0.0, 0.0, 1.0, 0.0)  # xielu's parameters for which `activate` is a plain product


def mixture(
    home: Backend, weights: Weights, anatomy: Anatomy, block: BlockSpec, activation: Activation
) -> Callable[[Scope, Array, Array], Array]:
    """A function of the normed input and the router's scores."""
    prefix, inner, used = f"blk.{block.index}.", block.expert_width, anatomy.experts_used
    fused = weights.has(prefix + "ffn_gate_up_exps")
    gate_name, up_name, down_name = (
        f"{prefix}ffn_{part}_exps" for part in (("gate_up", "gate_up", "down") if fused else ("gate", "up", "down"))
    )
    gate, up, down = (weights.experts(name, used) for name in (gate_name, up_name, down_name))
    if fused:
        gate, up = gate.part(0, inner), up.part(inner, inner)

    # The result is linear in the up and down matrices, so their scales join the routing's weights.
    linear = [(up_name, "scale"), (down_name, "scale"), (prefix + OLLAMA_EXPERT_SCALES).rsplit(".", 1)]
    found = [weights.values(*name) for name in linear if weights.has(*name)]
    scales = home.upload(np.prod(found, axis=0)) if found else None
    scale_gates = _slot_scaler(home, weights.optional_values(gate_name, "scale"), inner)

    def mix(ops: Scope, h: Array, scores: Array) -> Array:
        routing = ops.route(scores, used, scales)
        h = ops.dispatch(h, routing)
        gates = scale_gates(ops, ops.matmul(h, gate, routing), routing)
        h = ops.activate(activation, gates, ops.matmul(h, up, routing))
        return ops.combine(ops.matmul(h, down, routing), routing)

    return mix


def _slot_scaler(home: Backend, scales: np.ndarray | None, width: int) -> Callable[[Scope, Array, Routing], Array]:
    """Multiplies each slot's row by its expert's scale."""
    if scales is None:
        return lambda ops, x, routing: x
    table = home.upload(np.repeat(scales[:, None], width, axis=1))
    one_for_each_row = home.upload(np.zeros((len(scales), 1), np.int32))

    def scale(ops: Scope, x: Array, routing: Routing) -> Array:
        factors = ops.dispatch(table, replace(routing, slots=one_for_each_row, sources=routing.experts))
        return ops.activate("xielu", x, factors, *_IDENTITY)

    return scale
