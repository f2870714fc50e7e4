"""What to do after a map: the cut to write, in a form that the user can run."""

from collections.abc import Sequence

from ablation.documents.records import Suggestion
from surgery.anatomy import Anatomy
from surgery.anatomy.cuts import Cut
from surgery.anatomy.kv import KvCache
from surgery.loading import llama_cpp, ollama
from surgery.model_file import ModelFile
from surgery.plan import plan
from surgery.plan.edits import Replace
from surgery.provenance.evidence import UNCUT_ROW
from surgery.provenance.results import Row
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError

_ONLY_OURS = "llama.cpp cannot load what this writes; gguf-engine can."


def suggest(file: ModelFile, rows: Sequence[Row], kv: KvCache) -> Suggestion:
    """The best passing cut that frees something in llama.cpp, or else the best in any form. `rows` are best first."""
    passing = [row["cut"] for row in rows if row["passes"] and row["cut"] != UNCUT_ROW and "reason" not in row]
    if not passing:
        return _repair(file)
    obstacle = "In the stock form no passing cut frees anything."
    for cut in passing:
        try:
            planned = plan(file, cut, "stock", kv=kv)
            if planned.bytes_freed <= 0 and planned.kv_bytes_freed <= 0:
                continue
            verdict, in_ollama = llama_cpp.judge(planned.child), ollama.judge_current(planned.child)
        except SurgeryError:
            continue
        if verdict.loads == in_ollama.loads == "no":
            obstacle = f"Nor can it load the stock form: {verdict.note}."
            continue
        note = (
            f"In the stock form, for {'Ollama' if verdict.loads == 'no' else 'llama.cpp'}, {cut} frees "
            f"{human_bytes(planned.bytes_freed)} of weights and {human_bytes(planned.kv_bytes_freed)} of KV cache."
        )
        if cut != passing[0]:
            note += f" {passing[0]} does less harm, but frees something only in the declared form, for gguf-engine."
        return {"cut": cut, "form": "stock", "note": note}
    return {"cut": passing[0], "form": "declared", "note": f"{_ONLY_OURS} {obstacle}"}


def _repair(file: ModelFile) -> Suggestion:
    """The form for a search with repairs."""
    block = next((block.index for block in Anatomy.of(file).blocks if block.owns_kv), 0)
    try:
        if llama_cpp.judge(plan(file, [Replace(Cut("attn", block))], "stock").child).loads != "no":
            return {"cut": None, "form": "stock", "note": "The stock form is the one that llama.cpp loads."}
    except SurgeryError:
        pass
    return {"cut": None, "form": "declared", "note": f"{_ONLY_OURS} It runs a repair only in a dense llama model."}
