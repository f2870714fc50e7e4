"""One pass that records, for each token and block, enough to tell what barring any set of experts would do there.

A token's *candidates* are the experts that it uses and the next few, which would step in. Each candidate's *effect* is
the change in the stream for each unit of routing weight. Barring experts only moves weight about, so the squared error
is a quadratic form in the Gram matrix of the effects.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from ablation.walk import Side, Walk
from engine.architectures.stream import Stream
from engine.architectures.sublayer import Step, Sublayer, Tap
from engine.backend import Array, Backend, Gating, Routing
from engine.network import UNCUT, Network
from engine.reference.gating import preferences, probabilities
from surgery.anatomy import Anatomy
from surgery.support.errors import SurgeryError

SPARE_EXPERTS = 4
_LEAST_NUDGE = 1 / 64  # of routing weight; the effect of less would be lost in the rounding of the stream
_LOWEST_LOGIT = -1e4  # float16 holds it


def candidates(anatomy: Anatomy) -> int:
    return min(anatomy.experts, anatomy.experts_used + SPARE_EXPERTS)


def observation_type(anatomy: Anatomy) -> np.dtype:
    """Of one token in one block."""
    count = candidates(anatomy)
    return np.dtype(
        [
            ("gram", "<f4", (count * (count + 1) // 2,)),  # the upper triangle, over the stream's squared norm
            ("saliency", "<f4", (anatomy.experts_used,)),  # routing weight times the norm of the expert's output
            ("order", "<u2", (anatomy.experts,)),  # all the experts, best first
            ("logits", "<f2", (anatomy.experts,)),  # the router's less the best, or log-probabilities; in that order
        ]
    )


def row_bytes(anatomy: Anatomy) -> int:
    """What observing holds for one position, beyond a plain pass: every result of a step, and the effects."""
    inner = max(block.expert_width for block in anatomy.expert_blocks)
    dense = max(block.mlp_width for block in anatomy.expert_blocks)
    floats = candidates(anatomy) * (3 * inner + 4 * anatomy.width) + 3 * dense + 12 * anatomy.width
    return 4 * floats + 4 * observation_type(anatomy).itemsize


def routed_steps(network: Network) -> list[Step]:
    blocks = {block.index for block in network.anatomy.expert_blocks}
    return [step for step in network.steps if step.kind == "mlp" and step.block in blocks]


def observe(network: Network, windows: Sequence[np.ndarray], ctx: int) -> Iterator[np.ndarray]:
    """For each routed step, an observation of each position. The stream is the uncut model's, bit for bit."""
    walk = Walk(network, [windows], ctx)
    for step in routed_steps(network):
        tap = _Observer(network, step)
        walk.take(step, Side(tap, ops=cast(Backend, tap.ops)))
        yield tap.observed


class _Observer(Tap):
    def __init__(self, network: Network, step: Step) -> None:
        self._network, self._step, self.ops = network, step, _Nudging(network.ops, candidates(network.anatomy))

    def advanced(self, sublayer: Sublayer, before: Stream, after: Stream) -> None:
        self.observed = _observe_step(self._network, self._step, self.ops, before, after)


def _observe_step(network: Network, step: Step, ops: "_Nudging", stream: Stream, advanced: Stream) -> np.ndarray:
    download, anatomy, count = network.ops.download, network.anatomy, candidates(network.anatomy)
    before, after = download(stream.x), download(advanced.x)
    # Taking the step again puts a nudge through whatever follows the experts, such as Gemma 4's two norms.
    effects = np.empty((len(after), count, anatomy.width), np.float32)
    for ops.nudged in range(count):
        nudged = network.advance(stream, step, UNCUT, cast(Backend, ops))
        np.subtract(download(nudged.x), after, effects[:, ops.nudged])
    # Later steps norm the stream, so an error counts in proportion to it. Taking the smaller of the two streams
    # protects the few experts that give a window's first token the huge values on which attention relies.
    energy = np.minimum(_squares(before), _squares(after))[:, None]
    with np.errstate(invalid="ignore", over="ignore"):
        first, second = np.triu_indices(count)
        gram = (effects @ effects.transpose(0, 2, 1))[:, first, second] / (ops.nudges[:, first] * ops.nudges[:, second])
    scores, observed = download(ops.scores), np.zeros(len(after), observation_type(anatomy))
    if not (np.isfinite(gram).all() and np.isfinite(scores).all()):
        raise SurgeryError(
            f"{network.source.path.name} gives values that are not finite by block {step.block}, so its experts cannot "
            "be ranked."
        )
    np.divide(gram, energy, observed["gram"], where=energy > 0)
    used = ops.slots[:, : anatomy.experts_used]
    observed["saliency"] = ops.weights * np.sqrt(_squares(download(ops.outputs)))[used]
    observed["order"], logits = _ranked(ops, scores)
    observed["logits"] = np.maximum(logits, _LOWEST_LOGIT)
    return observed


def _ranked(ops: "_Nudging", scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's experts in the order in which it would take them, and their logits."""
    if not (gating := ops.gating):
        order = np.argsort(-scores, kind="stable")
        logits = np.take_along_axis(scores, order, 1)
        return order, logits - logits[:, :1]
    # The candidates come as the back end chose them. The rest follow as they would if their groups were chosen.
    wanted = preferences(scores, replace(gating, groups=1, groups_used=1))
    places = np.full(scores.shape, ops.experts.shape[1])
    np.put_along_axis(places, ops.experts, np.arange(ops.experts.shape[1]), 1)
    order = np.lexsort((-wanted, places))
    with np.errstate(divide="ignore"):
        return order, np.log(np.take_along_axis(probabilities(scores, gating), order, 1))


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", rows, rows)


class _Nudging:
    """A back end for one step of one stream. It runs all the candidates, with no weight on those that are not used.

    With `nudged` set, the step can be taken again with that candidate's weight changed. An operation whose
    arguments are the very ones of the first time returns its first result, so only what follows the experts is redone.
    """

    def __init__(self, ops: Backend, candidates: int) -> None:
        self._ops, self._candidates = ops, candidates
        self._results: dict[tuple[Any, ...], tuple[Any, Any]] = {}  # with the arguments, which keeps their ids unique
        self.nudged: int | None = None

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        return lambda *arguments: self._once(operation, getattr(self._ops, operation), *arguments)

    def route(self, scores: Array, used: int, expert_scales: Array | None, gating: Gating | None) -> Routing:
        return self._once("route", self._widened, scores, used, expert_scales, gating)

    def combine(self, y: Array, routing: Routing) -> Array:
        ops, self.outputs = self._ops, y
        mixed = self._once("combine", ops.combine, y, routing)
        if self.nudged is None:
            return mixed
        slots, weights = (ops.upload(values[:, [self.nudged]].copy()) for values in (self.slots, self._scaled_nudges))
        return ops.add(mixed, ops.combine(y, replace(routing, slots=slots, weights=weights)))

    def _widened(self, scores: Array, used: int, expert_scales: Array | None, gating: Gating | None) -> Routing:
        ops = self._ops
        routing = ops.route(scores, self._candidates, expert_scales, gating)
        self.gating = gating and replace(
            gating, bias=None if gating.bias is None else ops.download(gating.bias).ravel()
        )
        self.scores, self.slots = scores, ops.download(routing.slots)
        self.experts = ops.download(routing.experts)[self.slots]
        self.weights = ops.download(ops.route(scores, used, expert_scales, gating).weights)
        # A norm after the experts is not linear, so each nudge is the one that barring would give: an expert in use
        # loses its weight, and a spare one gains that of the last in use.
        shares = np.maximum(ops.download(ops.route(scores, used, None, gating).weights), _LEAST_NUDGE)
        spare = self._candidates - used
        self.nudges = self._scaled_nudges = np.hstack([-shares, shares[:, -1:].repeat(spare, 1)])
        if expert_scales is not None:
            self._scaled_nudges = self.nudges * ops.download(expert_scales).ravel()[self.experts]
        return replace(routing, weights=ops.upload(np.pad(self.weights, ((0, 0), (0, spare)))))

    def _once(self, name: str, operation: Callable[..., Any], *arguments: Any) -> Any:
        key = (name, *(value if isinstance(value, int | float | str) else (id(value),) for value in arguments))
        if key in self._results:
            return self._results[key][0]
        result = operation(*arguments)
        if self.nudged is None:
            self._results[key] = result, arguments
        return result
