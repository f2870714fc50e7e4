"""Cutting special tokens out of text, and hiding their look-alikes from that step."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

_PREFIX = 4  # thousands of "<unusedN>" tokens are ruled out by one search for "<unu"
_ASCII_SPACE = " \t\n\r\v\f"
_FIRST_SURROGATE = 0xD800


class Fragment(NamedTuple):
    start: int
    text: str
    token_id: int | None  # None for ordinary text


class SpecialTokens:
    """A set of tokens that are matched by their spelling, longest first, before any merging."""

    def __init__(self, ids: dict[str, int], swallow_space: Collection[str] = ()) -> None:
        self._ids = ids
        self._swallow_space = swallow_space
        self._by_prefix = defaultdict(list)
        for spelling in ids:
            self._by_prefix[spelling[:_PREFIX]].append(spelling)

    def found_in(self, text: str) -> list[str]:
        groups = (group for prefix, group in self._by_prefix.items() if prefix in text)
        found = [spelling for group in groups for spelling in group if spelling in text]
        return sorted(found, key=lambda spelling: -len(spelling.encode(errors="replace")))

    def split(self, text: str) -> list[Fragment]:
        fragments = [Fragment(0, text, None)] if text else []
        for spelling in self.found_in(text):
            unsplit, fragments = fragments, []
            for fragment in unsplit:
                if fragment.token_id is None and spelling in fragment.text:
                    fragments += self._split_at(spelling, fragment)
                else:
                    fragments.append(fragment)
        return fragments

    def _split_at(self, spelling: str, fragment: Fragment) -> list[Fragment]:
        fragments = []
        position = fragment.start
        for index, part in enumerate(fragment.text.split(spelling)):
            kept = part
            if index:
                fragments.append(Fragment(position, spelling, self._ids[spelling]))
                position += len(spelling)
                if spelling in self._swallow_space:
                    kept = part.lstrip(_ASCII_SPACE)
            position += len(part)
            if kept:
                fragments.append(Fragment(position - len(kept), kept, None))
        return fragments


class Mask:
    """Hides control tokens in text by swapping their first character for a lone surrogate.

    Valid text has no surrogates, so the swap can be undone after the text has been through a chat template.
    """

    def __init__(self, controls: dict[str, int]) -> None:
        self._controls = SpecialTokens(controls)
        self._longest = max(map(len, controls), default=0)
        self._spellings = list(controls)
        initials = sorted({spelling[0] for spelling in controls})
        self._stand_ins = {initial: chr(_FIRST_SURROGATE + index) for index, initial in enumerate(initials)}

    def hide(self, text: str) -> str:
        for spelling in self._controls.found_in(text):
            while spelling in text:  # again, since a spelling may overlap itself
                text = text.replace(spelling, self._stand_ins[spelling[0]] + spelling[1:])
        # A template may trim this text and put the next part right after it, which could complete a token.
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):
            if text[start] in self._stand_ins and any(s.startswith(text[start:end]) for s in self._spellings):
                text = text[:start] + self._stand_ins[text[start]] + text[start + 1 :]
        return text

    def reveal(self, text: str) -> str:
        for initial, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, initial)
        return text
