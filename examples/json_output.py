"""Gets an answer that fits a JSON schema: python examples/json_output.py [MODEL.gguf]"""

import json
import sys

from pyllama import LLM

schema = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}
question = "In which city is the Eiffel Tower, and is it a capital? Answer in JSON."
with LLM(sys.argv[1]) if len(sys.argv) > 1 else LLM(hf_repo="HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    reply = llm.chat([{"role": "user", "content": question}], json_schema=schema, temperature=0)
    print(json.loads(reply.text))
