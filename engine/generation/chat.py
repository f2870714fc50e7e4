"""Conversations to prompts, through the chat template that a GGUF carries."""

import json
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from engine.tokenizer import Masked, Tokenizer
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError

if TYPE_CHECKING:
    import jinja2

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    """A file's template. It is compiled on first use, so a model without one is refused only when it is needed.

    `today` is the date that the template sees. Fix it where the same messages must always give the same text.
    """

    def __init__(self, model_file: ModelFile, tokenizer: Tokenizer, today: date | None = None) -> None:
        self._model_file = model_file
        self._tokenizer = tokenizer
        self._today = today or date.today()

    def render(self, messages: Messages, *, add_generation_prompt: bool = True) -> Masked:
        """The conversation as text in which only the template's own control tokens can be parsed."""
        template, masked = self._template, self._mask(messages)
        try:
            return Masked(
                template.render(
                    messages=masked,
                    add_generation_prompt=add_generation_prompt,
                    bos_token=self._spelling(self._tokenizer.bos_id),
                    eos_token=self._spelling(self._tokenizer.eos_id),
                    tools=None,
                    documents=None,
                    strftime_now=self._today.strftime,
                    raise_exception=_raise_exception,
                )
            )
        except Exception as error:  # a template is a program from the file, and can raise anything
            raise self._refusal(f"failed on these messages: {str(error)[:300]!r}") from None

    @cached_property
    def _template(self) -> "jinja2.Template":
        source = self._model_file.get("tokenizer.chat_template", None)
        if not source:
            raise SurgeryError(
                f"{self._model_file.path.name} has no chat template, so it cannot lay out a conversation. "
                "Give it plain text, or use an instruction-tuned model."
            )
        try:
            return _sandbox().from_string(source)
        except Exception as error:
            raise self._refusal(f"is not valid Jinja: {str(error)[:300]!r}") from None

    def _mask(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.mask(value)
        if isinstance(value, Mapping):
            return {self._mask(key): self._mask(item) for key, item in value.items()}
        if isinstance(value, Sequence):
            return [self._mask(item) for item in value]
        return value

    def _spelling(self, token_id: int | None) -> str:
        return "" if token_id is None else self._tokenizer.decode([token_id])

    def _refusal(self, reason: str) -> SurgeryError:
        return SurgeryError(f"the chat template of {self._model_file.path.name} {reason}.")


def chat_text(
    model_file: ModelFile, tokenizer: Tokenizer, messages: Messages, *, add_generation_prompt: bool = True
) -> str:
    """The conversation as the template lays it out, for reading. Use `chat_prompt` for its ids."""
    template = ChatTemplate(model_file, tokenizer)
    return tokenizer.unmask(template.render(messages, add_generation_prompt=add_generation_prompt))


def chat_prompt(
    model_file: ModelFile, tokenizer: Tokenizer, messages: Messages, *, add_generation_prompt: bool = True
) -> list[int]:
    """The ids of the conversation, with one BOS where the file or its template asks for it."""
    text = ChatTemplate(model_file, tokenizer).render(messages, add_generation_prompt=add_generation_prompt)
    ids = tokenizer.encode(text, parse_special=True)
    return ids[1:] if tokenizer.adds_bos and ids[1:2] == [tokenizer.bos_id] else ids


def _sandbox() -> "jinja2.Environment":
    """The dialect that templates are written for, which is that of `transformers`."""
    from jinja2 import ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = _to_json
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)
