"""Gemma 3. Which blocks slide follows from their index, and the 27B model's attention scale from their number."""

from engine.architectures.gemma import Gemma


class Gemma3(Gemma):
    def context_length(self) -> int:
        pattern = self.weights.key("attention.sliding_window_pattern", None)
        if isinstance(pattern, list) and pattern != [block.window is not None for block in self.anatomy.blocks]:
            raise self.weights.refuse("its sliding_window_pattern is an array, where gemma3 defines only a period")
        return super().context_length()
