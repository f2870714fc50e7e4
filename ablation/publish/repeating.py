"""The commands with which a reader gets the original and the text, and repeats a card's figures in llama-perplexity."""

from dataclasses import dataclass

from ablation.publish.release import PROOF_TEXT, Release, ReleasedFile
from ablation.report.markdown import for_readers
from ablation.report.templating import local
from surgery.sources.hub_names import PREFIX

# The test part of WikiText-2, from where llama.cpp's scripts/get-wikitext-2.sh takes it.
WIKITEXT_SHA256 = "173c87a53759e0201f33e0ccf978e510c2042d7f2cb78229d9a50d79b9e7dd08"
_ARCHIVE = "wikitext-2-raw-v1.zip"
# From 32 tokens a batch, a build with BLAS leaves activations unrounded, and so finds less KLD than generation has.
_AS_A_CPU_ROUNDS = ["--device", "none", "-ub", "16"]
_ORIGINAL, _LOGITS = "original", "original.kld"


@dataclass(frozen=True)
class ReadersText:
    title: str
    path: str  # in the reader's folder
    commands: list[list[str]]  # that put it there
    is_provided: bool = True


@dataclass(frozen=True)
class Repetition:
    text: ReadersText
    commands: list[list[str]]
    logits_bytes: int


def text_for_readers(release: Release) -> ReadersText | None:
    """None unless the fit has a proof corpus that is published or can be downloaded."""
    if not (proof := release.fit.get("proof")):
        return None
    is_wikitext = proof["sha256"] == WIKITEXT_SHA256
    if release.proof_text:
        return ReadersText(
            "WikiText-2" if is_wikitext else f"{proof['name']}, which is {PROOF_TEXT} here", PROOF_TEXT, []
        )
    if not is_wikitext:
        return None
    download = ["hf", "download", "ggml-org/ci", _ARCHIVE, "--repo-type", "dataset", "--local-dir", "."]
    return ReadersText("WikiText-2", "wikitext-2-raw/wiki.test.raw", [download, ["unzip", "-o", _ARCHIVE]])


def repetition_of(release: Release, file: ReleasedFile) -> Repetition | None:
    if not (proof := release.fit.get("proof")):
        return None
    text = text_for_readers(release) or ReadersText(proof["name"], local(proof["name"]), [], is_provided=False)
    commands, original, protocol = [*text.commands], for_readers(release.reference), release.fit["protocol"]
    if original.startswith(PREFIX):
        commands.append(["surgery", "fetch", original, "-o", _ORIGINAL])
        original = f"{_ORIGINAL}/{release.reference['name']}"
    shared = ["-c", str(protocol["ctx"]), "--kl-divergence-base", _LOGITS]
    commands.append(["llama-perplexity", "-m", original, "-f", text.path, "--chunks", str(proof["chunks"]), *shared])
    if any(one["held_out"] and one["held_out"].get("stands_in_for_original") for one in release.fit["files"]):
        commands[-1] += _AS_A_CPU_ROUNDS  # the original is quantised too
    commands.append(["llama-perplexity", "-m", file.names[0], *shared, "--kl-divergence", *_AS_A_CPU_ROUNDS])
    if (kv_type := file.proved.entry["kv_type"]) != "f16":
        commands[-1] += ["-fa", "on", "-ctk", kv_type, "-ctv", kv_type]
    return Repetition(text, commands, 2 * protocol["held_out_positions"] * file.anatomy.vocabulary_size)
