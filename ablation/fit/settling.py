"""Whether a file that has been encoded is kept, and what the next plan must know if it is not."""

import json
from dataclasses import replace

from ablation.fit.bar import Attempt, check_hope, excess_of, next_size, will_do
from ablation.fit.calibration import Calibration
from ablation.fit.choosing import race_entry
from ablation.fit.inputs import FitInputs
from ablation.fit.menus import menus_of
from ablation.fit.prices import Prices
from ablation.fit.work import WorkFolder
from ablation.fit.writing import Drafted
from engine.encoding.peaks import Peak
from surgery.support.console import human_bytes, say
from surgery.support.hashing import hashed_name


class Setbacks:
    """They are saved, so that a fit that resumes does not make the same mistake again."""

    def __init__(self, inputs: FitInputs, work: WorkFolder) -> None:
        self._inputs, self._work = inputs, work
        self._file = f"setbacks-{hashed_name(json.dumps(inputs.choice_options) + str(inputs.study.bar))}.json"
        stored = work.read(self._file) if work.has(self._file) else {"peaks": {}, "attempts": []}
        self.peaks = {name: Peak(*peak) for name, peak in stored["peaks"].items()}  # of all the calibration text
        self.attempts: list[Attempt] = stored["attempts"]

    def kept(self, drafts: list[Drafted], prices: Prices, calibration: Calibration) -> list[Drafted]:
        safe = drafts if self.peaks else self._safe(drafts, calibration)
        kept = [drafted for drafted in safe if drafted.chosen.goal.limit]
        for drafted in (drafted for drafted in safe if not drafted.chosen.goal.limit):
            race = [*(attempt["entry"] for attempt in self.attempts), *drafted.chosen.race]
            if self._clears_narrowly(drafted, prices):
                kept.append(replace(drafted, chosen=replace(drafted.chosen, race=race)))
        self._work.write(self._file, {"peaks": self.peaks, "attempts": self.attempts})
        return kept

    def _safe(self, drafts: list[Drafted], calibration: Calibration) -> list[Drafted]:
        inputs = self._inputs
        menus = menus_of(inputs.parent, inputs.options, inputs.largest_weights, calibration.peaks).by_tensor
        safe = [one for one in drafts if all(kind in menus[name] for name, kind in one.chosen.candidate.types.items())]
        if len(safe) < len(drafts):
            say("The whole text has louder inputs than its sample, and some types would overflow. Choosing again.")
            self.peaks = calibration.peaks
        return safe

    def _clears_narrowly(self, drafted: Drafted, prices: Prices) -> bool:
        inputs, candidate = self._inputs, drafted.chosen.candidate
        size, excess = next_size(inputs, prices, self.attempts), excess_of(inputs, drafted.row)
        attempts = [*self.attempts, Attempt(size=size, excess=excess, entry=race_entry(candidate, drafted.row, False))]
        if will_do(inputs, prices.sizes, attempts):
            return True
        drafted.file.discard()
        check_hope(inputs, prices.sizes, attempts[-1])
        say(f"{human_bytes(candidate.bytes)} is too {'much' if excess <= 1 else 'little'} for the bar. Trying again.")
        self.attempts = attempts
        return False
