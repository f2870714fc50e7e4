"""What the user asks of a map, a score, a ladder of experts and an imatrix. Nothing heavy is imported here."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from ablation.settings import (
    DEFAULT_ERROR_RATE,
    KvOptions,
    Numbers,
    Positions,
    Probability,
    ProbeLength,
    Settings,
    Voucher,
    Words,
)
from surgery.support.arguments import PathName

RankBy = Literal["error", "reap", "frequency"]
RANKINGS: tuple[str, ...] = get_args(RankBy)  # of experts, the default first


@dataclass(frozen=True)
class MapOptions(Settings, KvOptions):
    model: PathName | None
    _: KW_ONLY
    out: PathName | None = None
    reference: PathName | None = None
    kinds: Words = ("attn", "mlp", "block")
    blocks: Numbers | None = None
    exhaustive: bool = False
    error_rate: Probability = DEFAULT_ERROR_RATE


@dataclass(frozen=True)
class ScoreOptions(Settings):
    model: PathName
    reference: PathName
    _: KW_ONLY
    kv_type: str = "f16"
    held_out_by: Voucher | None = None
    task: PathName | None = None
    recall_ctx: ProbeLength | None = None


@dataclass(frozen=True)
class ExpertsOptions(Settings):
    model: PathName | None
    _: KW_ONLY
    out: PathName | None = None
    keep: Numbers | None = None
    rank_by: RankBy = "error"
    fit_positions: Positions | None = None


@dataclass(frozen=True)
class ImatrixOptions(Settings):
    model: PathName | None
    out: PathName = "imatrix.gguf"
    _: KW_ONLY
    process_output: bool = False
    overwrite: bool = False
