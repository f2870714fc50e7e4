"""What a schema lets follow a beginning of JSON, as llguidance sees it. Text is in symbols: a character is a byte."""

import json
import re
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from engine.generation.tools.lexicon import Lexicon, shared_start
from engine.generation.tools.schema import Json, Schema
from surgery.support.errors import SurgeryError

_OPTIONS = {
    "item_separator": ", ?",
    "key_separator": ": ?",
    "whitespace_flexible": False,  # or a weak model writes spaces until its budget ends
    "coerce_one_of": True,  # Pydantic's tagged unions need it. Validation catches a value that fits two branches.
    "json_allow_general_unicode_escapes": True,
}
_MOST_AHEAD = 48  # bytes that are checked again for each question, before the matcher is moved up


def compile_schema(lexicon: Lexicon, schema: Json, what: str) -> LLMatcher:
    # Its tokens are not the model's, so it must not insist on its own way of dividing the text that it can foresee.
    grammar = '%llguidance {"no_forcing": true}\nstart: %json ' + json.dumps(schema | {"x-guidance": _OPTIONS})
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(lexicon.for_json.tokenizer, grammar, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()  # finds out a schema that only refers to itself
    if matcher.is_error():
        raise SurgeryError(f"{what} cannot be enforced: {_problem(matcher)}. Leave out or simplify that part.")
    return matcher


class Guide:
    """Answers for any text. It is quick where that begins as the last one did."""

    def __init__(self, lexicon: Lexicon, schema: Schema, compiled: LLMatcher) -> None:
        self.lexicon, self.schema = lexicon, schema
        self.questions = 0
        self._compiled = compiled
        self._taken = ""

    def allows(self, text: str) -> bool:
        """Whether some valid document begins so."""
        self.questions += 1
        if self._taken.startswith(text):
            return True
        if not text.startswith(self._taken):
            self._go_back(text)
        ahead = list(text[len(self._taken) :].encode("latin-1"))
        if 0xFF in ahead or self._matcher.validate_tokens(ahead) < len(ahead):
            self._check()
            return False
        if len(ahead) > _MOST_AHEAD:
            self._go_to(text[:-8])
        return True

    def accepts(self, text: str) -> bool:
        """Whether it is a whole document."""
        return self.allows(text) and self._go_to(text).is_accepting()

    def ends_value(self, text: str) -> str | None:
        """What can follow the value with which `text` ends: a comma, a bracket or nothing. None if it is unfinished."""
        return next((mark for mark in ",}]" if self.allows(text + mark)), "" if self.accepts(text) else None)

    def tokens(self, text: str, *, escaped: bool = False) -> np.ndarray:
        """bool [vocabulary]: the tokens that can follow, as they are or once they are escaped for a string."""
        vocabulary = self.lexicon.for_json
        return self._mask(text)[vocabulary.escaped if escaped else vocabulary.verbatim]

    def next_bytes(self, text: str) -> str:
        return "".join(map(chr, np.flatnonzero(self._mask(text)[:0xFF])))

    @cached_property
    def _matcher(self) -> LLMatcher:
        return self._compiled.deep_copy()

    def _mask(self, text: str) -> np.ndarray:
        if not self.allows(text):
            return np.zeros(self.lexicon.for_json.tokenizer.vocab_size, bool)
        bits = np.frombuffer(self._go_to(text).compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, bitorder="little").view(bool)

    def _go_back(self, text: str) -> None:
        shared = shared_start([text, self._taken])
        self._matcher.rollback(len(self._taken) - len(shared))
        self._taken = shared

    def _go_to(self, text: str) -> LLMatcher:
        if not text.startswith(self._taken):
            self._go_back(text)
        if ahead := text[len(self._taken) :]:
            self._matcher.consume_tokens(list(ahead.encode("latin-1")))
        self._taken = text
        self._check()
        return self._matcher

    def _check(self) -> None:
        if self._matcher.is_error():
            raise SurgeryError(f"{self.schema.what} is too complex to follow: {_problem(self._matcher)}. Simplify it.")


def _problem(matcher: LLMatcher) -> str:
    """llguidance's reason, without the grammar that it quotes."""
    message = re.split(r"\n\s+\d+ \||\s<non-verbose/>|\s<backtrace", matcher.get_error())[0]
    message = " ".join(message.split("failed to compile JSON schema: ")[-1].split())[:300]
    return "no value fits it" if message.startswith("NoExtension") else message
