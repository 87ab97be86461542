"""Each resume point is where a later request parts from the prompt."""

import re
from itertools import takewhile

import pytest

from pyllama.engine.reply_defaults import ReplyDefaults
from pyllama.engine.sampling.settings import Sampling
from pyllama.text import ChatOptions, ChatTemplate, Tokenizer
from pyllama.text.chat.jinja import CompiledTemplate
from tests.support.templates import BY_SYNTAX, QWEN, WEATHER
from tests.support.vocabularies import EOS, bpe, keys, spm_keys

CALL = {"id": "1", "function": {"name": "weather", "arguments": {}}}
TOOLS = ChatOptions(tools=[WEATHER])


def history(order):
    """Each text ends in its index. In `r`, the user passes on a result."""

    def message(index, letter):
        role = {"s": "system", "u": "user", "r": "user", "t": "tool"}.get(letter, "assistant")
        text = f" é<|im_end|> text{index}\n"
        fields = {"role": role, "content": f"<tool_response>{text}</tool_response>" if letter == "r" else text}
        if role == "assistant":
            fields["reasoning_content"] = "A thought."
        return fields | ({"tool_calls": [CALL]} if letter == "c" else {})

    return [message(*pair) for pair in enumerate(order)]


def last_texts(tokenizer, prompt):
    """For each point, the index of the last message before it; -1 if there is none."""
    shared = (tokenizer.decode(prompt.tokens[:point]) for point in prompt.resume_points)
    return [int(["-1", *re.findall(r"text(\d+)", text)][-1]) for text in shared]


@pytest.fixture(scope="module")
def qwen(tagged_tokenizer):
    return ChatTemplate({}, tagged_tokenizer, QWEN)


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("suauctct", [0, 2, 3, 6, 7]),
        ("suaucrcr", [0, 2, 3, 6, 7]),
        ("ssuauau", [1, 5, 6]),
        ("u", [-1, 0]),
        ("sucts", [0, 1, 2, 4]),  # the last joins the result
        ("suaua", [0, 2, 3]),  # the reply continues the last
        ("suauc", [0, 2, 3, 4]),
    ],
)
@pytest.mark.parametrize("reasoning", [True, False])
def test_the_points_are_the_ends_of_these_messages(qwen, tagged_tokenizer, order, expected, reasoning):
    prompt = qwen.prepare(history(order), ChatOptions(tools=[WEATHER], reasoning=reasoning)).prompt
    assert last_texts(tagged_tokenizer, prompt) == expected
    assert {prompt.tokens[point - 1] for point in prompt.resume_points} == {EOS}


@pytest.mark.parametrize("source", [QWEN, *BY_SYNTAX.values()], ids=["qwen", *BY_SYNTAX])
def test_a_later_request_finds_a_point_after_all_the_messages_that_it_shares(tagged_tokenizer, source):
    chat, messages = ChatTemplate({}, tagged_tokenizer, source), history("suauctct")
    prompt, other = chat.prepare(messages, TOOLS).prompt, {"content": "Other"}
    assert len(prompt.resume_points) == 5
    for later in (
        [messages[0], messages[1] | other],
        [*messages[:3], messages[3] | other],
        [*messages[:-1], messages[-1] | other],
        [*messages, *history("au")],
        messages,
    ):
        pairs = zip(prompt.tokens[:-1], chat.prepare(later, TOOLS).prompt.tokens, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        point = max(point for point in prompt.resume_points if point <= shared)
        assert not re.search("text|city", tagged_tokenizer.decode(prompt.tokens[point:shared]))


def test_results_that_share_a_turn_are_parted_at_their_tag():
    tokenizer = bpe(user_defined=["<tool_response>"])
    prompt = ChatTemplate({}, tokenizer, QWEN).prepare(history("uctt")).prompt
    assert last_texts(tokenizer, prompt) == [0, 2, 3]


def test_blank_messages(qwen, tagged_tokenizer):
    system, question, call, result = history("suct")
    prompt = qwen.prepare([system | {"content": " "}, question, call, result | {"content": ""}], TOOLS).prompt
    assert last_texts(tagged_tokenizer, prompt) == [-1, 1, 2, 2]


def test_a_prompt_that_ends_in_a_mark_leaves_a_token_to_compute():
    tokenizer = Tokenizer(spm_keys({}) | keys(add_bos_token=True))
    source = "{{ bos_token }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    prompt = ChatTemplate({}, tokenizer, source).prepare(history("uau")).prompt
    _, second, last = (index + 1 for index, token in enumerate(prompt.tokens) if token == tokenizer.eos)
    assert prompt.resume_points == (second, last - 1) and last == len(prompt.tokens)


def test_if_the_marks_change_the_prompt_only_its_last_turn_has_a_point():
    source = "{% for m in messages %}{{ m.content | length }}{{ m.content }}<|im_end|>\n{% endfor %}"
    prompt = ChatTemplate({}, bpe(), source).prepare(history("suau")).prompt
    assert prompt.resume_points == (len(prompt.tokens) - 1,)


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ raise_exception('long') if m.content | length > 60 }}{{ m.content }}{% endfor %}",
    ],
    ids=["no special tokens", "it refuses the marks"],
)
def test_a_template_that_hides_the_places_has_no_points(source):
    prompt = ChatTemplate({}, bpe(), source).prepare(history("uau")).prompt
    assert "text2" in prompt.text and prompt.resume_points == ()


@pytest.mark.parametrize("source", [QWEN, *BY_SYNTAX.values()], ids=["qwen", *BY_SYNTAX])
@pytest.mark.parametrize("order", ["su", "suauct", "suctua"])
def test_the_next_prompt_is_all_that_the_next_question_follows(tagged_tokenizer, source, order):
    chat, messages = ChatTemplate({}, tagged_tokenizer, source), history(order)
    turn = chat.prepare(messages, ChatOptions(tools=[WEATHER], reasoning=False))
    tokens, points = turn.next_prompt("An answer.")
    begun = messages.pop()["content"] if order.endswith("a") else ""
    following = [{"role": "assistant", "content": f"{begun}An answer."}, {"role": "user", "content": "text9"}]
    later = chat.prepare(messages + following, ChatOptions(tools=[WEATHER], reasoning=False)).prompt
    assert later.tokens[: len(tokens)] == tokens and points == later.resume_points[:-1]
    assert "An answer." in tagged_tokenizer.decode(tokens)


@pytest.mark.parametrize("sends_reasoning", [True, False])
def test_the_next_prompt_after_a_call_has_its_reasoning_if_the_client_sends_any(qwen, sends_reasoning):
    def sent(message):
        return {name: value for name, value in message.items() if sends_reasoning or name != "reasoning_content"}

    messages = [sent(message) for message in history("suctct")]
    call = "<tool_call>\n<function=weather>\n</function>\n</tool_call>"
    tokens, _ = qwen.prepare(messages[:4], TOOLS).next_prompt(f"A thought.\n</think>\n\n{call}")
    later = qwen.prepare([*messages[:4], messages[4] | {"content": ""}, messages[5]], TOOLS).prompt
    assert tokens == later.tokens[: later.resume_points[-2]]


def test_they_cost_one_run_of_the_template_and_reach_the_request(qwen, monkeypatch):
    runs, run = [], CompiledTemplate.run
    monkeypatch.setattr(CompiledTemplate, "run", lambda *arguments: runs.append(1) or run(*arguments))
    turn = qwen.prepare(history("s" + "uct" * 20), TOOLS)
    assert len(runs) == 2
    assert ReplyDefaults.of(Sampling()).request_for(turn).resume_points == turn.prompt.resume_points != ()
