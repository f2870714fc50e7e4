"""A header as every runtime must understand it, before any limit of that runtime's own."""

from dataclasses import dataclass

from surgery.anatomy import Anatomy
from surgery.loading.constants import Constants, read_constants
from surgery.loading.hybrids import read_prediction, read_recurrence
from surgery.loading.keys import Keys, Refusal
from surgery.loading.tensors import Shape, applied_tensors, check_shapes, dead_biases, is_idle


@dataclass(frozen=True)
class Reading:
    keys: Keys
    constants: Constants
    shapes: dict[str, Shape]  # of the tensors that are applied


def read(anatomy: Anatomy) -> Reading:
    """Raises Refusal if the keys and tensors do not make a model of their architecture, which must be a known one."""
    keys = Keys(anatomy)
    if anatomy.faults:
        raise Refusal(anatomy.faults[0])
    if anatomy.experts and not 0 < anatomy.experts_used <= anatomy.experts:
        raise Refusal(f"each token would use {anatomy.experts_used} of {anatomy.experts} experts")
    read_prediction(keys)
    read_recurrence(keys)
    constants = read_constants(keys)
    shapes, dead = applied_tensors(anatomy, constants), list(dead_biases(anatomy))
    check_shapes(anatomy, shapes)
    for block in anatomy.blocks:
        kv_heads = anatomy.blocks[block.kv_owner].kv_heads
        if block.attends and block.heads % kv_heads:
            raise Refusal(f"block {block.index} has {block.heads} heads, which its {kv_heads} KV heads cannot share")
    for name in anatomy.tensors:
        if name not in shapes and name not in dead and not is_idle(anatomy, name):
            raise Refusal(f"it has a tensor, {name:.80}, that {anatomy.architecture} does not apply")
    if dead:
        keys.assume(f"has {dead[0]}, which is ignored with any like it, as in llama.cpp")
    return Reading(keys, constants, shapes)
