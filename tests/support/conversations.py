"""One tool in the shape of each protocol, and what a model writes to call it."""

import json

import pydantic

from tests.support.tiny_models import CHATML

HI = [{"role": "user", "content": "Hi"}]
CHAT = "/v1/chat/completions"
# It is a good request on every route that generates.
ANYWHERE = {"prompt": "x", "messages": HI, "input": "x", "input_prefix": "x", "input_suffix": "x"}
GENERATING = ["/completion", "/v1/completions", CHAT, "/v1/responses", "/v1/messages"]

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
_FUNCTION = {"name": "weather", "description": "The forecast", "parameters": SCHEMA}
CHAT_TOOL = {"type": "function", "function": _FUNCTION}
RESPONSES_TOOL = {"type": "function", **_FUNCTION}
ANTHROPIC_TOOL = {"name": "weather", "description": "The forecast", "input_schema": SCHEMA}

# Shows the variables and the reasoning that reach a template, and opens the reasoning itself.
THINKING_TEMPLATE = "{{ reasoning_effort }}{{ mood }}" + CHATML.replace(
    "{{ m.content }}", "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
).replace("assistant\n", "assistant\n{% if enable_thinking %}<think>{% endif %}")


class Answer(pydantic.BaseModel):
    city: str
    sunny: bool


def call(name="weather", /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def in_order(text, *parts):
    """Whether `text` holds the parts, one after another."""
    for part in parts:
        _, found, text = text.partition(part)
        if not found:
            return False
    return True
