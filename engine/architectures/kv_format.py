"""What happens to keys and values on their way into a cache, as in llama.cpp under -ctk and -ctv."""

from dataclasses import dataclass

from engine.backend import Array, Backend, Batch, Heads, Past
from engine.tensor_types import is_quantised
from surgery.anatomy import Anatomy, BlockSpec

_LEAST_RUN = 64


@dataclass(frozen=True)
class KvFormat:
    """Before they are quantised, keys and values go through a Hadamard transform, which spreads their outliers.

    Queries go through the same one as the keys, so scores stay the same, and it is undone on the result.
    """

    type_name: str = "F32"
    key_run: int | None = None  # the values of a head that are transformed together, if any are
    value_run: int | None = None

    @classmethod
    def of(cls, anatomy: Anatomy, block: BlockSpec) -> "KvFormat":
        """Keys are transformed in runs of the largest power of two that divides a head, and values in the least.

        A latent, which is the value too, is not transformed.
        """
        if block.keys_only or any(other.head_size % _LEAST_RUN for other in anatomy.blocks if other.owns_kv):
            return cls()
        return cls(
            key_run=block.head_size & -block.head_size, value_run=None if block.value_size % _LEAST_RUN else _LEAST_RUN
        )

    def attend(
        self, ops: Backend, q: Array, k: Array, v: Array, batch: Batch, heads: Heads, past: Past | None
    ) -> Array:
        """The batch's own keys and values are rounded too, so the result is the same wherever a sequence is split."""
        if self.type_name != "F32":
            k, v = (ops.round_to(self.type_name, x) for x in self._hadamard_pair(ops, k, v))
        if is_quantised(self.type_name):
            # llama.cpp multiplies keys and queries as integers. That rounding is a third of a Q8_0 cache's damage.
            q = ops.round_to("Q8_0", self._hadamard(ops, q, self.key_run))
        return self._hadamard(ops, ops.attend(q, k, v, batch, heads, past), self.value_run)

    def remember(self, ops: Backend, past: Past, k: Array, v: Array, batch: Batch) -> None:
        ops.remember(past, *self._hadamard_pair(ops, k, v), batch)

    def _hadamard_pair(self, ops: Backend, k: Array, v: Array) -> tuple[Array, Array]:
        return self._hadamard(ops, k, self.key_run), self._hadamard(ops, v, self.value_run)

    def _hadamard(self, ops: Backend, x: Array, run: int | None) -> Array:
        return ops.hadamard(x, run) if run and is_quantised(self.type_name) else x
