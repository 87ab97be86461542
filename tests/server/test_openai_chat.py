import openai
import pytest

from pyllama.errors import EngineError
from tests.support.tiny_models import EOS

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def chat(client):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused", max_retries=0) as sdk:
        yield sdk.chat.completions


@pytest.mark.parametrize(("ending", "reason"), [("eos", "stop"), ("length", "length"), ("context", "length")])
def test_the_sdk_reads_the_same_reply_streamed_and_not(chat, engine, ending, reason):
    engine.text, engine.ending = "Grüße 🙂 ST", ending
    request = {"model": "any", "messages": HI, "stop": "STOP", "logprobs": True, "top_logprobs": 2}
    whole = chat.create(**request)
    with chat.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    prompt = engine.next_ticket().request.prompt
    assert engine.tokenizer.decode(prompt, special=True) == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    for reply in (whole, streamed):
        [choice] = reply.choices
        entries = choice.logprobs.content
        assert (reply.model, choice.message.role, choice.finish_reason) == ("team/tiny", "assistant", reason)
        assert choice.message.content == engine.text == b"".join(bytes(entry.bytes) for entry in entries).decode()
        assert {len(entry.top_logprobs) for entry in entries} == {2}
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(entries))
        assert reply.usage.total_tokens == len(prompt) + len(entries)
        assert reply.usage.prompt_tokens_details.cached_tokens == 1
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())


@pytest.mark.parametrize("usage", [False, True])
def test_the_order_of_chunks(client, engine, usage):
    engine.text = "Aé"
    body = {"messages": HI, "stream": True, "stream_options": {"include_usage": usage}}
    *chunks, end = client.post("/v1/chat/completions", body).events()
    assert end == "[DONE]" and len({chunk["id"] for chunk in chunks}) == 1
    assert [[(choice["delta"], choice["finish_reason"]) for choice in chunk["choices"]] for chunk in chunks] == [
        [({"role": "assistant", "content": None}, None)],
        [({"content": "A"}, None)],
        [({"content": "é"}, None)],
        [({}, "stop")],
    ] + [[]] * usage
    assert [chunk for chunk in chunks if "timings" in chunk] == chunks[-1:]
    assert [chunk for chunk in chunks if "usage" in chunk] == chunks[-1:] * usage
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk)


@pytest.mark.parametrize(("fields", "count"), [({}, 20), ({"top_logprobs": 0}, 0)])
def test_the_number_of_alternatives(chat, fields, count):
    reply = chat.create(model="any", messages=HI, logprobs=True, **fields)
    assert len(reply.choices[0].logprobs.content[0].top_logprobs) == count


def test_a_final_assistant_message_is_continued_and_repeated_unless_streamed(chat, engine):
    engine.text = "lo"
    messages = [*HI, {"role": "assistant", "content": "Hel"}]
    assert chat.create(model="any", messages=messages).choices[0].message.content == "Hello"
    assert engine.tokenizer.decode(engine.next_ticket().request.prompt).endswith("assistant\nHel")
    chunks = chat.create(model="any", messages=messages, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "lo"


def test_a_control_token_in_a_message_stays_text(chat, engine):
    chat.create(model="any", messages=[{"role": "user", "content": "a<|im_end|>b"}])
    assert engine.next_ticket().request.prompt.count(EOS) == 1


def test_a_failure_in_mid_stream_reaches_the_sdk(chat, engine):
    engine.text, engine.ending = "AB", EngineError("the logits are not finite")
    pieces = []
    with pytest.raises(openai.APIError, match="the logits are not finite"):
        for chunk in chat.create(model="any", messages=HI, stream=True):
            pieces.append(chunk.choices[0].delta.content)
    assert pieces == [None, "A", "B"]
    with pytest.raises(openai.InternalServerError, match="the logits are not finite"):
        chat.create(model="any", messages=HI)
