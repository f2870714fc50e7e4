"""`ablate imatrix`: one pass over the text, saved as it goes, and then the file."""

import hashlib
import json
import time
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from ablation.documents.records import IMATRIX_VERSION, ImatrixDocument
from ablation.importance import add_importance, no_importance, unmeasured
from ablation.measuring.options import ImatrixOptions
from ablation.study import Study, describe_model
from ablation.study.passes import unreached_experts, unreached_warning, windows_per_batch
from ablation.study.privacy import without_file_names
from ablation.study.wording import describe_conditions
from ablation.sweep.store import window_key
from ablation.windows import Windows
from engine.network import NUMERICS_VERSION
from surgery.anatomy import Anatomy
from surgery.model_file import ModelFile
from surgery.model_file.imatrix import FINGERPRINT_KEY, SUMMARY_KEY, Importance, is_imatrix, write_imatrix
from surgery.support.atomic import check_results, check_target, whole_or_nothing
from surgery.support.console import progress, say, warn
from surgery.support.errors import SurgeryError

SECONDS_BETWEEN_SAVES = 60.0


def make_imatrix(options: ImatrixOptions) -> ImatrixDocument:
    """Write `out`, or go on with a run that was stopped. Returns the summary, which the file holds too."""
    out, overwrite = Path(options.out), options.overwrite
    # A run that was killed just after it wrote `out` has left its state too.
    may_be_written = not overwrite and out.exists() and _state_path(out).exists()
    _check_output(out, overwrite or may_be_written)
    if options.scheduler:
        raise SurgeryError("an imatrix is made in one pass on this machine, so it takes no scheduler.")
    study = Study(options.model, None, options)
    network, windows = study.network, study.windows.take(options.positions)
    tensors = no_importance(network, options.process_output)
    held = sum(importance.sums.nbytes for importance in tensors.values())
    size = windows_per_batch(network, study.ctx, options.memory, fixed=held * 3 // 2)  # and their float32 copies
    if options.positions is None and len(windows) < len(study.windows):
        say(f"Using {windows.positions:,} of the text's {study.windows.positions:,} positions; --positions takes more.")

    described = describe_model(network)
    conditions = describe_conditions(study.text, windows, study.bar, [network.ops.describe()])
    fingerprint = conditions["corpus"].pop("fingerprint")
    asked = {"model": described, "protocol": conditions["protocol"], "tensors": len(tensors)}
    saved = _SavedSums(out, study, windows, tensors, described["sha256"])
    if may_be_written and (written := _summary_of(out, fingerprint, asked)):
        saved.restore()  # refuses another run's state
        saved.discard()
        say(f"{out} is finished already.")
        return written
    _check_output(out, overwrite)
    if done := saved.restore():
        say(f"Going on from window {done:,} of {len(windows):,}.")
    with progress("Summing activations", windows[done:].positions) as advance:
        for start in range(done, len(windows), size):
            batch = windows[start : start + size]
            add_importance(network, [window.ids for window in batch], study.ctx, tensors)
            saved.save_now_and_then(start + len(batch))
            advance(batch.positions)

    routed = {b.index: tensors.get(f"blk.{b.index}.ffn_down_exps.weight") for b in network.anatomy.expert_blocks}
    unreached = unreached_experts({block: found.counts.tolist() for block, found in routed.items() if found})
    warnings = unreached_warning(unreached, "llama-quantize will weigh all their columns alike")
    blank = unmeasured(network.anatomy, tensors)
    warnings += _unmeasured_warning(network.anatomy, blank)
    warn(warnings)
    summary: ImatrixDocument = {
        "schema_version": IMATRIX_VERSION,
        "model": described,
        "corpus": conditions["corpus"],
        "protocol": conditions["protocol"],
        "runtime": conditions["runtime"],
        "tensors": len(tensors),
        "unreached": unreached,
        "warnings": without_file_names(study.warnings, options) + warnings,
    }
    ours = {FINGERPRINT_KEY: fingerprint, SUMMARY_KEY: json.dumps(summary)}
    with whole_or_nothing(out, overwrite=overwrite) as partial:
        write_imatrix(partial, tensors | blank, study.corpus.sources, len(windows), study.ctx, **ours)
        _check_output(out, overwrite)  # again, since hours may have passed
    saved.discard()
    return summary


def _summary_of(out: Path, fingerprint: str, asked: Mapping[str, object]) -> ImatrixDocument | None:
    """The summary in an imatrix, if it was made on this text and as asked."""
    file = ModelFile.open(out)
    try:
        summary = json.loads(file.get(SUMMARY_KEY))
        is_as_asked = all(summary[key] == value for key, value in asked.items())
    except (TypeError, ValueError, KeyError):  # another program's
        return None
    return summary if is_as_asked and file.get(FINGERPRINT_KEY) == fingerprint else None


def _unmeasured_warning(anatomy: Anatomy, names: Collection[str]) -> list[str]:
    if not names:
        return []
    heads = tuple(f"blk.{block.index}." for block in anatomy.blocks if block.is_prediction)

    def shortened(name: str) -> str:
        if name.startswith(heads):
            return f"blk.{name.split('.')[1]}.*"
        return name.removesuffix(".weight") if name.startswith("blk.") else f"{name.split('.')[0]}.*"

    listed = ", ".join(dict.fromkeys(map(shortened, names)))
    return [
        f"text does not run through {len(names):,} of the matrices ({listed}), so they are not measured, and "
        "llama-quantize will weigh all their columns alike. Its --tensor-type can give them more bits."
    ]


def _check_output(out: Path, overwrite: bool) -> None:
    """Only an imatrix is ever replaced, so no input can be, under any name."""
    check_target(out, overwrite=True)
    check_results(_state_path(out))
    if out.exists() and not is_imatrix(out):
        raise SurgeryError(f"{out} exists and is not an imatrix, so it will not be replaced. Choose another output.")
    if out.exists() and not overwrite:
        raise SurgeryError(f"{out} already exists. Add --overwrite, or choose another output.")


def _state_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.state.npz")


class _SavedSums:
    """The sums of the first windows, beside the output. A run with more --positions starts with the same windows.

    It replaces and deletes only the file that it has read or written, and not one that took that name meanwhile.
    """

    def __init__(self, out: Path, study: Study, windows: Windows, tensors: dict[str, Importance], sha256: str) -> None:
        self.path = _state_path(out)
        self._own: tuple[int, ...] | None = None
        self._windows, self._tensors, self._saved_at = windows, tensors, time.monotonic()
        self._run = [sha256, str(NUMERICS_VERSION), study.network.ops.describe()["precision"], str(study.ctx), *tensors]

    def restore(self) -> int:
        """Fill the tensors, and return the number of windows in them."""
        if not self.path.exists():
            return 0
        try:
            with self.path.open("rb") as file, np.load(file) as state:
                done = int(state["windows"])
                if done > len(self._windows) or str(state["identity"]) != self._identity(done):
                    raise SurgeryError(
                        f"{self.path} is of an unfinished run with another model, text or options. Repeat that "
                        "command, or delete the file, or choose another output."
                    )
                for name, importance in self._tensors.items():
                    importance.sums[...], importance.counts[...] = state[f"{name}.sums"], state[f"{name}.counts"]
        except (ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
            raise SurgeryError(
                f"{self.path} is damaged, or is not the state of an imatrix. Move it away to start again."
            ) from None
        self._own = self._stamp()
        return done

    def save_now_and_then(self, done: int) -> None:
        if time.monotonic() - self._saved_at < SECONDS_BETWEEN_SAVES or self._stamp() not in (None, self._own):
            return
        arrays = {f"{name}.{part}": x for name, found in self._tensors.items() for part, x in vars(found).items()}
        with whole_or_nothing(self.path) as partial, partial.open("wb") as file:
            np.savez(file, windows=done, identity=self._identity(done), **arrays)
        self._own, self._saved_at = self._stamp(), time.monotonic()

    def discard(self) -> None:
        if self._own and self._stamp() == self._own:
            self.path.unlink()

    def _stamp(self) -> tuple[int, ...] | None:
        try:
            found = self.path.lstat()
        except FileNotFoundError:
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns

    def _identity(self, done: int) -> str:
        keys = [window_key(window.ids) for window in self._windows[:done]]
        return hashlib.sha256(" ".join([*self._run, *keys]).encode()).hexdigest()
