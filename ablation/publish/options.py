"""What the user asks of `ablate publish`. Nothing heavy is imported here."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from ablation.settings import Credits, RepositoryName, Words
from surgery.support.arguments import KvContext, PathName, byte_size, check_fields


@dataclass(frozen=True)
class PublishOptions(Credits):
    results: PathName
    out: PathName
    _: KW_ONLY
    repo: RepositoryName | None = None
    mmproj: PathName | None = None
    proof_text: PathName | None = None
    split_size: Annotated[int | str, byte_size(decimal=True)] | None = None
    kv_ctx: KvContext | None = None  # None: the fit's
    without: Words = ()  # labels

    def __post_init__(self) -> None:
        check_fields(self)
