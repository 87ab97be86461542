"""Between text and tokens: the tokenizer, the chat template and the stream of a reply."""

from pyllama.text.chat import ChatPrompt, ChatTemplate
from pyllama.text.stream import TextStream
from pyllama.text.tokenizer import Tokenizer

__all__ = ["ChatPrompt", "ChatTemplate", "TextStream", "Tokenizer"]
