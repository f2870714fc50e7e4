"""A chat request's reply: its prompt, the tokens that may follow, and what they mean."""

from engine.generation.tools.chat import Chat
from engine.generation.tools.reply import Reply
from engine.generation.tools.stops import Stops

__all__ = ["Chat", "Reply", "Stops"]
