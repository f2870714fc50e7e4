"""Conversations to prompts, through the chat template that a GGUF carries."""

from engine.generation.chat.conversation import Messages, Tools
from engine.generation.chat.template import ChatTemplate, Prompt, UnfitConversationError, chat_prompt, chat_text

__all__ = ["ChatTemplate", "Messages", "Prompt", "Tools", "UnfitConversationError", "chat_prompt", "chat_text"]
