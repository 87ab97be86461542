import asyncio
import dataclasses
import itertools
import json
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pyllama
from pyllama import LLM, ConfigError, ContextOverflowError, EngineError, ModelError, RequestError
from pyllama.engine import engine as engine_module
from pyllama.engine.sampling.settings import Sampling
from pyllama.llm.options import ChatKeywords, GenerateKeywords, Settings
from tests.support.tiny_case import WIDTH
from tests.support.tiny_models import EOS

ROOT = Path(__file__).parents[2]
HI = [{"role": "user", "content": "Hi"}]
STEADY = {"max_tokens": 16, "seed": 1, "ignore_eos": True}


def test_text_ids_and_streams_agree(llm):
    reply = llm.generate("the rain", **STEADY)
    ids = llm.tokenize("the rain", add_special=True)
    assert (len(reply.tokens), reply.finish_reason, reply.logprobs) == (16, "length", [])
    assert (reply.timings.prompt_tokens, reply.timings.generated_tokens) == (len(ids), 16)
    assert reply.text == llm.detokenize(reply.tokens, special=False)
    assert llm.generate(np.array(ids), **STEADY).tokens == reply.tokens
    with llm.stream(ids, **STEADY) as stream:
        pieces = list(stream)
    assert all(pieces) and "".join(pieces) == reply.text == stream.result().text


def test_chat_uses_the_template(llm):
    expected = llm.generate("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", **STEADY)
    assert llm.chat(HI, **STEADY).tokens == expected.tokens
    assert "".join(llm.stream_chat(HI, **STEADY)) == expected.text


def test_endings(llm):
    letter = 3 + ord("A")
    stopped = llm.generate("x", logit_bias={letter: 100}, stop="AAA")
    assert (stopped.text, stopped.tokens, stopped.finish_reason, stopped.stop_string) == (
        "",
        [letter] * 3,
        "stop",
        "AAA",
    )
    ended = llm.generate("x", logit_bias={EOS: 100}, temperature=None)
    assert (ended.text, ended.tokens, ended.finish_reason) == ("", [EOS], "eos")


def test_log_probs(llm):
    reply = llm.generate("x", max_tokens=3, temperature=0, top_logprobs=2)
    assert [top[0] for top in reply.top_logprobs] == list(zip(reply.tokens, reply.logprobs, strict=True))
    assert [len(top) for top in reply.top_logprobs] == [2, 2, 2]


def test_threads_share_a_model(llm):
    def reply(index):
        return llm.generate(f"prompt {index}", **STEADY).tokens

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(reply, range(6))) == [reply(index) for index in range(6)]


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ([5] * 2048, {}, ContextOverflowError, "2048"),
        (b"bytes", {}, RequestError, "prompt"),
        (None, {}, RequestError, "prompt"),
        ([5, "b"], {}, RequestError, "prompt"),
        (["a", None], {}, RequestError, "prompt(?s:.*)item 1"),
        ("x", {"json_schema": {"type": "colour"}}, RequestError, "json_schema"),
        ("x", {"json_schema": {}, "grammar": ""}, RequestError, "together"),
        ("x", {"grammar": 5}, RequestError, "grammar"),
        ("x", {"tools": []}, TypeError, "tools"),
        ([1.5], {}, RequestError, "prompt"),
        ("x", {"top_p": 7}, RequestError, "top_p"),
        ("x", {"max_tokens": -2}, RequestError, "max_tokens"),
        ("x", {"max_tokens": "5"}, RequestError, "max_tokens"),
        ("x", {"top_logprobs": 1.5}, RequestError, "log-probs"),
        ("x", {"stop": 5}, RequestError, "stop"),
        ("x", {"temprature": 1}, TypeError, "temprature"),
    ],
)
def test_bad_requests(llm, prompt, options, error, words):
    with pytest.raises(error, match=words):
        llm.generate(prompt, **options)
    assert len(llm.generate("x", **STEADY).tokens) == 16


def test_bad_settings(path, tmp_path):
    with pytest.raises(ModelError, match="absent"):
        LLM(tmp_path / "absent.gguf")
    with pytest.raises(ConfigError, match="threads"):
        LLM(path, threads=0)
    with pytest.raises(TypeError, match="n_ctx"):
        LLM(path, n_ctx=5)


def test_closing_the_model_ends_its_streams(path):
    loaded = []
    with LLM(path, threads=1, on_load=lambda done, total: loaded.append(done / total)) as llm:
        stream = llm.stream("x", ignore_eos=True)
    assert loaded[-1] == 1
    assert stream.result().finish_reason == "cancelled"
    with pytest.raises(EngineError, match="closed"):
        llm.generate("x")
    llm.close()


def test_closing_a_stream_cancels(scripted):
    llm, _ = scripted
    with llm.stream("x") as stream:
        assert next(stream) == "A"
    assert list(stream) == []
    assert (stream.result().text, stream.result().finish_reason) == ("AB", "cancelled")


def test_dropping_a_stream_cancels(scripted):
    llm, engine = scripted
    assert next(llm.stream("x")) == "A"
    assert engine.next_ticket().cancelled.is_set()


@pytest.mark.parametrize("prompts", [["x"], ["x", "y", "z"]])
def test_ctrl_c_cancels(scripted, prompts):
    llm, engine = scripted
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        llm.generate(prompts)
    assert all(engine.next_ticket().cancelled.is_set() for _ in prompts)


def test_a_failure_is_raised(scripted):
    llm, engine = scripted
    engine.ending = EngineError("a step failed")
    stream = llm.stream("x")
    for read in (list, pyllama.Stream.result):
        with pytest.raises(EngineError, match="a step failed"):
            read(stream)


def test_a_batch_is_computed_together_and_may_be_longer_than_the_queue(llm, monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_WAITING", 8)
    prompts, options = [f"prompt {index}" for index in range(14)], STEADY | {"max_tokens": 6}
    before = llm._engine.status().totals
    replies = llm.generate(prompts, **options)
    after = llm._engine.status().totals
    assert after.sequence_steps - before.sequence_steps > after.steps - before.steps
    assert [reply.tokens for reply in replies] == [llm.generate(prompt, **options).tokens for prompt in prompts]
    assert [reply.text for reply in llm.chat([HI, HI], **options)] == [llm.chat(HI, **options).text] * 2
    assert len(llm.generate(np.array([[5, 6], [7, 8]]), **options)) == 2 and llm.generate([]) == []


def test_a_bad_item_stops_a_batch_before_any_work(llm):
    before = llm._engine.status().totals.steps
    with pytest.raises(ContextOverflowError, match="item 30"):
        llm.generate(["x"] * 30 + [[5] * 5000], max_tokens=1)
    assert llm._engine.status().totals.steps == before


def test_asyncio_gives_the_same_replies(llm):
    async def streamed():
        async with llm.stream_chat(HI, **STEADY) as stream:
            return "".join([text async for text in stream]), await stream.aresult()

    async def main():
        return await asyncio.gather(llm.agenerate("x", **STEADY), llm.achat(HI, **STEADY), streamed())

    generated, chatted, (text, result) = asyncio.run(main())
    assert generated.tokens == llm.generate("x", **STEADY).tokens
    assert chatted.text == text == result.text == llm.chat(HI, **STEADY).text


def test_a_waiting_task_leaves_the_event_loop_free_and_cancels_with_its_task(scripted):
    llm, engine = scripted

    async def main():
        task = asyncio.create_task(llm.achat(HI))
        ticket = await asyncio.to_thread(engine.next_ticket)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return ticket

    assert asyncio.run(main()).cancelled.is_set()


def test_several_threads_may_wait_for_one_result(llm):
    stream = llm.stream("x", **STEADY)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: stream.result().tokens, range(4)))
    assert results == [llm.generate("x", **STEADY).tokens] * 4
    assert "".join(stream) == stream.result().text


def test_constrained_output(llm):
    schema = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 2, "maxItems": 2}
    assert json.loads(llm.chat(HI, json_schema=schema, seed=1).text) in [[x, y] for x in "ab" for y in "ab"]
    assert llm.generate("x", grammar='root ::= "yes" | "no"', seed=1).text in ("yes", "no")


LIGHT = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "switch", "parameters": LIGHT}}]


def test_a_round_of_tool_call_and_result(llm):
    reply = llm.chat(HI, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, seed=1)
    [call] = reply.tool_calls
    assert (reply.text, call.name, type(json.loads(call.arguments)["on"])) == ("", "switch", bool)
    history = [*HI, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    assert llm.chat(history, tools=TOOLS, max_tokens=1).timings.cached_tokens >= reply.timings.prompt_tokens


def test_reasoning_is_kept_apart(scripted):
    llm, engine = scripted
    engine.text, engine.ending = "<think>hmm</think>Yes", "eos"

    async def read(stream):
        return "".join([text async for text in stream.areasoning()]), "".join([text async for text in stream])

    stream = llm.stream_chat(HI)
    assert ("".join(stream.reasoning()), "".join(stream)) == asyncio.run(read(llm.stream_chat(HI))) == ("hmm", "Yes")
    assert stream.result().message == {"role": "assistant", "content": "Yes", "reasoning_content": "hmm"}
    assert "".join(llm.stream_chat(HI)) == "Yes" and llm.generate("x").text == engine.text


def test_embeddings(llm):
    rows = llm.embed(["the rain", "in Spain"])
    assert rows.shape == (2, WIDTH) and np.array_equal(llm.embed("in Spain"), rows[1])
    assert llm.embed([5, 6, 7], pooling="none").shape == (3, WIDTH) and llm.embed([]).shape == (0, WIDTH)


def test_every_public_name_exists_and_is_documented():
    page = (ROOT / "docs/library.md").read_text()
    for name in pyllama.__all__:
        assert getattr(pyllama, name) and f"`{name}" in page
    sampling = {field.name for field in dataclasses.fields(Sampling)}
    assert sampling <= GenerateKeywords.__annotations__.keys()
    for keyword in {*Settings.__annotations__, *ChatKeywords.__annotations__} - sampling:
        assert f"`{keyword}`" in page


def test_a_salt_keeps_its_cache_apart(llm):
    prompt = list(range(40, 60))
    salts = ["a", "b", None, "a"]
    cached = [llm.generate(prompt, max_tokens=1, cache_salt=salt).timings.cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 19]
    llm.embed(prompt, pooling="last", cache_salt="c")
    assert llm.generate(prompt, max_tokens=1, cache_salt="c").timings.cached_tokens == 19
    with pytest.raises(RequestError, match="cache_salt must be a string"):
        llm.generate(prompt, cache_salt=5)


def test_every_error_pickles_whole(llm):
    with pytest.raises(ContextOverflowError) as caught:
        llm.generate([[5], [5] * 5000])
    kinds = [kind for name in pyllama.__all__ if name.endswith("Error") and (kind := getattr(pyllama, name))]
    for error in [caught.value, *(kind("why") for kind in kinds if kind is not ContextOverflowError)]:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_more_tasks_than_the_queue_holds_wait_their_turn(llm):
    async def gather():
        return await asyncio.gather(*(llm.agenerate([5], max_tokens=1) for _ in range(200)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine_module, "MAX_WAITING", 8)
        assert [len(reply.tokens) for reply in asyncio.run(gather())] == [1] * 200


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_ctrl_c_at_any_moment_of_a_start_leaves_nothing_running(llm, method):
    """Python handles a signal where a function is entered or one in C returns. Each such place is tried."""
    loop = llm._engine._loop
    tracebacks = []  # a notebook keeps them, and with them the frames' streams

    def interrupted_at(moment):
        events = itertools.count()
        begun = waited = False

        def profile(frame, event, _):
            nonlocal begun, waited
            begun |= frame.f_code.co_qualname == "Engine._start"
            waited |= frame.f_code.co_qualname == "Mailbox._must_wait"
            if begun and event in ("call", "c_return") and (next(events) == moment or waited):
                raise KeyboardInterrupt

        try:
            sys.setprofile(profile)
            stream = getattr(llm, method)([5], ignore_eos=True)
            sys.setprofile(None)
            stream.close()
        except KeyboardInterrupt as error:
            tracebacks.append(error)
            return not waited
        return False

    for moment in itertools.count():
        before = loop.status().totals.generated_tokens
        more = interrupted_at(moment)
        with ThreadPoolExecutor(1) as other_thread:  # which a lock that is still held would stop
            while loop.unanswered:
                other_thread.submit(llm._engine.between_steps, lambda _: None).result(30)
        assert loop.status().totals.generated_tokens - before < llm.context - 1, moment
        if not more:
            break
    assert len(tracebacks) > 8 and loop.error is None


def test_banned_strings(llm):
    options = {"grammar": "root ::= [ab]{40}", "seed": 1}
    assert "aa" in llm.chat(HI, **options).text
    text = llm.chat(HI, banned_strings=["aa"], **options).text
    assert len(text) == 40 and "aa" not in text
    assert "".join(llm.stream_chat(HI, banned_strings=["aa"], **options)) == text


def test_an_agents_history(scripted):
    llm, engine = scripted
    engine.ending = "eos"
    image = {"role": "user", "content": [{"type": "image_url"}]}
    history = [image, {"role": "user", "content": "\ud83d"}, {"role": "assistant", "content": "It"}]
    llm.chat(history, continue_final_message=False)
    prompt = engine.next_prompt()
    assert "[image omitted" in prompt and "\ufffd" in prompt and prompt.endswith("assistant\n")


def test_a_reply_is_scored_as_it_was_written(llm):
    prompt = llm.tokenize("Once upon a time")
    reply = llm.generate(prompt, max_tokens=8, top_logprobs=0, seed=1)
    scores = llm.score(prompt + reply.tokens)
    assert scores[len(prompt) - 1 :] == reply.logprobs
    assert llm.score([prompt, prompt[:1]] * 10) == [scores[: len(prompt) - 1], []] * 10
    assert llm.score("Once upon") == llm.score(llm.tokenize("Once upon", add_special=True))
    with pytest.raises(RequestError, match="context size"):
        llm.score([prompt, [5] * llm.context])


def test_scores_that_were_cut_short_are_an_error(scripted):
    llm, engine = scripted
    engine.ending = "cancelled"
    with pytest.raises(EngineError, match="closed"):
        llm.score("text")
