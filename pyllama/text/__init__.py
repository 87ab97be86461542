"""Between text and tokens: the tokenizer, the chat template, and the stream and the parts of a reply."""

from pyllama.text.chat import ChatTemplate
from pyllama.text.parser import ReplyParser
from pyllama.text.reply import CallArguments, CallStart, Content, Delta, Reasoning, Reply, ToolCall, fold
from pyllama.text.stream import TextStream
from pyllama.text.template import ChatPrompt
from pyllama.text.tokenizer import Tokenizer
from pyllama.text.turn import REASONING_FORMATS, ChatOptions, ChatTurn

__all__ = [
    "REASONING_FORMATS",
    "CallArguments",
    "CallStart",
    "ChatOptions",
    "ChatPrompt",
    "ChatTemplate",
    "ChatTurn",
    "Content",
    "Delta",
    "Reasoning",
    "Reply",
    "ReplyParser",
    "TextStream",
    "Tokenizer",
    "ToolCall",
    "fold",
]
