"""A last message of the assistant's that the model is to go on with."""

from dataclasses import dataclass
from typing import Any

from engine.generation.chat.conversation import Message
from engine.serving.lexicon import Lexicon, as_symbols
from engine.serving.prompts.prompting import with_reasoning_apart
from engine.serving.syntax.frame import ReplyPlan
from engine.serving.syntax.syntaxes import Reasoning
from surgery.support.errors import SurgeryError

_FIELDS = ("content", "reasoning_content")


@dataclass(frozen=True)
class Beginning:
    thought: str
    content: str
    field: str  # the one of `_FIELDS` that goes on

    @classmethod
    def of(cls, messages: list[Message], asked: Any, reasoning: Reasoning | None) -> "Beginning":
        """`asked` names a field, or is true for the last that has text."""
        if asked is not True and asked not in _FIELDS:
            raise SurgeryError('continue_final_message must be true, false, "content" or "reasoning_content".')
        last = with_reasoning_apart(messages[-1], reasoning)
        if len(messages) < 2 or last["role"] != "assistant" or "tool_calls" in last:
            raise SurgeryError(
                "continue_final_message needs a last message of the assistant's, after another and with no calls."
            )
        thought, content = last.get("reasoning_content", ""), last["content"]
        if reasoning and content.lstrip().startswith(reasoning.opening):  # opened, and not yet closed
            return cls(content.lstrip().removeprefix(reasoning.opening).lstrip("\n"), "", "reasoning_content")
        if asked is True:
            asked = "reasoning_content" if thought and not messages[-1]["content"] else "content"
        return cls(thought, content, asked)

    def written(self, lexicon: Lexicon, plan: ReplyPlan) -> tuple[str, str]:
        """As it follows the template's opening of a reply: in masked text for the prompt, and in symbols."""
        reasoning, is_thinking = plan.reasoning, self.field == "reasoning_content"
        if reasoning is None and is_thinking:
            raise SurgeryError("there is no reasoning to continue, since the model has none or it is switched off.")
        pieces = []  # each is markup, and then the client's text
        if reasoning and (self.thought or is_thinking or plan.is_reasoning):
            pieces.append(("" if plan.is_reasoning else reasoning.opening + reasoning.inside, self.thought))
            if not is_thinking:
                pieces.append((reasoning.inside + reasoning.closing + reasoning.after, ""))
        if not is_thinking:
            pieces.append((reasoning.answers[0] if reasoning else "", self.content))
        masked = "".join(markup + lexicon.tokenizer.mask(text) for markup, text in pieces)
        return masked, "".join(lexicon.literal(markup) + as_symbols(text) for markup, text in pieces)
