"""Lets the model call a function, through the openai package: python examples/openai_tools.py [URL]"""

import json
import shutil
import sys
from typing import Any

from openai import OpenAI
from openai.types.chat import ChatCompletionFunctionToolParam


def disk_space(path: str) -> str:
    try:
        return f"{shutil.disk_usage(path).free / 2**30:.0f} GiB free"
    except OSError as error:
        return str(error)  # the model may do better at its next try


TOOL: ChatCompletionFunctionToolParam = {
    "type": "function",
    "function": {
        "name": "disk_space",
        "description": "Tells how much space is free in a folder",
        "strict": True,  # the arguments are held to the schema
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string"}},
            "required": ["path"],
            "additionalProperties": False,
        },
    },
}

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"
messages: list[Any] = [{"role": "user", "content": "How much disk space is free in /tmp?"}]
with OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
    for _ in range(5):
        reply = client.chat.completions.create(model="any", messages=messages, tools=[TOOL], temperature=0)
        message = reply.choices[0].message
        if not message.tool_calls:
            print(message.content)
            break
        messages.append(message)
        for call in message.tool_calls:
            assert call.type == "function"
            result = disk_space(**json.loads(call.function.arguments))
            print(f"[{call.function.name} {call.function.arguments}: {result}]")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
