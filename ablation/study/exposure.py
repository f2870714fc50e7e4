"""Which text a model's cuts and quantisation were chosen on, and so which text is held out from it."""

from dataclasses import dataclass
from pathlib import PureWindowsPath

from ablation.windows import Windows
from surgery.model_file import ModelFile
from surgery.provenance.descent import History, steps_of
from surgery.support.console import say


@dataclass(frozen=True)
class HeldOut:
    """The text of a proof."""

    windows: Windows
    why_not: str | None = None  # it is held out, after all
    vouched_by: str | None = None  # whose word it took that it is


@dataclass(frozen=True)
class Exposure:
    fingerprints: tuple[str, ...]  # of recorded text
    names: tuple[str, ...]  # of text that an importance matrix names, but does not record
    unknown: str | None  # why there may be more

    @classmethod
    def of(cls, file: ModelFile, history: History, *, as_parent: bool = False) -> "Exposure":
        """The text of a suspected ancestor counts too: leaving it out can do no harm.

        `as_parent` gives what a child of this file would inherit, whose own record is where its history may start.
        """
        steps = [*history.steps, *(step for record in history.suspected for step in steps_of(record))]
        corpora = [step["evidence"]["corpus"] if step["evidence"] else None for step in steps]
        used = [corpus.get("fingerprint") if corpus else None for corpus in corpora]
        named = [corpus["name"] for corpus in corpora if corpus and "fingerprint" not in corpus]
        unknown = None
        if not history.record and not as_parent:
            unknown = "no record says which text the file was made with"
        elif not all(used):
            unknown = "no record says which text the cuts were chosen on"
        elif "quantize.imatrix.file" in file:
            unknown = "it was quantised with an importance matrix, whose text is not recorded"
        if isinstance(dataset := file.get("quantize.imatrix.dataset"), str):
            named.append(dataset)
        names = (PureWindowsPath(name).name for listed in named for name in listed.split(", "))
        return cls(tuple(filter(None, used)), tuple(names), unknown)

    def shown_to_have_seen(self, windows: Windows) -> str | None:
        """Why these windows are not held out, whatever anybody says."""
        if seen := len(windows) - len(windows.without(*self.fingerprints)):
            return f"{seen:,} of the {len(windows):,} windows hold text that was used to choose the cuts"
        return self._named_in(windows)

    def unseen_text(self, windows: Windows, positions: int | None, word_of: str | None) -> HeldOut:
        seen: str | None
        if not (unseen := windows.without(*self.fingerprints)):
            taken, seen = windows.take(positions), "all of the corpus was used to choose the cuts"
        else:
            if positions and unseen.positions < positions <= windows.positions:
                say(f"Only {unseen.positions:,} positions were not used to choose the cuts, so those are scored.")
                positions = unseen.positions
            taken, seen = unseen.take(positions), self._named_in(windows)
        if seen and word_of:
            say("--held-out-by is not recorded, since the file's own history shows otherwise.")
        if seen or not self.unknown:
            return HeldOut(taken, seen)
        if not word_of:
            say("If you know that nothing about this file was chosen on this text, say so with --held-out-by NAME.")
        return HeldOut(taken, None if word_of else self.unknown, word_of)

    def _named_in(self, windows: Windows) -> str | None:
        name = next((name for name in self.names if name in windows.sources), None)
        return name and f"it was made with an importance matrix of text called {name}, as the corpus is"


NO_EXPOSURE = Exposure((), (), None)  # of the reference itself, on which nothing was chosen
