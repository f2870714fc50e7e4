"""A corpus's documents as one text and one run of tokens, with a warning wherever they are not simply the user's."""

from collections import Counter
from dataclasses import dataclass
from datetime import date

import numpy as np

from ablation.corpus import Corpus
from ablation.corpus.documents import MAX_BYTES, Conversation, ToolConversation, as_text
from engine.generation.chat import ChatTemplate, UnfitConversationError
from engine.tokenizer import Masked, Tokenizer
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError

_SEPARATOR = "\n\n"  # after a document of plain text, so that its last word does not run into the next document
_TEMPLATE_DATE = date(2025, 1, 1)  # some templates print the date, and a run must resume on another day
_MOST_LEFT_OUT = 0.05  # of the conversations
_MOST_CHARACTERS = 4 * MAX_BYTES  # with what templates add
_NO_MARKER = "<unk>"  # datasets such as WikiText use it as a word


@dataclass(frozen=True)
class Tokens:
    text: str
    numbers: list[int]  # the documents that it holds
    spans: np.ndarray  # [documents, 2], in characters
    ids: np.ndarray
    starts: np.ndarray  # the character in which each id starts
    warnings: tuple[str, ...]


def tokenise(
    corpus: Corpus, numbers: list[int], tokenizer: Tokenizer, model_file: ModelFile | None, parse_special: bool
) -> Tokens:
    """The numbered documents, less any few conversations that the template cannot take."""
    conversations = _Conversations(corpus, numbers, tokenizer, model_file)
    kept, texts, spans, all_ids, all_starts = [], [], [], [], []
    spelt_out: Counter[str] = Counter()
    position = 0
    for number in numbers:
        document = corpus.documents[number]
        is_plain = isinstance(document, str)
        if not parse_special:
            spelt_out.update(tokenizer.special_in(document) if isinstance(document, str) else _in(document, tokenizer))
        if isinstance(document, str):
            ending = _ending(document, tokenizer, parse_special, number == numbers[-1])
            text = source = document + ending
        elif (masked := conversations.lay_out(number, document)) is not None:
            text, ending = tokenizer.unmask(masked), ""
            source = text if parse_special else masked
        else:
            continue
        try:
            ids, starts = tokenizer.encode_with_offsets(source, parse_special=parse_special or not is_plain)
        except SurgeryError as error:
            raise SurgeryError(f"in document {number + 1} of {corpus.name}, {error}") from None
        spans.append((position, position + len(text) - len(ending)))
        if is_plain and tokenizer.adds_eos and ids[-1:].tolist() != [tokenizer.eos_id]:
            ids, starts = np.append(ids, np.int32(tokenizer.eos_id or 0)), np.append(starts, len(text))
            text += _SEPARATOR  # what EOS stands for in the joined text
        kept.append(number)
        texts.append(text)
        all_ids.append(ids)
        all_starts.append(starts + position)
        position += len(text)
        if position > _MOST_CHARACTERS:
            raise SurgeryError(
                f"laid out by the chat template, the corpus {corpus.name} is over the limit of {_MOST_CHARACTERS:,} "
                "characters. Give a sample of it."
            )
    text = "".join(texts)
    warnings = (*conversations.warnings(), *_spelt_out(spelt_out), *_unknown(tokenizer.unknown_in(text)))
    return Tokens(text, kept, np.array(spans, order="F"), np.concatenate(all_ids), np.concatenate(all_starts), warnings)


class _Conversations:
    def __init__(self, corpus: Corpus, numbers: list[int], tokenizer: Tokenizer, model_file: ModelFile | None) -> None:
        self._corpus = corpus
        self._count = sum(not isinstance(corpus.documents[number], str) for number in numbers)
        self._template = None if model_file is None else ChatTemplate(model_file, tokenizer, _TEMPLATE_DATE)
        self._notes: Counter[str] = Counter()
        self._left_out: dict[int, str] = {}

    def lay_out(self, number: int, document: Conversation | ToolConversation) -> Masked | None:
        if self._template is None:
            raise SurgeryError(
                f"the corpus {self._corpus.name} holds conversations, which need a model's chat template."
            )
        tools = document.tools if isinstance(document, ToolConversation) else None
        try:
            prompt = self._template.lay_out(_messages(document), tools=tools, add_generation_prompt=False)
        except SurgeryError as error:
            self._left_out[number] = f"document {number + 1} of {self._corpus.name} is a conversation, but {error}"
            if not isinstance(error, UnfitConversationError) or len(self._left_out) > _MOST_LEFT_OUT * self._count:
                raise SurgeryError(self._left_out[number]) from None
            return None
        self._notes.update(prompt.notes)
        return prompt.text

    def warnings(self) -> list[str]:
        name = self._template.name if self._template else ""
        sentences = [
            f"{name} {note} ({count:,} of {self._count:,} conversations)."
            for note, count in self._notes.most_common(20)
        ]
        if self._left_out:
            first = next(iter(self._left_out.values()))
            sentences.append(f"left out {len(self._left_out):,} of {self._count:,} conversations. The first: {first}")
        return sentences


def _messages(document: Conversation | ToolConversation) -> Conversation:
    return document.messages if isinstance(document, ToolConversation) else document


def _in(document: Conversation | ToolConversation, tokenizer: Tokenizer) -> set[str]:
    """The special tokens whose look-alikes a conversation holds as text."""
    others = "\n".join(message["content"] for message in _messages(document) if message["role"] != "assistant")
    return {*tokenizer.special_in(as_text(document)), *tokenizer.special_in(others, markers=True)}


def _ending(document: str, tokenizer: Tokenizer, parse_special: bool, is_last: bool) -> str:
    """A transcript ends as its turns do, so that it gives the tokens of the same conversation as messages."""
    for spelling in tokenizer.special_in(document[-200:]) if parse_special else ():
        if document.endswith(spelling):
            return "\n" * (f"{spelling}\n" in document)
    return "" if is_last or tokenizer.adds_eos else _SEPARATOR


def _spelt_out(documents: Counter[str]) -> list[str]:
    found = sorted(documents.keys() - {_NO_MARKER}, key=lambda spelling: (-documents[spelling], spelling))
    if not found:
        return []
    return [
        f"the corpus holds the model's special tokens as text ({', '.join(found[:4])}), and they are spelt out "
        "letter by letter. If they mark the turns of a chat, give --parse-special to read them as tokens."
    ]


def _unknown(characters: list[str]) -> list[str]:
    if not characters:
        return []
    examples = ", ".join(f"U+{ord(character):04X}" for character in characters[:4])
    return [f"the model has no tokens for some of the corpus's characters ({examples}), so they are left out."]
