"""Ending a text at the first of some strings, while it is still being written."""

from collections.abc import Iterable


class Stops:
    """Passes text on, holding back an ending that could be the start of a stop string."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._strings = tuple(strings)
        self._held = ""
        self.matched = False

    def push(self, text: str) -> str:
        if self.matched:
            return ""
        text, self._held = self._held + text, ""
        # The match that ends first wins, so that the result does not depend on how the text was divided.
        if found := [(at + len(string), at) for string in self._strings if (at := text.find(string)) >= 0]:
            self.matched = True
            return text[: min(found)[1]]
        safe = min((_overlap(text, string) for string in self._strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _overlap(text: str, string: str) -> int:
    """Where the longest ending of `text` that begins `string` starts."""
    at = text.find(string[0], max(0, len(text) - len(string)))
    while at >= 0 and not string.startswith(text[at:]):
        at = text.find(string[0], at + 1)
    return len(text) if at < 0 else at
