"""The KV cache that a model is measured with."""

from engine.network import Network, Variant
from surgery.anatomy.kv import check_kv_type
from surgery.support.errors import SurgeryError

UNROUNDED = "f16"  # counted at two bytes a value, and measured in float32, as in a map
MEASURED_KV_TYPES = (UNROUNDED, "q8_0", "q4_0")


def kv_type_named(name: str) -> str:
    if (kv_type := name.strip().lower()) not in MEASURED_KV_TYPES:
        raise SurgeryError(f"--kv-type takes f16, q8_0 or q4_0, not {name[:60]!r}.")
    return kv_type


def with_cache(network: Network, kv_type: str) -> Variant:
    """The uncut model, attending to keys and values as such a cache holds them."""
    try:
        check_kv_type(kv_type, network.anatomy.blocks)
    except SurgeryError as error:
        raise SurgeryError(f"cannot measure {network.file.path.name} with that --kv-type: {error}") from None
    return Variant() if kv_type == UNROUNDED else Variant(kv_type=kv_type)
