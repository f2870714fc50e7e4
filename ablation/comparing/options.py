"""What the user asks of a comparison. Nothing heavy is imported here."""

from dataclasses import KW_ONLY, dataclass

from ablation.settings import KvOptions, Settings, Words
from surgery.support.arguments import PathName, Paths


@dataclass(frozen=True)
class CompareOptions(Settings, KvOptions):
    models: Paths
    reference: PathName
    _: KW_ONLY
    out: PathName | None = None
    kv_type: Words = ()  # none: f16
    skip_unusable: bool = False
