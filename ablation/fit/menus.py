"""The types that each tensor may take."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from ablation.fit.options import FitOptions
from ablation.fit.parent import used_tensors
from ablation.probes.overflow import FLOAT16_MAX, NEAR, Peak, overflow
from engine.encoding.tensor import encodable_types
from engine.network import Network
from surgery.anatomy.memory import unloaded_tensors
from surgery.loading.tensors import OLLAMA_PREDICTION
from surgery.plan.requantising import requantisable

_PREDICTION_TYPES = ("Q8_0", "F16")  # the first that holds its rows
_BARRED = NEAR / 2  # of a limit, so that a file is still clear of it on the text that proves it


def bits(type_name: str) -> float:
    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    return 8 * size / weights


def _group(type_name: str) -> int:
    return GGML_QUANT_SIZES[GGMLQuantizationType[type_name]][0]


@dataclass(frozen=True)
class Menus:
    by_tensor: Mapping[str, list[str]]  # each from the fewest bits
    warnings: list[str]


def menus_of(
    network: Network, options: FitOptions, largest_weights: Mapping[str, float], peaks: Mapping[str, Peak]
) -> Menus:
    """`peaks` are those of each matrix's inputs. They and the largest weights may be empty, until they are known."""
    used, unloaded, menus = used_tensors(network), unloaded_tensors(network.anatomy), {}
    heads, idle, barred, unlisted = list[str](), list[str](), list[str](), list[str]()
    for tensor in requantisable(network.anatomy):
        name, own = tensor.name, tensor.type.name
        holding = [kind for kind in encodable_types() if tensor.shape[-1] % _group(kind) == 0]
        if largest_weights.get(name, 0) > FLOAT16_MAX:  # every other type has float16 values or scales
            holding = [kind for kind in holding if kind == "BF16"]
        if "types" in options.without:
            menus[name] = [own]
        elif name in used:
            menus[name] = usual = _menu(own, holding, options.types)
            safe = [kind for kind in (*holding, own) if not overflow(name, kind, peaks.get(name, Peak(0, 0)), _BARRED)]
            if set(usual) - set(safe):
                # A NaN is worse than a type that was not asked for.
                asked = options.types if set(options.types) & set(safe) else ()
                menus[name] = _menu(own, safe, asked, may_keep=own in safe)
                barred.append(name)
            if options.types and menus[name][0] not in options.types:
                unlisted.append(name)
        elif name in unloaded or name.startswith(OLLAMA_PREDICTION):
            smaller = (kind for kind in _PREDICTION_TYPES if kind in holding and bits(kind) < bits(own))
            menus[name] = [next(smaller, own)]
            heads.append(name)
        else:
            menus[name] = [own]
            idle.append(name)
    notes = {
        "are of a prediction head, which the text does not run through, so they get no fewer than 8 bits": heads,
        "are not used on text, so nothing calibrates them, and they keep their bytes": idle,
        "have inputs that come near llama.cpp's float16 limits, so the types that would overflow were barred": barred,
        "cannot take any of --types, and so have another type": unlisted,
    }
    return Menus(
        menus, [f"{len(names):,} tensors, such as {names[0]}, {note}." for note, names in notes.items() if names]
    )


def _menu(own: str, possible: list[str], asked: Collection[str], *, may_keep: bool = True) -> list[str]:
    """A type that is no smaller than the parent's gains nothing, unless the parent's own is ruled out."""
    kinds = {kind for kind in possible if kind in asked or not asked}
    if "F16" in kinds:  # it is the finer, wherever its range is enough
        kinds.discard("BF16")
    menu = {kind for kind in kinds if bits(kind) < bits(own)}
    if not may_keep:
        menu |= {kind for kind in kinds if bits(kind) == bits(own)}
    elif own in asked or not asked:
        menu.add(own)
    return sorted(menu or kinds or {own}, key=lambda kind: (bits(kind), kind))
