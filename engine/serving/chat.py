"""From a request in OpenAI's layout to the reply that is about to be written."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from engine.generation.chat import ChatTemplate
from engine.generation.reuse import boundaries
from engine.serving.lexicon import Lexicon
from engine.serving.prompts import request
from engine.serving.prompts.continuing import Beginning
from engine.serving.prompts.prompting import Prompter
from engine.serving.replies.reply import Reply
from engine.serving.schemas.matcher import Compiled, SchemaMatcher, compile_schema
from engine.serving.schemas.schema import Json, Schema
from engine.serving.syntax.dialect import Dialect, dialect_of
from engine.serving.syntax.frame import ReplyPlan
from engine.tokenizer import Masked, Tokenizer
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
        withhold_incomplete: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: Any = False,
        max_tokens: int | None = None,
        context: int | None = None,
    ) -> Reply:
        """Raises `SurgeryError` for any argument that is not as OpenAI's API has it, or that cannot be honoured."""
        conversation, declared = request.read_messages(messages), request.read_tools(tools)
        names, must_call = request.read_choice(tool_choice, declared)
        if not isinstance(parallel_tool_calls, bool | None):
            raise SurgeryError("parallel_tool_calls must be true or false.")
        content = request.read_format(response_format)
        options, unread = self._options(request.read_options(template_options), bool(names))
        matchers = {tool.name: self._matcher(tool.parameters, tool.is_strict, tool.name) for tool in declared}
        document = None if content is None else self._matcher(*content, None)

        dialect = self.dialect
        beginning = None
        if continue_final_message not in (None, False):
            beginning = Beginning.of(conversation, continue_final_message, dialect.reasoning)
            conversation, add_generation_prompt = conversation[:-1], True
        shown = [self._shown(tool, matchers[tool.name].schema) for tool in declared if names]
        prompter = Prompter(self._template, self._lexicon, dialect)
        prompt = prompter.prompt(conversation, shown, options, add_generation_prompt)
        reasoning, ending = dialect.reasoning, prompt.text.rstrip()
        plan = ReplyPlan(
            syntax=dialect.syntax,
            tools={name: matchers[name] for name in names},
            must_call=must_call,
            is_parallel=parallel_tool_calls is not False,
            bars_calls=bool(declared) and not names,
            first_number=sum(len(message.get("tool_calls", ())) for message in conversation),
            document=document,
            reasoning=None if reasoning and not reasoning.aside and ending.endswith(reasoning.closing) else reasoning,
            is_reasoning=reasoning is not None and ending.endswith(reasoning.opening),
        )
        given, symbols = beginning.written(self._lexicon, plan) if beginning else ("", "")
        ids = self._template.ids(Masked(prompt.text + given))
        ends = boundaries(self._lexicon.tokenizer, ids, is_opened=add_generation_prompt and not given)
        if max_tokens is not None and context is not None:
            max_tokens = min(max_tokens, context - len(ids))
        notes = tuple(f"{self._template.name} {note}." for note in (*prompt.notes, *unread))
        reply = Reply(
            self._lexicon, plan, ids, ends, notes, stop=stop, withholds=withhold_incomplete, max_tokens=max_tokens
        )
        if beginning and symbols:
            reply.go_on_from(symbols, beginning.field)
        return reply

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

    def _matcher(self, schema: Json, is_strict: bool, tool: str | None) -> SchemaMatcher:
        return SchemaMatcher(self._lexicon, self._compiled(json.dumps(schema), is_strict, tool))

    def _compile(self, text: str, is_strict: bool, tool: str | None) -> Compiled:
        schema = Schema(json.loads(text), f"the schema of {'response_format' if tool is None else repr(tool)}")
        compiled = compile_schema(self._lexicon, schema, is_arguments=bool(tool), is_strict=is_strict)
        if tool and not SchemaMatcher(self._lexicon, compiled).allows("{"):
            raise SurgeryError(f'{schema.what} allows no object, and arguments are one. Give it the type "object".')
        _ = self._lexicon.trie  # built here, so that no token has to wait for it
        return compiled
