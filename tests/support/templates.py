"""Chat templates for each syntax of tool calls, and a tool to call."""

import json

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


def _calls(each, before="", after=""):
    """In `each`, f is the call's function."""
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + each + "{% endfor %}"
    return "{% if m.tool_calls %}" + _kept(before) + loop + _kept(after) + "{% endif %}"


def _arguments(each):
    loop = "{% for k, raw in f.arguments.items() %}{% set v = raw if raw is string else raw | tojson %}"
    return loop + each + "{% endfor %}"


def _kept(text):
    """Jinja would drop a line break after a block."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _refusing(condition):
    return "{{ raise_exception('refused') if " + condition + " }}"


# Behaves as Qwen3.6's: it wants a question and no later system message, puts results in a user turn, and drops the
# reasoning before the last question.
QWEN = (
    "{% set last = namespace(question=-1) %}"
    "{% for m in messages %}"
    + _refusing("m.role == 'system' and not loop.first")
    + "{% if m.role == 'user' and (m.content[:15], m.content[-16:]) != ('<tool_response>', '</tool_response>') %}"
    "{% set last.question = loop.index %}{% endif %}{% endfor %}"
    + _refusing("last.question < 0")
    + "{% set system = messages[0].content | trim if messages[0].role == 'system' else '' %}"
    "{% if tools or system %}<|im_start|>system\n{{ tools | tojson if tools }}{{ ' ' + system if system }}<|im_end|>\n"
    "{% endif %}{% for m in messages %}{% set text = m.content | trim %}"
    "{% if m.role == 'user' %}<|im_start|>user\n{{ text }}<|im_end|>\n"
    "{% elif m.role == 'tool' %}{{ '<|im_start|>user' if loop.previtem.role != 'tool' }}\n"
    "<tool_response>\n{{ text }}\n</tool_response>{{ '<|im_end|>\\n' if loop.last or loop.nextitem.role != 'tool' }}"
    "{% elif m.role == 'assistant' %}<|im_start|>assistant\n{% if preserve_thinking or loop.index > last.question %}"
    "<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}{{ text }}"
    + _calls(
        "{{ '\\n' * (1 if not loop.first else 2 if text else 0) }}<tool_call>\n<function={{ f.name }}>\n"
        + _arguments("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
        + "</function>\n</tool_call>"
    )
    + "<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{{ '\\n</think>\\n\\n' if not enable_thinking }}"
    "{% endif %}"
)
# As Qwen3-Next Thinking's: it has no switch, and writes no block for a turn without reasoning.
ALWAYS_THINKING = _template(
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}{{ m.content }}"
    + _calls("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    _PROMPT + "{{ '<think>\\n' if add_generation_prompt }}",
)

_THOUGHT = "<think>{{ m.reasoning_content }}</think>{{ m.content }}"
_OPENS = _PROMPT + "{{ ('<think>' if enable_thinking else '</think>') if add_generation_prompt }}"
MIMO = _template(
    _THOUGHT
    + _calls(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _arguments("<parameter={{ k }}>{{ v }}</parameter>\n")
        + "</function>\n</tool_call>"
    )
)
# As GLM 4.6's: the model writes a line break, and then opens the reasoning.
GLM = _template(
    "\n"
    + _THOUGHT
    + _calls(
        "<tool_call>{{ f.name }}\n"
        + _arguments("<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v }}</arg_value>\n")
        + "</tool_call>"
    )
)
DEEPSEEK_V4 = _template(
    _THOUGHT
    + _calls(
        '<｜DSML｜invoke name="{{ f.name }}">\n'
        + _arguments(
            '<｜DSML｜parameter name="{{ k }}" string="{{ (raw is string) | tojson }}">{{ v }}</｜DSML｜parameter>\n'
        )
        + "</｜DSML｜invoke>\n",
        "\n\n<｜DSML｜tool_calls>\n",
        "</｜DSML｜tool_calls>",
    ),
    _OPENS,
)
MINIMAX_M2 = _template(
    _THOUGHT
    + _calls(
        '<invoke name="{{ f.name }}">\n'
        + _arguments('<parameter name="{{ k }}">{{ v }}</parameter>\n')
        + "</invoke>\n",
        "\n<minimax:tool_call>\n",
        "</minimax:tool_call>",
    ),
    _PROMPT + "{{ '<think>' if add_generation_prompt }}",
)
M3_MARK = "]<]minimax[>["
MINIMAX_M3 = (
    "{% macro element(k, v) %}§<{{ k }}>{% if v is mapping %}{% for pair in v.items() %}{{ element(*pair) }}"
    "{% endfor %}{% elif v is string %}{{ v }}{% elif v is iterable %}{% for one in v %}{{ element('item', one) }}"
    "{% endfor %}{% else %}{{ v | tojson }}{% endif %}§</{{ k }}>{% endmacro %}"
    + _template(
        "{{ '<mm:think>' + m.reasoning_content if m.reasoning_content }}</mm:think>{{ m.content }}"
        + _calls(
            '§<invoke name="{{ f.name }}">' + _arguments("{{ element(k, raw) }}") + "§</invoke>\n",
            "§<tool_call>\n",
            "§</tool_call>",
        ),
        _PROMPT + "{{ '</mm:think>' if thinking_mode == 'disabled' }}{{ '<mm:think>' if thinking_mode == 'enabled' }}",
    )
).replace("§", M3_MARK)
# It does not list the tools, and wants the arguments as text.
DEEPSEEK_V31 = _template(
    "{{ m.content }}"
    + _calls(
        "{{ '<｜tool▁call▁begin｜>' + f.name + '<｜tool▁sep｜>' + f.arguments }}<｜tool▁call▁end｜>",
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
    )
).removeprefix(_TOOLS)
# It writes calls only for a message whose content is null.
DEEPSEEK_V3 = _template(
    "{% if m.content is none %}"
    + _calls(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n"
        "```json\n{{ f.arguments | tojson }}\n```<｜tool▁call▁end｜>",
        "<｜tool▁calls▁begin｜>",
    )
    + "{% else %}{{ m.content }}{% endif %}"
)
KIMI = _template(
    _THOUGHT
    + _calls(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    )
).replace("{{ m.role }}", "{{ m.role }} {{ m.tool_call_id }}")
MISTRAL = _template(
    "{% if m.content is string %}{{ m.content }}{% else %}[THINK]{{ m.content[0].thinking }}[/THINK]"
    "{{ m.content[1].text }}{% endif %}" + _calls("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
)
MISTRAL_32 = _template(
    _calls(
        _refusing("c.id | length != 9") + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"
    )
    + "{{ m.content if not m.tool_calls }}"
).replace("{{ m.role }}", "{{ m.role }} {{ m.tool_call_id }}")
HARMONY = (
    "{% set last = namespace() %}"
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort }} {{ tools | tojson }}<|end|>"
    "{% for m in messages %}{% if m.thinking %}"
    + _refusing("m.tool_calls and m.content")
    + "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}<|start|>assistant"
    " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' %}<|start|>{{ 'functions.' + last.name }}<|message|>{{ m.content }}<|end|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
BY_SYNTAX = {
    "xml": XML,
    "hermes": HERMES,
    "llama": LLAMA,
    "granite": GRANITE,
    "mimo": MIMO,
    "glm": GLM,
    "deepseek-v3": DEEPSEEK_V3,
    "deepseek-v3.1": DEEPSEEK_V31,
    "deepseek-v4": DEEPSEEK_V4,
    "minimax-m2": MINIMAX_M2,
    "minimax-m3": MINIMAX_M3,
    "kimi": KIMI,
    "mistral": MISTRAL,
    "mistral-3.2": MISTRAL_32,
    "harmony": HARMONY,
    "fallback": "chatml",
}
# The control tokens of these templates.
CONTROLS = [
    *["<think>", "</think>", "<|tool_call|>", "<mm:think>", "</mm:think>", M3_MARK, "｜DSML｜"],
    *[f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")],
    *[f"<|tool_call{name}|>" for name in ("s_section_begin", "_begin", "_argument_begin", "_end", "s_section_end")],
    *["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"],
    *[f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")],
]


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer"}, metric={"type": "boolean"})
