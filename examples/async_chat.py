"""Streams one answer while another is written, with asyncio: python examples/async_chat.py [MODEL.gguf]"""

import asyncio
import sys

from pyllama import LLM


async def main(llm: LLM) -> None:
    title = asyncio.create_task(llm.achat([{"role": "user", "content": "Name a poem about rain."}], max_tokens=16))
    async with llm.stream_chat([{"role": "user", "content": "Write a poem about rain."}], max_tokens=48) as stream:
        async for text in stream:
            print(text, end="", flush=True)
    print(f"\n[title: {(await title).text!r}]")


with LLM(sys.argv[1]) if len(sys.argv) > 1 else LLM(hf_repo="HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    asyncio.run(main(llm))
