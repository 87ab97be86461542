"""The library's front door: a model that generates, chats, embeds and tokenizes."""

from pyllama.llm.completion import Completion, ToolCall
from pyllama.llm.model import LLM
from pyllama.llm.stream import Stream

__all__ = ["LLM", "Completion", "Stream", "ToolCall"]
