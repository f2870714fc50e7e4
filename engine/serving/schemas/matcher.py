"""What a schema lets follow a beginning of JSON, as llguidance sees it. Text is in symbols: a character is a byte."""

import re
from functools import cached_property
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from engine.serving.lexicon import Lexicon, shared_start
from engine.serving.schemas.grammar import Grammar, TooComplexError
from engine.serving.schemas.schema import Schema
from surgery.support.errors import SurgeryError

_MOST_AHEAD = 48  # bytes that are checked again for each question, before the matcher is moved up


class Compiled(NamedTuple):
    schema: Schema
    matcher: LLMatcher
    loosened: list[str]  # the keywords that the matcher does not enforce, or "*" for all


def compile_schema(lexicon: Lexicon, schema: Schema, *, is_arguments: bool, is_strict: bool) -> Compiled:
    """What cannot be enforced is refused if the schema is strict, and otherwise left to the check of the whole."""
    try:
        compiled = _compile(lexicon, schema, is_arguments)
    except TooComplexError as error:
        if is_strict:
            raise SurgeryError(
                f"{schema.what} cannot be enforced: {error}. Simplify it, or leave out strict."
            ) from None
        return Compiled(schema, _compile(lexicon, Schema({}, schema.what), is_arguments).matcher, ["*"])
    if is_strict and compiled.loosened:
        raise SurgeryError(
            f"{schema.what} is strict, and its {' and '.join(compiled.loosened)} cannot be enforced. Leave out "
            "strict, and that is checked once the value is whole."
        )
    return compiled


def _compile(lexicon: Lexicon, schema: Schema, is_arguments: bool) -> Compiled:
    if excess := schema.excess:
        raise TooComplexError(f"it has {excess}")
    grammar = Grammar(schema, is_arguments=is_arguments)
    if grammar.text is None:
        raise SurgeryError(f"{schema.what} cannot be enforced: no value fits it. Correct it.")
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(lexicon.for_json.tokenizer, grammar.text, log_level=0, limits=limits)
    if not matcher.is_error():
        matcher.compute_bitmask()  # some limits are met only then
    if matcher.is_error():
        raise TooComplexError(_problem(matcher))
    return Compiled(schema, matcher, sorted(grammar.loosened))


class SchemaMatcher:
    """Answers for any text. It is quick where that begins as the last one did."""

    def __init__(self, lexicon: Lexicon, compiled: Compiled) -> None:
        self.lexicon, self.schema, self.loosened = lexicon, compiled.schema, compiled.loosened
        self.questions = 0
        self._compiled = compiled.matcher
        self._taken = ""

    @property
    def always_closes(self) -> bool:
        return not self.loosened and self.schema.always_closes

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
