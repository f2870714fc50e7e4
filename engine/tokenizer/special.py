"""Cutting special tokens out of text, and hiding their look-alikes from that step."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

_PREFIX = 4  # thousands of "<unusedN>" tokens are ruled out by one search for "<unu"
_ASCII_SPACE = " \t\n\r\v\f"
_BRACKETS = "<>[]|｜◁▷"
_FIRST_STAND_IN = 0xDBFE  # and downwards: in an escaped pair, these would begin private-use characters only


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
    """Hides special tokens in text by swapping characters for lone surrogates.

    Valid text has no surrogates, so the swap can be undone after the text has been through a chat template. Every
    bracket is swapped, so no token can form when a template trims the text, cuts a piece out or joins it to another.
    """

    def __init__(self, spellings: Collection[str]) -> None:
        self._spellings = SpecialTokens(dict.fromkeys(spellings, 0))
        self._bare = [spelling for spelling in spellings if set(spelling).isdisjoint(_BRACKETS)]
        characters = [*_BRACKETS, *sorted({spelling[0] for spelling in self._bare})]
        self._stand_ins = {character: chr(_FIRST_STAND_IN - index) for index, character in enumerate(characters)}

    def hide(self, text: str, keep: Callable[[str], Iterable[str]]) -> str:
        """What `keep` finds in the text is left as it is, unless it holds a token that must be hidden."""
        plain, text = text, self._swap_brackets(text)
        for spelling in keep(plain) if text != plain else ():
            if not self._spellings.found_in(spelling):
                text = text.replace(self._swap_brackets(spelling), spelling)
        for spelling in self._bare:
            hidden = self._stand_ins[spelling[0]] + spelling[1:]
            while spelling in text:  # again, since a spelling may overlap itself
                text = text.replace(spelling, hidden)
        return text

    def reveal(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return text

    def unescape(self, text: str, source: str) -> str:
        """Put back the stand-ins that `repr` or JSON wrote as escapes, unless `source` has such an escape itself."""
        for stand_in in self._stand_ins.values():
            if (escape := ascii(stand_in)[1:-1]) in text and escape not in source:
                text = text.replace(escape, stand_in)
        return text

    def _swap_brackets(self, text: str) -> str:
        for bracket in _BRACKETS:
            text = text.replace(bracket, self._stand_ins[bracket])
        return text
