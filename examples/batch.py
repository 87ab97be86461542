"""Continues several texts in the same steps: python examples/batch.py [MODEL.gguf]"""

import sys

from pyllama import LLM

prompts = [f"The capital of {country} is" for country in ("France", "Japan", "Italy")]
with LLM(sys.argv[1]) if len(sys.argv) > 1 else LLM(hf_repo="HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    for prompt, reply in zip(prompts, llm.generate(prompts, max_tokens=8, temperature=0, stop="."), strict=True):
        print(f"{prompt} {reply.text!r}")
