"""What the user asks of any job. Nothing heavy is imported here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.options import DEVICES, PRECISIONS
from surgery.support.arguments import (
    byte_size,
    check_fields,
    choice,
    flag,
    keywords,
    number,
    path,
    several,
    text,
    token_count,
    whole,
)
from surgery.support.errors import SurgeryError

RANKINGS = ("error", "reap", "frequency")  # of experts, the default first


@dataclass(frozen=True)
class Bar:
    max_kld: float = 0.05
    min_margin_top1: float = 0.97

    def __post_init__(self) -> None:
        check_fields(self, max_kld=number, min_margin_top1=number)
        if not 0 <= self.max_kld < math.inf:
            raise SurgeryError(f"--max-kld is in nats and must be 0 or more, not {self.max_kld}.")
        if not 0 <= self.min_margin_top1 <= 1:
            raise SurgeryError(
                f"--min-margin-top1 is a fraction from 0 to 1, such as 0.97, not {self.min_margin_top1}."
            )

    def checks(self, kld: float, margin_top1: float) -> dict[str, bool]:
        return {"kld": kld <= self.max_kld, "margin_top1": margin_top1 >= self.min_margin_top1}


@dataclass(frozen=True)
class Settings:
    """The options that the `ablate` commands share, under the same names."""

    corpus: str | Path | Sequence[str | Path] = ()
    text_field: str | None = None
    positions: int | None = None
    ctx: int | None = None  # None: 512, or the model's context if that is shorter
    seed: int = 0
    max_kld: float = Bar.max_kld
    min_margin_top1: float = Bar.min_margin_top1
    passages: int = 5  # quoted from the corpus, for each row that gets any
    memory: int | None = None  # bytes
    scheduler: str | None = None
    device: str = "auto"
    device_options: Mapping[str, Any] = field(default_factory=dict)
    parse_special: bool = False
    allow_zeros: bool = False

    def __post_init__(self) -> None:
        check_fields(
            self,
            corpus=several(path),
            text_field=text,
            positions=token_count(1),
            ctx=token_count(2),
            seed=whole(0),
            max_kld=number,
            min_margin_top1=number,
            passages=whole(0, 100),
            memory=byte_size(),
            scheduler=text,
            device=choice(*DEVICES),
            device_options=keywords(device_memory=byte_size(), precision=choice(*PRECISIONS)),
            parse_special=flag,
            allow_zeros=flag,
        )
        Bar(self.max_kld, self.min_margin_top1)

    @property
    def bar(self) -> Bar:
        return Bar(self.max_kld, self.min_margin_top1)
