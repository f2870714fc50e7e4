"""What `inspect --json` and `diff --json` print. The schemas say what each field means."""

from typing import Any, NotRequired, TypedDict

from surgery.provenance.runtimes import Runtime


class KvSizes(TypedDict):
    full_bytes: int
    window_bytes: int


class KvTotals(KvSizes):
    type: str
    context: int


class BlockRow(TypedDict):
    index: int
    kind: str
    mixer: str | None
    heads: int
    kv_heads: int
    head_size: int
    window: int | None
    kv_donor: int | None
    mlp_width: int
    experts: bool
    expert_width: int
    latent: bool
    types: list[str]
    bytes: int
    kv: KvSizes
    state_bytes: int


class Cost(TypedDict):
    cut: str
    method: str | None
    bytes_freed: int | None
    kv_bytes_freed: int | None
    kv_window_bytes_freed: int | None
    state_bytes_freed: int | None
    refusal: str | None


class TypeShare(TypedDict):
    type: str
    tensors: int
    bytes: int


class FileSummary(TypedDict):
    name: str
    bytes: int
    tensors: int


class Inspection(FileSummary):
    schema_version: str
    shards: int
    gguf_version: int
    alignment: int
    architecture: str
    keys: int
    types: list[TypeShare]
    form: str
    shape: dict[str, int] | None
    kv: KvTotals | None
    absent: list[str]
    blocks: list[BlockRow]
    cuts: list[Cost]
    runtimes: list[Runtime]
    notes: list[str]


class Value(TypedDict):
    type: str
    value: Any


class Items(TypedDict):
    count: int
    first: list[int]


class KeyChange(TypedDict):
    key: str
    change: str
    a: Value | None
    b: Value | None
    items: Items | None


class TensorChange(TypedDict):
    change: str
    name: str
    blocks: list[int]
    shift: NotRequired[int]
    a: NotRequired[str | None]
    b: NotRequired[str | None]
    tensors: list[str]


class LostExperts(TypedDict):
    block: int
    experts: list[int]


class Diff(TypedDict):
    schema_version: str
    a: FileSummary
    b: FileSummary
    bytes_compared: bool
    same: bool
    same_tensors: int
    keys: list[KeyChange]
    tensors: list[TensorChange]
    experts_lost: list[LostExperts]
