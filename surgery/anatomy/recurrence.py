"""The mixers that stand in for an attention and keep a state of fixed size: their sizes, tensors and cost."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import ClassVar, Self

Shapes = dict[str, tuple[int, ...]]
PERIOD, LISTED = "full_attention_interval", "attention.recurrent_layers"
USUAL_PERIOD = 4
_FLOAT32_BYTES = 4
_SSM_KEYS = ("conv_kernel", "inner_size", "time_step_rank", "group_count", "state_size")


def recurs_by_number(period: int, count: int) -> list[bool]:
    """Which blocks are recurrent, where the last of each period has an attention."""
    return [index % period != period - 1 for index in range(count)]


@dataclass(frozen=True)
class Recurrence(ABC):
    """A causal convolution, then a matrix for each head if it has any. Heads share their keys in `groups`."""

    width: int
    taps: int
    inner: int  # the values that it gives its output matrix
    heads: int = 0
    groups: int = 0
    key_size: int = 0

    kind: ClassVar[str]  # as reports name it
    output: ClassVar[str] = "ssm_out"
    convolution: ClassVar[str] = "ssm_conv1d"
    biases: ClassVar[tuple[str, ...]] = ()  # that it may have
    keys: ClassVar[tuple[str, ...]] = tuple(f"ssm.{name}" for name in _SSM_KEYS)

    @classmethod
    def read(cls, width: int, whole: Callable[[str], int]) -> Self:
        return cls(width, *map(whole, cls.keys))

    @property
    def channels(self) -> int:
        """Of its convolution: the values, and each group's query and key."""
        return self.inner + 2 * self.groups * self.key_size

    @property
    def state_bytes(self) -> int:
        """For one sequence, at any length."""
        return _FLOAT32_BYTES * ((self.taps - 1) * self.channels + self.inner * self.key_size)

    @property
    def flops(self) -> int:
        """For one position, beside its matrix products: the convolution, and a write to and two reads of each head."""
        return 2 * self.taps * self.channels + 6 * self.inner * self.key_size

    def fault(self) -> str | None:
        """Why its sizes do not make a mixer."""
        sizes = self.taps, self.inner, self.heads, self.groups, self.key_size
        if self.taps < 2:
            return f"{self.keys[0]} is {self.taps}, and a convolution spans 2 tokens or more"
        if self.keys[1:] and (not all(sizes) or self.inner % self.heads or self.heads % self.groups):
            stated = ", ".join(f"{key} = {size:,}" for key, size in zip(self.keys, sizes, strict=True))
            return f"its {self.kind} does not divide into equal heads and groups ({stated})"
        return None

    @abstractmethod
    def matrices(self, present: Collection[str]) -> Shapes:
        """By stem. Converters lay them out in several ways, which the names `present` in a block tell apart."""

    def constants(self, present: Collection[str]) -> Shapes:
        """Its other tensors, by their whole name in the block."""
        return {f"{self.convolution}.weight": (self.channels, self.taps)}

    def tensors(self, present: Collection[str]) -> Shapes:
        return {f"{stem}.weight": shape for stem, shape in self.matrices(present).items()} | self.constants(present)


class DeltaNet(Recurrence):
    """Qwen 3.5's. Value head h takes the key of group h % groups."""

    kind, biases = "delta net", ("ssm_dt.bias",)

    def fault(self) -> str | None:
        if self.inner != self.heads * self.key_size:
            return f"ssm.inner_size is {self.inner:,}, and its {self.kind} has {self.heads} heads of {self.key_size}"
        return super().fault()

    def matrices(self, present: Collection[str]) -> Shapes:
        rows = {"attn_qkv": self.channels, "attn_gate": self.inner}
        if "attn_qkv_gate.weight" in present:
            rows = {"attn_qkv_gate": self.channels + self.inner}
        if "ssm_beta_alpha.weight" in present:
            return self._with_output(rows | {"ssm_beta_alpha": 2 * self.heads})
        return self._with_output(rows | {"ssm_beta": self.heads, "ssm_alpha": self.heads})

    def _with_output(self, rows: dict[str, int]) -> Shapes:
        return {stem: (count, self.width) for stem, count in rows.items()} | {self.output: (self.width, self.inner)}

    def constants(self, present: Collection[str]) -> Shapes:
        step_bias = "ssm_dt" if "ssm_dt" in present else "ssm_dt.bias"  # Ollama's converter leaves the suffix off
        own = {step_bias: (self.heads,), "ssm_a": (self.heads,), "ssm_norm.weight": (self.key_size,)}
        return super().constants(present) | own


class GroupedDeltaNet(DeltaNet):
    """Qwen3-Next's. Consecutive value heads share a key, and the rows of a fused matrix go group by group."""

    def matrices(self, present: Collection[str]) -> Shapes:
        rows = {"attn_qkv": self.channels, "attn_gate": self.inner}
        if "ssm_in.weight" in present:
            rows = {"ssm_in": self.channels + self.inner}
        return self._with_output(rows | {"ssm_ba": 2 * self.heads})


class Mamba2(Recurrence):
    kind, biases = "Mamba-2", ("ssm_dt.bias", "ssm_conv1d.bias")

    def matrices(self, present: Collection[str]) -> Shapes:
        rows = self.inner + self.channels + self.heads
        return {"ssm_in": (rows, self.width), self.output: (self.width, self.inner)}

    def constants(self, present: Collection[str]) -> Shapes:
        own: Shapes = {"ssm_dt.bias": (self.heads,), "ssm_a": (self.heads, 1), "ssm_d": (self.heads, 1)}
        own["ssm_norm.weight"] = self.groups, self.inner // max(1, self.groups)
        if "ssm_conv1d.bias" in present:
            own["ssm_conv1d.bias"] = (self.channels,)
        return super().constants(present) | own


class ShortConvolution(Recurrence):
    """LFM2's, which has no heads."""

    kind, output, convolution, keys = "convolution", "shortconv.out_proj", "shortconv.conv", ("shortconv.l_cache",)

    @classmethod
    def read(cls, width: int, whole: Callable[[str], int]) -> Self:
        return cls(width, whole(cls.keys[0]), width)

    def matrices(self, present: Collection[str]) -> Shapes:
        return {"shortconv.in_proj": (3 * self.width, self.width), self.output: (self.width, self.width)}
