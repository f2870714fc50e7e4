"""A corpus's documents as one text and one run of tokens, with a warning wherever they are not simply the user's."""

from collections import Counter
from dataclasses import dataclass
from datetime import date

import numpy as np

from ablation.corpus import Corpus
from ablation.corpus.documents import MAX_BYTES, Conversation, Document, ToolConversation, as_text
from engine.generation.chat import ChatTemplate, UnfitConversationError
from engine.tokenizer import Masked, Tokenizer
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError

_SEPARATOR = "\n\n"  # after a document of plain text, so that its last word does not run into the next document
_TEMPLATE_DATE = date(2025, 1, 1)  # some templates print the date, and a run must resume on another day
_MOST_LEFT_OUT = 0.05  # of the conversations
_MOST_CHARACTERS = 4 * MAX_BYTES  # with what templates add
_NO_MARKER = "<unk>"  # datasets such as WikiText use it as a word
_ORDINARY_CHAT = [{"role": role, "content": "Hello."} for role in ("system", "user", "assistant", "user", "assistant")]


@dataclass(frozen=True)
class Tokens:
    text: str
    numbers: list[int]  # the documents that it holds
    spans: np.ndarray  # [documents, 2], in characters
    ids: np.ndarray
    starts: np.ndarray  # the character in which each id starts


class CorpusTokeniser:
    """Its warnings cover all that it has tokenised."""

    def __init__(self, tokenizer: Tokenizer, model_file: ModelFile | None, parse_special: bool) -> None:
        self._tokenizer, self._parse_special = tokenizer, parse_special
        self._conversations = _Conversations(tokenizer, model_file)
        self._spelt_out: Counter[str] = Counter()
        self._unknown: set[str] = set()

    def tokenise(self, corpus: Corpus, numbers: list[int]) -> Tokens:
        """The numbered documents, less any few conversations that the template cannot take."""
        tokenizer, parse_special, conversations = self._tokenizer, self._parse_special, self._conversations
        conversations.count += sum(not isinstance(corpus.documents[number], str) for number in numbers)
        kept, texts, spans, all_ids, all_starts = [], [], [], [np.empty(0, np.int32)], [np.empty(0, np.int64)]
        position = 0
        for number in numbers:
            document = corpus.documents[number]
            is_plain = isinstance(document, str)
            if not parse_special:
                self._spelt_out.update(_in(document, tokenizer))
            if isinstance(document, str):
                ending = _ending(document, tokenizer, parse_special, number == numbers[-1])
                text = source = document + ending
            elif (masked := conversations.lay_out(corpus.name, number, document)) is not None:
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
                    f"laid out by the chat template, the corpus {corpus.name} is over the limit of "
                    f"{_MOST_CHARACTERS:,} characters. Give a sample of it."
                )
        text = "".join(texts)
        self._unknown.update(tokenizer.unknown_in(text))
        by_column = np.array(spans, np.int64, order="F").reshape(-1, 2)
        return Tokens(text, kept, by_column, np.concatenate(all_ids), np.concatenate(all_starts))

    def warnings(self) -> tuple[str, ...]:
        return (*self._conversations.warnings(), *_spelt_out(self._spelt_out), *_unknown(sorted(self._unknown)))


class _Conversations:
    def __init__(self, tokenizer: Tokenizer, model_file: ModelFile | None) -> None:
        self.count = 0
        self._template = None if model_file is None else ChatTemplate(model_file, tokenizer, _TEMPLATE_DATE)
        self._notes: Counter[str] = Counter()
        self._left_out: list[str] = []

    def lay_out(self, corpus: str, number: int, document: Conversation | ToolConversation) -> Masked | None:
        if self._template is None:
            raise SurgeryError(f"the corpus {corpus} holds conversations, which need a model's chat template.")
        tools = document.tools if isinstance(document, ToolConversation) else None
        try:
            prompt = self._template.lay_out(_messages(document), tools=tools, add_generation_prompt=False)
        except SurgeryError as error:
            if obstacle := _obstacle(self._template, [{"role": "user", "content": "Hello."}]):
                raise SurgeryError(f"the corpus {corpus} holds conversations, but {obstacle}") from None
            self._left_out.append(f"document {number + 1} of {corpus} is a conversation, but {error}")
            if not isinstance(error, UnfitConversationError) or len(self._left_out) > _MOST_LEFT_OUT * self.count:
                raise SurgeryError(self._left_out[-1]) from None
            return None
        self._notes.update(prompt.notes)
        return prompt.text

    def warnings(self) -> list[str]:
        name = self._template.name if self._template else ""
        sentences = [
            f"{name} {note} ({count:,} of {self.count:,} conversations)." for note, count in self._notes.most_common(20)
        ]
        if self._left_out:
            first = self._left_out[0]
            sentences.append(f"left out {len(self._left_out):,} of {self.count:,} conversations. The first: {first}")
        return sentences


def can_render_chats(model_file: ModelFile) -> bool:
    """Whether the model has a chat template that we can run on an ordinary conversation."""
    return _obstacle(ChatTemplate(model_file, Tokenizer.of(model_file), _TEMPLATE_DATE), _ORDINARY_CHAT) is None


def _obstacle(template: ChatTemplate, messages: Conversation) -> SurgeryError | None:
    """A failure on messages of our own is the template's, and no document's."""
    try:
        template.lay_out(messages, add_generation_prompt=False)
    except SurgeryError as error:
        return error
    return None


def _messages(document: Conversation | ToolConversation) -> Conversation:
    return document.messages if isinstance(document, ToolConversation) else document


def _in(document: Document, tokenizer: Tokenizer) -> set[str]:
    """The special tokens whose look-alikes a document holds as text."""
    if isinstance(document, str):
        return set(tokenizer.special_in(document))
    others = "\n".join(message["content"] for message in _messages(document) if message["role"] != "assistant")
    return {*tokenizer.special_in(as_text(document)), *tokenizer.special_in(others, markers=True)}


def _ending(document: str, tokenizer: Tokenizer, parse_special: bool, is_last: bool) -> str:
    """A transcript ends as its turns do, so that it gives the tokens of the same conversation as messages."""
    for spelling in tokenizer.special_in(document[-200:]) if parse_special else ():
        if document.endswith(spelling):
            return "\n" if f"{spelling}\n" in document else ""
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
