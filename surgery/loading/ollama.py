"""What Ollama accepts, from its source. It has not been run, so the best that is said of it is "untested"."""

from surgery.anatomy import Anatomy
from surgery.anatomy.recurrence import LISTED
from surgery.loading import builds, llama_cpp
from surgery.loading.verdict import Verdict, no


def judge_current(anatomy: Anatomy) -> Verdict:
    """From 0.30 it runs every model in llama.cpp, after mending the files that its own converter wrote."""
    verdict = llama_cpp.judge(anatomy, in_ollama=True)
    return verdict if verdict.loads != "yes" else Verdict("untested", "it should, since it builds on llama.cpp")


def judge_earlier(anatomy: Anatomy) -> Verdict:
    """0.24 has an engine of its own for some architectures, and leaves the others to llama.cpp."""
    if need := next((need for need in builds.needs(anatomy) if need.silent), None):
        return no(f"it is no newer than llama.cpp's build {builds.OLDER_BUILD}, and {need.reason}")
    if not anatomy.family.ollama.own_engine:
        verdict = llama_cpp.judge(anatomy)
        return verdict if verdict.loads != "yes" else Verdict("untested", "it should, through its copy of llama.cpp")
    heads = anatomy.fields.get(f"{anatomy.architecture}.attention.head_count")
    if heads and heads.count is not None and not anatomy.family.recurrence:
        return no("its own engine reads one head_count, and crashes on one for each block; use 0.30 or --form zeroed")
    if anatomy.absent:
        return no(llama_cpp.DECLARED)
    if f"{anatomy.architecture}.{LISTED}" in anatomy.fields:
        return no(f"its own engine does not read {LISTED}; use --form zeroed")
    verdict = llama_cpp.judge(anatomy, in_ollama=True)
    doubt = ", but 0.30 refuses this file" if verdict.loads == "no" else ""
    return Verdict("untested", f"its own engine runs {anatomy.architecture}{doubt}")
