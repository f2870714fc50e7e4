"""From a request in OpenAI's layout to the reply that is about to be written."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from llguidance import LLMatcher

from engine.generation.chat import ChatTemplate
from engine.generation.tools import request
from engine.generation.tools.dialect import Dialect, dialect_of
from engine.generation.tools.frame import Plan
from engine.generation.tools.guide import Guide, compile_schema
from engine.generation.tools.lexicon import Lexicon
from engine.generation.tools.prompting import Prompter
from engine.generation.tools.reply import Reply
from engine.generation.tools.schema import Json, Schema
from engine.tokenizer import Tokenizer
from surgery.model_file import ModelFile
from surgery.support.errors import SurgeryError


class Chat:
    """What all the requests to one model share. Several threads may use it."""

    def __init__(self, model_file: ModelFile, tokenizer: Tokenizer) -> None:
        self._template = ChatTemplate(model_file, tokenizer, trusts_assistant=False)
        self._lexicon = Lexicon(tokenizer)
        self._compiled = lru_cache(request.MOST_TOOLS)(self._compile)  # each turn of a conversation sends them again

    @cached_property
    def dialect(self) -> Dialect:
        return dialect_of(self._template, self._lexicon.special)

    def warm(self) -> None:
        """Do now what the first request would have to wait for."""
        with suppress(SurgeryError):  # each request will be told
            self.begin([{"role": "user", "content": "Hello"}], response_format={"type": "json_object"})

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
        """Raises `SurgeryError` for any argument that is not as OpenAI's API has it, or that cannot be honoured."""
        conversation, declared = request.read_messages(messages), request.read_tools(tools)
        names, must_call = request.read_choice(tool_choice, declared)
        if not isinstance(parallel_tool_calls, bool | None):
            raise SurgeryError("parallel_tool_calls must be true or false.")
        content = request.read_format(response_format)
        options, unread = self._options(request.read_options(template_options), bool(names))
        guides = {tool.name: self._guide(tool.parameters, tool.name) for tool in declared}
        document = None if content is None else self._guide(content, None)

        dialect = self.dialect
        shown = [self._shown(tool, guides[tool.name].schema) for tool in declared if names]
        prompt = Prompter(self._template, self._lexicon, dialect).prompt(conversation, shown, options)
        reasoning, ending = dialect.reasoning, prompt.text.rstrip()
        plan = Plan(
            syntax=dialect.syntax,
            tools={name: guides[name] for name in names},
            must_call=must_call,
            is_parallel=parallel_tool_calls is not False,
            bars_calls=bool(declared) and not names,
            first_number=sum(len(message.get("tool_calls", ())) for message in conversation),
            document=document,
            reasoning=None if reasoning and not reasoning.aside and ending.endswith(reasoning.closing) else reasoning,
            is_reasoning=reasoning is not None and ending.endswith(reasoning.opening),
        )
        return Reply(
            self._lexicon,
            plan,
            self._template.ids(prompt.text),
            tuple(f"{self._template.name} {note}." for note in (*prompt.notes, *unread)),
            stop=stop,
            withholds=withhold_incomplete,
            max_tokens=max_tokens,
        )

    def _options(self, given: dict[str, Json], has_tools: bool) -> tuple[dict[str, Json], list[str]]:
        """The template's variables, and a note for each option that it has no use for."""
        if not given:
            return {}, []
        words = set(re.findall(r"\w+", self._template.source(has_tools)))
        options = dict(given)
        if "reasoning_effort" in given and "reasoning_effort" not in words:
            options.setdefault("enable_thinking", options.pop("reasoning_effort") != "none")
        if "enable_thinking" in options and "enable_thinking" not in words and "thinking" in words:
            options.setdefault("thinking", options.pop("enable_thinking"))
        unread = [f"does not read {name[:40]!r}, so that changes nothing" for name in options if name not in words]
        return options, unread

    def _shown(self, tool: request.Tool, schema: Schema) -> Json:
        is_whole = self.dialect.shows_definitions or not self.dialect.lists_tools
        parameters = tool.parameters if is_whole else schema.inlined()
        function = {"name": tool.name, "description": tool.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def _guide(self, schema: Json, tool: str | None) -> Guide:
        return Guide(self._lexicon, *self._compiled(json.dumps(schema), tool))

    def _compile(self, text: str, tool: str | None) -> tuple[Schema, LLMatcher]:
        schema = Schema(json.loads(text), f"the schema of {'response_format' if tool is None else repr(tool)}")
        notation = self.dialect.syntax.notation if tool else None
        narrowed = schema.for_guide(sorts_keys=bool(notation and notation.sorts_keys), is_arguments=bool(tool))
        matcher = compile_schema(self._lexicon, narrowed, schema.what)
        if tool and not Guide(self._lexicon, schema, matcher).allows("{"):
            raise SurgeryError(f'{schema.what} allows no object, and arguments are one. Give it the type "object".')
        _ = self._lexicon.trie  # built here, so that no token has to wait for it
        return schema, matcher
