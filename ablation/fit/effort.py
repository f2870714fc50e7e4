"""What each `--effort` spends. Nothing heavy is imported here."""

from dataclasses import dataclass

_LEAST_FOR_EXPERTS = 32_768


@dataclass(frozen=True)
class Effort:
    calibration: int  # positions, as are the next three
    held_out: int
    sample: int  # of the calibration text, on which types are priced unless its tokens are weighed
    probed: int  # on which each probe is measured, where there are no gradients
    probes: int
    tries: int  # of scales, for each group of weights
    follows_child: bool  # each file has a stream of its own, so that later matrices absorb earlier error
    weighs_tokens: bool  # by their gradients, where those can be had, which also feed back across rows and train scales
    proves_briefly: bool = False  # beside one preset, and in exact arithmetic only if that could certify a file

    def calibration_for(self, experts: int) -> int:
        """Each expert sees only a share of the text, and a token costs only that share of the weights."""
        return max(self.calibration, _LEAST_FOR_EXPERTS) if experts else self.calibration


EFFORTS = {
    "quick": Effort(16_384, 4_096, 2_048, 512, 28, 16, follows_child=False, weighs_tokens=False, proves_briefly=True),
    "normal": Effort(32_768, 20_480, 4_096, 1_024, 48, 48, follows_child=True, weighs_tokens=True),
    "best": Effort(131_072, 20_480, 16_384, 2_048, 70, 96, follows_child=True, weighs_tokens=True),
}
ROUGH_TRIES, ROUGH_SPAN = 8, 1024  # for encodings that are only compared with each other
