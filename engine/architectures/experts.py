"""A block's routed experts, with the scale and the bias that a file may give each one's matrices."""

from collections.abc import Callable

import numpy as np

from engine.architectures.sublayer import Scope, TensorRef
from engine.architectures.weights import Weights
from engine.backend import Array, Backend, Gating, Routing
from surgery.anatomy import Anatomy, BlockSpec
from surgery.loading.experts import ExpertSpec
from surgery.loading.tensors import OLLAMA_EXPERT_SCALES

Activate = Callable[[Scope, Array, Array | None], Array]  # of the gate and up products, or of the up one alone
_Product = Callable[[Scope, Array, Routing], Array]


def mixture(
    home: Backend, weights: Weights, anatomy: Anatomy, block: BlockSpec, spec: ExpertSpec, activate: Activate
) -> Callable[[Scope, Array, Array], Array]:
    """A function of the normed input and the router's scores."""
    prefix, inner, used = f"blk.{block.index}.", block.expert_width, anatomy.experts_used
    fused, traits = weights.has(prefix + "ffn_gate_up_exps"), anatomy.family.mixture
    gate_name, up_name, down_name = (
        f"{prefix}ffn_{part}_exps" for part in (("gate_up", "gate_up", "down") if fused else ("gate", "up", "down"))
    )
    # Where the result is linear in a matrix, its scales join the routing's weights.
    linear = [] if traits.biased else [up_name, down_name] if traits.gated else [down_name]
    names = [*((name, "scale") for name in linear), (prefix + OLLAMA_EXPERT_SCALES).rsplit(".", 1)]
    found = [weights.values(*name) for name in names if weights.has(*name)]
    if spec.scale != 1:
        found.append(np.full(anatomy.experts, spec.scale, np.float32))
    scales, gating = home.upload(np.prod(found, axis=0)) if found else None, _gating(weights, anatomy, prefix, spec)

    def product(name: str, start: int | None = None, is_linear: bool = False) -> _Product:
        ref, rows = weights.experts(name, used), slice(None) if start is None else slice(start, start + inner)
        scale = None if is_linear else weights.optional_values(name, "scale")
        bias = weights.optional_values(name, "bias")
        return _finished(
            ref if start is None else ref.part(start, inner),
            None if scale is None else home.upload(scale.reshape(-1, 1)),
            None if bias is None else home.upload(np.ascontiguousarray(bias.reshape(anatomy.experts, -1)[:, rows])),
        )

    gate = product(gate_name, 0 if fused else None) if traits.gated else None
    up = product(up_name, inner if fused else None, up_name in linear)
    down = product(down_name, None, down_name in linear)

    def mix(ops: Scope, h: Array, scores: Array) -> Array:
        routing = ops.route(scores, used, scales, gating)
        h = ops.dispatch(h, routing)
        if gate:
            h = activate(ops, gate(ops, h, routing), up(ops, h, routing))
        else:
            h = activate(ops, up(ops, h, routing), None)
        return ops.combine(down(ops, h, routing), routing)

    return mix


def _gating(weights: Weights, anatomy: Anatomy, prefix: str, spec: ExpertSpec) -> Gating | None:
    bias = weights.constant(prefix + "exp_probs_b", "bias") if weights.has(prefix + "exp_probs_b", "bias") else None
    groups = anatomy.expert_groups, anatomy.expert_groups_used
    is_usual = not spec.sigmoid and spec.normalised and bias is None and groups[0] <= groups[1]
    return None if is_usual else Gating(spec.sigmoid, spec.normalised, bias, *groups)


def _finished(ref: TensorRef, scales: Array | None, biases: Array | None) -> _Product:
    """Each slot's product, times its expert's scale, plus its expert's bias."""

    def multiply(ops: Scope, h: Array, routing: Routing) -> Array:
        y = ops.matmul(h, ref, routing)
        if scales is not None:
            y = ops.scale_rows(y, ops.take(scales, routing.experts))
        return y if biases is None else ops.add(y, ops.take(biases, routing.experts))

    return multiply
