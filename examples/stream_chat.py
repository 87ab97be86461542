"""Streams an answer from the library: python examples/stream_chat.py [MODEL.gguf]"""

import sys

from pyllama import LLM

llm = LLM(sys.argv[1]) if len(sys.argv) > 1 else LLM(hf_repo="HuggingFaceTB/SmolLM2-135M-Instruct")
with llm, llm.stream_chat([{"role": "user", "content": "Why is the sky blue?"}], max_tokens=64, seed=1) as stream:
    for text in stream:
        print(text, end="", flush=True)
    reply = stream.result()
    print(f"\n[{len(reply.tokens)} tokens, ended by {reply.finish_reason}]")
