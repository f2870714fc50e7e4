"""From a request in OpenAI's layout to the reply that is about to be written."""

from collections.abc import Mapping, Sequence
from typing import Any

from engine.generation.chat import ChatTemplate
from engine.generation.tools.reply import Reply
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError


class Chat:
    """What all the requests to one model share."""

    def __init__(self, model_file: ModelFile, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._template = ChatTemplate(model_file, tokenizer)

    def warm(self) -> None:
        """Do now what the first request would have to wait for."""

    def begin(
        self,
        messages: Any,
        *,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: Any = None,
        response_format: Any = None,
        stop: Sequence[str] = (),
        template_options: Any = None,
        withhold_incomplete: bool = False,
        max_tokens: int | None = None,
    ) -> Reply:
        if tools or response_format or template_options or tool_choice not in (None, "none", "auto"):
            raise SurgeryError("tools, response_format and template options are not supported. Leave them out.")
        if not isinstance(messages, list) or not messages or not all(isinstance(m, Mapping) for m in messages):
            raise SurgeryError("messages must be a list of one or more objects, each with a role and a content.")
        prompt = self._template.lay_out(messages)
        notes = tuple(f"{self._template.name} {note}." for note in prompt.notes)
        return Reply(self._tokenizer, self._template.ids(prompt.text), notes, stop)
