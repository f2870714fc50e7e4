"""The card of a ladder, for people who have come to download a file and know nothing of this project."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from markupsafe import Markup

from ablation.documents.fit import BREAKS_ADAPTERS, FitDocument
from ablation.fit.labels import is_plain_label
from ablation.probes.replies import ANY_DAY
from ablation.publish.picks import Advice, Pick, advise, unbounded
from ablation.publish.release import IMATRIX, PLOT, Release, ReleasedFile
from ablation.publish.repeating import repetition_of
from ablation.report import fit as view
from ablation.report.behaviour import behaviour_table
from ablation.report.fit import Ladder
from ablation.report.markdown import for_readers, front_matter, render
from engine.generation.chat import ChatTemplate
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.sources.hub_names import PREFIX
from surgery.support.errors import SurgeryError

_LONGEST_OLLAMA_TAG = 80


def ladder_of(release: Release) -> Ladder:
    """With only the files that are published, each called by its label."""
    files = [file.proved.entry | {"label": file.label} for file in release.files]
    document: FitDocument = release.fit | {"files": files}
    return Ladder(document, by_label=True)


def card_of(release: Release) -> str:
    advice, ladder, header = advise(release), ladder_of(release), release.files[0].proved.file
    picks = [row.in_one_pool for row in advice if row.in_one_pool] or [unbounded(release, release.files[0])]
    whole = [pick for pick in picks if not pick.file.shards]
    whole += [unbounded(release, file) for file in release.files[::-1] if not file.shards]
    usual = (file for file in release.files if file.label == "Q4_K_M")
    example = next(usual, release.files[len(release.files) // 2])
    return render(
        "card_ladder.md",
        front_matter=_front_matter(release, header),
        release=release,
        fit=release.fit,
        ladder=ladder,
        behaviour=behaviour_table(ladder),
        view=view,
        link=_link,
        mean_kld=lambda metrics: f"{metrics['kld']:.6f}",  # as llama-perplexity prints it
        advice=list(_table_rows(advice)),
        commands=list(_commands(advice)) or [("", pick.command) for pick in picks if pick.command],
        first=picks[0],
        for_ollama=whole[0] if whole else None,  # it pulls no shards
        ollama_tag=_ollama_tag,
        example=example,
        prompt=_prompt_format(header),
        has_template="tokenizer.chat_template" in header,
        on_hub=lambda model: for_readers(model).startswith(PREFIX),
        repeat=repetition_of(release, example),
        folded=[file.label for file in release.files if file.proved.record["recipe"].get("encoding", {}).get("folds")],
        breaks_adapters=BREAKS_ADAPTERS,
        plot=PLOT,
        imatrix=IMATRIX if IMATRIX in release.companions else None,
    )


def _front_matter(release: Release, header: ModelFile) -> Markup:
    licences, more = release.licences, dict[str, object](quantized_by=release.quantized_by)
    if len(licences) > 1:
        more["license"] = licences
    if "other" in licences:
        more |= {f"license_{part}": header.get(f"general.license.{part}") for part in ("name", "link")}
    if release.projector:
        more["pipeline_tag"] = "image-text-to-text"
    is_pruned = any(file.proved.record["recipe"]["cuts"] for file in release.files)
    return front_matter(licences[0], release.base_model, is_pruned=is_pruned, is_requantised=True, more=more)


def _table_rows(advice: Sequence[Advice]) -> Iterator[tuple[str, Advice]]:
    """Amounts of memory that get the same advice share a row, such as `8 to 32`."""

    def shown(row: Advice) -> list[tuple[str, int] | None]:
        return [(pick.file.label, pick.takes) if pick else None for pick in (row.in_one_pool, row.on_a_gpu)]

    for _, (first, *others) in groupby(advice, shown):
        yield f"{first.gigabytes} to {others[-1].gigabytes}" if others else str(first.gigabytes), first


def _commands(advice: Sequence[Advice]) -> Iterator[tuple[str, list[str]]]:
    """Each distinct one, after words such as `8 or 12 GB on a GPU`."""
    columns: dict[str, list[Pick | None]] = {
        "on a CPU or a Mac": [row.in_one_pool for row in advice],
        "on a GPU": [row.on_a_gpu for row in advice],
    }
    for where, picks in columns.items():
        sizes: dict[tuple[str, ...], list[int]] = {}
        for row, pick in zip(advice, picks, strict=True):
            if pick and pick.command:
                sizes.setdefault(tuple(pick.command), []).append(row.gigabytes)
        for command, (*others, last) in sizes.items():
            amounts = f"{', '.join(map(str, others))} or {last}" if others else last
            yield f"{amounts} GB {where}", list(command)


def _link(repository: str) -> Markup | str:
    """A record's source may be any text, and is then left as text."""
    if not all(letter.isascii() and (letter.isalnum() or letter in "/._-") for letter in repository):
        return repository
    return Markup(f"[`{repository}`](https://huggingface.co/{repository})")


def _ollama_tag(file: ReleasedFile) -> str:
    """The Hub's registry takes a file's whole name too, which is the safer where the label is a variation."""
    return file.label if is_plain_label(file.label) or len(file.name) > _LONGEST_OLLAMA_TAG else file.name


def _prompt_format(file: ModelFile) -> str | None:
    """None if the model has no chat template that runs here."""
    messages = [{"role": "system", "content": "{system_prompt}"}, {"role": "user", "content": "{prompt}"}]
    try:
        tokenizer = Tokenizer.of(file)
        return tokenizer.unmask(ChatTemplate(file, tokenizer, ANY_DAY).lay_out(messages).text)
    except SurgeryError:
        return None
