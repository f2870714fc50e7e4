"""The state of a forward pass between two sublayers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.backend import Array, Batch


@dataclass(frozen=True, eq=False)
class Stream:
    """All that later steps need. It is never changed, so any number of variants can go on from one."""

    x: Array  # [rows, width]
    batch: Batch
    shared_kv: Mapping[int, tuple[Array, Array]] = field(default_factory=dict)  # the batch's k and v, by donor
    # Only when generating: by block, the `Past` of an attention or the `State` of a recurrent mixer.
    cache: Mapping[int, Any] = field(default_factory=dict)
