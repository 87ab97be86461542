"""Chat templates for each syntax of tool calls, and a tool to call."""

_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def _template(assistant, prompt=_PROMPT):
    turn = "{% if m.role == 'assistant' %}<|im_start|>assistant\n" + assistant + "<|im_end|>\n{% else %}" + _TURN
    return _TOOLS + "{% for m in messages %}" + turn + "{% endif %}{% endfor %}" + prompt


# Its prompt opens the reasoning, and it has no switch for that.
XML = _template(
    "<think>\n{{ m.reasoning_content }}\n</think>\n{{ m.content }}"
    "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n"
    "{{ v | tojson if v is iterable and v is not string else v }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}",
    _PROMPT + "{{ '<think>\\n' if add_generation_prompt }}",
)
HERMES = _template(
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '\\n' if m.content or not loop.first }}"
    "<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}",
    _PROMPT + "{{ '<think>\\n\\n</think>\\n\\n' if add_generation_prompt and not enable_thinking }}",
)
LLAMA = _template(
    "{{ raise_exception('one at a time') if m.tool_calls | length > 1 }}{% for c in m.tool_calls %}"
    "{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% else %}{{ m.content }}{% endfor %}"
)
# It lists the tools, and knows nothing of past calls.
GRANITE = (
    "{% if tools %}<|start_of_role|>tools<|end_of_role|>Use <|tool_call|>. {{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|im_end|>{% endfor %}"
    "<|start_of_role|>assistant<|end_of_role|>"
)
BY_SYNTAX = {"xml": XML, "hermes": HERMES, "llama": LLAMA, "granite": GRANITE, "fallback": "chatml"}


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer"}, metric={"type": "boolean"})
