"""What the records of the commands' options share. Nothing heavy is imported here.

A field's annotation is the rule that it is held to: see `surgery/support/arguments.py`.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal

from engine.options import PRECISIONS, device_name
from surgery.support.arguments import (
    KvContext,
    Memory,
    Paths,
    byte_size,
    check_fields,
    choice,
    keywords,
    probability,
    several,
    text,
    token_count,
    whole,
)
from surgery.support.errors import SurgeryError

if TYPE_CHECKING:
    from surgery.anatomy.kv import KvCache

DEFAULT_ERROR_RATE = 0.05
Lever = Literal["types", "experts", "cuts", "repairs", "cache", "folds"]  # a fit's ways to fewer bytes for a KLD
_LONGEST_NAME = 200
LICENCE_ID = r"[a-z0-9][a-z0-9.+_-]{0,99}"


def _words(name: str, value: Any) -> tuple[str, ...]:
    return tuple(",".join(several(text)(name, value)).lower().replace(",", " ").split())


def _voucher(name: str, value: Any) -> str:
    who = text(name, value).strip()
    if not 0 < len(who) <= _LONGEST_NAME:
        raise SurgeryError(
            f"--held-out-by takes the name of who vouches for the text, in 1 to {_LONGEST_NAME} characters."
        )
    return who


def _licence(name: str, value: Any) -> str:
    if not re.fullmatch(LICENCE_ID, identifier := text(name, value).strip().lower()):
        raise SurgeryError(f"--license takes the Hub's identifier of a licence, such as apache-2.0, not {value!r:.60}.")
    return identifier


def _repository(name: str, value: Any) -> str:
    """As both the Hub and llama.cpp allow it."""
    repository = text(name, value).strip().removeprefix("hf:")
    if not re.fullmatch(r"\w+([.-]\w+)*/\w+([.-]\w+)*", repository, re.ASCII) or len(repository) > _LONGEST_NAME:
        flag = f"--{name.replace('_', '-')}"
        raise SurgeryError(f"{flag} takes a repository on the Hub, as OWNER/NAME, not {value!r:.60}.")
    return repository


def _maker(name: str, value: Any) -> str:
    who = text(name, value).strip()
    if not (0 < len(who) <= _LONGEST_NAME and who.isprintable()):
        raise SurgeryError(f"--quantized-by takes a name on one line, in 1 to {_LONGEST_NAME} characters.")
    return who


Words = Annotated[Collection[str], _words]  # "a,b" or ["a", "b"], kept in lower case
Numbers = Annotated[Collection[int], several(whole(0))]
Positions = Annotated[int, token_count(1)]
ProbeLength = Annotated[int, token_count(0)]  # 0 leaves the probe out
Probability = Annotated[float, probability]
Voucher = Annotated[str, _voucher]
RepositoryName = Annotated[str, _repository]
DeviceOptions = Annotated[Mapping[str, Any], keywords(device_memory=byte_size(), precision=choice(*PRECISIONS))]


@dataclass(frozen=True)
class Bar:
    max_kld: float = 0.05
    min_margin_top1: float = 0.97

    def __post_init__(self) -> None:
        check_fields(self)
        if not 0 <= self.max_kld < math.inf:
            raise SurgeryError(f"--max-kld is in nats and must be 0 or more, not {self.max_kld}.")
        if not 0 <= self.min_margin_top1 <= 1:
            raise SurgeryError(
                f"--min-margin-top1 is a fraction from 0 to 1, such as 0.97, not {self.min_margin_top1}."
            )

    def checks(self, kld: float, margin_top1: float) -> dict[str, bool]:
        return {"kld": kld <= self.max_kld, "margin_top1": margin_top1 >= self.min_margin_top1}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that every measuring command has, under the same names. Each command's record extends it."""

    corpus: Paths = ()
    text_field: str | None = None
    positions: Positions | None = None
    ctx: Annotated[int, token_count(2)] | None = None  # None: 512, or the model's context if that is shorter
    seed: Annotated[int, whole(0)] = 0
    max_kld: float = Bar.max_kld
    min_margin_top1: float = Bar.min_margin_top1
    passages: Annotated[int, whole(0, 100)] = 5  # quoted from the corpus, for each row that gets any
    memory: Memory | None = None
    scheduler: str | None = None
    device: Annotated[str, device_name] = "auto"
    device_options: DeviceOptions = field(default_factory=dict)
    parse_special: bool = False
    allow_zeros: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
        Bar(self.max_kld, self.min_margin_top1)

    @property
    def bar(self) -> Bar:
        return Bar(self.max_kld, self.min_margin_top1)


@dataclass(frozen=True, kw_only=True)
class KvOptions:
    """The cache at which a command counts KV."""

    kv_ctx: KvContext = 4096
    kv_cache: Literal["full", "window"] = "full"

    @property
    def kv(self) -> "KvCache":
        from surgery.anatomy.kv import KvCache

        return KvCache(self.kv_ctx, self.kv_cache)


@dataclass(frozen=True, kw_only=True)
class Credits:
    """What a fitted file's header, or the card of some, says of where they come from."""

    license: Annotated[str, _licence] | None = None
    base_model: RepositoryName | None = None
    quantized_by: Annotated[str, _maker] | None = None
