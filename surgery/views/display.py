"""The results of the `surgery` commands, as text for people."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from surgery.plan.edits import summarise
from surgery.provenance.documents import Record, encoded_tensors
from surgery.provenance.runtimes import Runtime
from surgery.support.console import human_bytes, show, show_table
from surgery.views.diff import ranges
from surgery.views.documents import BlockRow, Cost, Diff, Inspection, Items, KeyChange, TensorChange, Value

MAX_VALUE_CHARACTERS = 70
_STATE_BASIS = "(float32, for one sequence at any context)"
MOST_ALIKE_ROWS = 4  # more that differ only in their types and sizes, as after a fit, are shown as one


def show_removal(record: Record, path: str, dry_run: bool) -> None:
    child, kv = record["child"], record["kv"]
    verb = "Would write" if dry_run else "Wrote"
    show(f"{verb} {path} ({human_bytes(child['bytes'])}, {record['recipe']['form']} form)")
    for explanation, cuts in _grouped((_explanation(method), method["cut"]) for method in record["methods"]).items():
        show(f"  {', '.join(summarise(','.join(cuts).split(',')))}: {explanation}")
    groups = record["tensors_removed"], record["tensors_added"], record["tensors_changed"]
    tensors = [
        f"{len(group)} {what}" for what, group in zip(("removed", "added", "changed"), groups, strict=True) if group
    ]
    show(f"Tensors     {', '.join([*tensors, str(record['tensors_unchanged'])])} kept byte for byte")
    if types := Counter(tensor["type"] for tensor in encoded_tensors(record)):
        show(f"New types   {', '.join(f'{count} {name}' for name, count in types.most_common())}")
    share = record["bytes_freed"] / record["parent"]["bytes"]
    show(f"Freed       {_exact(record['bytes_freed'])} of weights, {share:.2%} of the file")
    cache = "full-length" if kv["cache"] == "full" else "window-only"
    show(
        f"KV freed    {_exact(record['kv_bytes_freed'])} of {human_bytes(kv['parent_bytes'])} "
        f"(f16, {cache} cache, context {kv['context']:,})"
    )
    if state := record.get("state"):
        freed = state["parent_bytes"] - state["child_bytes"]
        show(f"State freed {_exact(freed)} of {human_bytes(state['parent_bytes'])} {_STATE_BASIS}")
    _show_runtimes(record["runtimes"])
    if build := record.get("llama_cpp_build"):
        show(f"llama.cpp   build {build} is the oldest known to run it")
    if not dry_run:
        show(f"SHA-256     {child['sha256']}, recorded in SURGERY.json")


def show_inspection(report: Inspection) -> None:
    shards = f" in {report['shards']} shards" if report["shards"] > 1 else ""
    show(f"{report['name']}: {_exact(report['bytes'])}{shards}, GGUF version {report['gguf_version']}")
    show(f"Model       {', '.join(_shape(report))}")
    types = ", ".join(f"{t['tensors']} {t['type']} ({human_bytes(t['bytes'])})" for t in report["types"])
    show(f"Tensors     {report['tensors']}: {types}" if types else "Tensors     0")
    if (shape := report["shape"]) and shape["expert_bytes"]:
        show(
            f"Experts     {shape['experts']} in a block, of which a token uses {shape['experts_used']}; one fewer in "
            f"every block frees {human_bytes(shape['expert_bytes'])}"
        )
    if kv := report["kv"]:
        show(
            f"KV cache    {human_bytes(kv['full_bytes'])} full-length, {human_bytes(kv['window_bytes'])} window-only "
            f"(f16, context {kv['context']:,})"
        )
        if shape and shape["state_bytes"]:
            show(f"State       {human_bytes(shape['state_bytes'])} in the recurrent mixers {_STATE_BASIS}")
        show(f"Removed     {', '.join(report['absent']) or 'nothing is declared absent'}")
    _show_runtimes(report["runtimes"])
    if report["blocks"]:
        show()
        headings = ["Blocks", "Attention", "Heads/KV x size", "MLP width", "Types", "Size"]
        show_table(headings, _block_rows(report["blocks"]), right=[3, 5])
    if report["cuts"]:
        _show_costs(report)
    for note in report["notes"]:
        show(f"\n{note}")


def show_diff(report: Diff) -> None:
    for label, file in (("A", report["a"]), ("B", report["b"])):
        show(f"{label}  {file['name']}: {_exact(file['bytes'])}, {file['tensors']} tensors")
    if report["tensors"]:
        show()
        show_table(["Tensor", "Difference", "Blocks"], _tensor_rows(report["tensors"]))
    if lost := report["experts_lost"]:
        show()
        show_table(
            ["Block", "Experts of A that B lacks"], ([entry["block"], ranges(entry["experts"])] for entry in lost)
        )
    if report["keys"]:
        show()
        show_table(["Key", "A", "B"], map(_key_row, report["keys"]))
    alike = "the same, byte for byte" if report["bytes_compared"] else "of the same type and shape"
    show(f"\n{'' if report['tensors'] else 'All '}{report['same_tensors']} tensors are {alike}.")
    if not report["keys"]:
        show("The keys are the same.")


def _shape(report: Inspection) -> list[str]:
    parts = [report["architecture"] or "no architecture"]
    if shape := report["shape"]:
        blocks = f"{shape['blocks']} blocks"
        if shape["recurrent_blocks"]:
            blocks += f" ({shape['recurrent_blocks']} recurrent)"
        if shape["prediction_blocks"]:
            blocks += f" and {shape['prediction_blocks']} for multi-token prediction"
        parts += [blocks, f"width {shape['width']:,}"]
        parts += [f"vocabulary {shape['vocabulary']:,}", f"context {shape['context_length']:,}"]
        if shape["experts"]:
            parts.append(f"{shape['experts']} experts")
    return parts


def _block_rows(blocks: list[BlockRow]) -> Iterator[list[str]]:
    details = [(_block_shape(block), (*block["types"], block["bytes"])) for block in blocks]
    for (shape, _), alike in _grouped(zip(_coarsened(details), blocks, strict=True)).items():
        types = " ".join(sorted({name for block in alike for name in block["types"]}))
        yield [ranges(block["index"] for block in alike), *shape, types, _span([block["bytes"] for block in alike])]


def _coarsened(rows: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """Each row is a kind and a detail. A kind with too many different details loses them."""
    counts = Counter(kind for kind, _ in set(rows))
    return [(kind, detail if counts[kind] <= MOST_ALIKE_ROWS else None) for kind, detail in rows]


def _span(sizes: Sequence[int]) -> str:
    return " to ".join(dict.fromkeys(map(human_bytes, (min(sizes), max(sizes)))))


def _block_shape(block: BlockRow) -> tuple[str, ...]:
    kind = block["kind"] + (f" {block['window']:,}" if block["kind"] == "sliding" else "")
    if block["state_bytes"]:
        kind = f"{block['mixer']}, {human_bytes(block['state_bytes'])} of state"
    if block["kv_donor"] is not None and block["kind"] in ("sliding", "global"):
        kind += f", KV of {block['kv_donor']}"
    heads = f"{block['heads']}/{block['kv_heads']} x {block['head_size']}" if block["kv_heads"] else "-"
    width = f"{block['expert_width']:,} (each expert)" if block["experts"] else f"{block['mlp_width']:,}"
    return f"{kind}, latent" if block["latent"] else kind, heads, width if block["mlp_width"] else "none"


def _explanation(method: dict[str, str]) -> str:
    return (f"{method['mixer']}; " if "mixer" in method else "") + method["explanation"]


def _cost_row(cost: Cost, with_state: bool) -> tuple[str | None, ...]:
    sizes = [cost["kv_bytes_freed"], cost["kv_window_bytes_freed"]]
    if with_state:
        sizes.append(cost["state_bytes_freed"])
    return *(human_bytes(size or 0) for size in sizes), cost["method"]


def _show_costs(report: Inspection) -> None:
    show(f"\nWhat each cut would free in the {report['form']} form:")
    rows, with_state = [], any(block["state_bytes"] for block in report["blocks"])
    for kind in ("attn", "mlp", "block"):
        costs = [cost for cost in report["cuts"] if cost["cut"].startswith(kind) and not cost["refusal"]]
        details = [(_cost_row(cost, with_state), human_bytes(cost["bytes_freed"] or 0)) for cost in costs]
        for (row, _), alike in _grouped(zip(_coarsened(details), costs, strict=True)).items():
            blocks = ranges(int(cost["cut"].partition(":")[2]) for cost in alike)
            rows.append([kind, _span([cost["bytes_freed"] or 0 for cost in alike]), *row, blocks])
    sizes = ["Weights", "KV, full", "KV, window"]
    if with_state:
        sizes.append("State")
    show_table(["Cut", *sizes, "Method", "Blocks"], rows, right=range(1, len(sizes) + 1))
    for refusal, cuts in _grouped((cost["refusal"], cost["cut"]) for cost in report["cuts"] if cost["refusal"]).items():
        show(f"Refused ({', '.join(cuts)}): {refusal}")


def _show_runtimes(runtimes: list[Runtime]) -> None:
    for number, runtime in enumerate(runtimes):
        note = f" ({runtime['note']})" if runtime["note"] else ""
        show(f"{'' if number else 'Loads in':12}{runtime['name']}: {runtime['loads']}{note}")


def _tensor_rows(groups: list[TensorChange]) -> Iterator[list[str]]:
    """Tensors of one name that were given several types share a row, which counts each type."""

    def kind(group: TensorChange) -> tuple[object, ...]:
        if group["change"] not in ("type", "shape"):
            return (id(group),)
        return group["name"], group["a"], str(group["b"]).partition(" ")[2]  # a change of shape has it after the type

    for (*_, shape), alike in _grouped((kind(group), group) for group in groups).items():
        if len(alike) == 1:
            yield _tensor_row(alike[0])
            continue
        alike.sort(key=lambda group: -len(group["tensors"]))
        types = ", ".join(f"{len(group['tensors'])} {group['b'].partition(' ')[0]}" for group in alike)
        blocks = ranges(sorted(block for group in alike for block in group["blocks"]))
        yield [alike[0]["name"], f"{alike[0]['a']} -> {types} {shape}".rstrip(), blocks]


def _tensor_row(group: TensorChange) -> list[str]:
    words = {"only_in_a": "only in A", "only_in_b": "only in B", "bytes": "other bytes"}
    name = group["tensors"][0] if len(group["tensors"]) == 1 else group["name"]
    if group["change"] == "sliced":
        return [name, f"{group['b']} of A's {group['a']} experts, byte for byte", ranges(group["blocks"])]
    if group["change"] == "moved":
        return [group["name"], f"B's block N is A's N{group['shift']:+}", ranges(group["blocks"])]
    return [name, words.get(group["change"]) or f"{group['a']} -> {group['b']}", ranges(group["blocks"])]


def _key_row(change: KeyChange) -> list[str]:
    items = change["items"] if change["change"] == "value" else None
    cells = [_value(side, items, typed=change["change"] == "type") for side in (change["a"], change["b"])]
    return [change["key"], *cells]


def _value(shown: Value | None, items: Items | None, typed: bool) -> str:
    if shown is None:
        return "(absent)"
    value = shown["value"]
    if typed or value is None:
        differing = (
            f", {items['count']:,} differ, the first at {items['first'][0]:,}" if items and items["count"] else ""
        )
        return shown["type"] + differing
    if isinstance(value, list) and items and items["count"]:
        spots = _grouped((json.dumps(value[index], ensure_ascii=False), index) for index in items["first"])
        text = "; ".join(f"{item} at {ranges(indices)}" for item, indices in spots.items())
    else:
        text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_VALUE_CHARACTERS else f"{text[: MAX_VALUE_CHARACTERS - 3]}..."


def _exact(count: int) -> str:
    return f"{human_bytes(count)} ({count:,} B)" if abs(count) >= 1024 else human_bytes(count)


def _grouped(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for key, member in pairs:
        groups.setdefault(key, []).append(member)
    return groups
