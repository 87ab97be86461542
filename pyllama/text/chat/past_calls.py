"""Mends a history's calls and results for a template. Each function depends only on what came before and on the
results of the same calls, so a longer history still starts with the same prompt."""

import hashlib
import re
from collections.abc import Iterator
from itertools import groupby

from pyllama.text.chat.messages import Message
from pyllama.text.reply.syntax import NAMESPACE

RESULT_ROLES = ("tool", "function")
RESULT_START, RESULT_END = "<tool_response>", "</tool_response>"  # around a result in a user's turn
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates refuse any other


def in_order_of_calls(history: list[Message]) -> list[Message]:
    """Clients send results as they come in, but most templates leave out the ids that tell which is which."""
    mended: list[Message] = []
    for message, results in _with_results(history):
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        if all(result.get("tool_call_id") in ids for result in results):
            places = [ids.index(result.get("tool_call_id")) for result in results]
            results = [results[index] for index in sorted(range(len(results)), key=places.__getitem__)]
        mended += [message, *results]
    return mended


def one_call_each(history: list[Message]) -> list[Message]:
    """Each call is followed by its result, since a template may name the result after the last call."""
    mended: list[Message] = []
    for message, results in _with_results(history):
        calls = message.get("tool_calls", ())
        for index, call in enumerate(calls):
            rest = {"role": message["role"], "content": ""} if index else message
            mended += [{**rest, "tool_calls": [call]}, *results[index : index + 1]]
        mended += results[len(calls) :] if calls else [message]
    return mended


def with_ids(history: list[Message]) -> list[Message]:
    """A call without an id gets one, and a result without one gets that of the call in the same place."""
    mended: list[Message] = []
    for message, results in _with_results(history):
        calls = [{"id": f"call_{len(mended)}_{at}", **call} for at, call in enumerate(message.get("tool_calls", ()))]
        mended.append({**message, "tool_calls": calls} if calls else message)
        mended += [{"tool_call_id": calls[at % len(calls)]["id"], **result} for at, result in enumerate(results)]
    return mended


def with_short_ids(history: list[Message]) -> list[Message]:
    def short(id: object) -> str:
        if isinstance(id, str) and _SHORT_ID.fullmatch(id):
            return id
        return hashlib.sha256(ascii(id).encode()).hexdigest()[:9]

    def mended(message: Message) -> Message:
        if "tool_calls" in message:
            return {**message, "tool_calls": [{**call, "id": short(call.get("id"))} for call in message["tool_calls"]]}
        return {**message, "tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message

    return list(map(mended, history))


def with_numbered_ids(history: list[Message]) -> list[Message]:
    """Kimi's id holds the tool's name. Shown ids of any other form, the model imitates them and names no tool."""
    mended: list[Message] = []
    count = 0
    for message, results in _with_results(history):
        calls, waiting = [], []
        for call in message.get("tool_calls", ()):
            given, stem = call.get("id"), f"{NAMESPACE}{call['function']['name']}:"
            id = given if re.fullmatch(rf"{re.escape(stem)}\d+", str(given)) else f"{stem}{count}"
            calls.append({**call, "id": id})
            waiting.append((given, id))
            count += 1
        mended.append({**message, "tool_calls": calls} if calls else message)
        for result in results:
            place = next((at for at, (given, _) in enumerate(waiting) if given == result.get("tool_call_id")), 0)
            mended.append({**result, "tool_call_id": waiting.pop(place)[1]} if waiting else result)
    return mended


def without_stray_results(history: list[Message]) -> list[Message]:
    """A result that follows no call, as in a history that a client has shortened, comes from the user."""
    mended: list[Message] = []
    for message, results in _with_results(history):
        stray = message["role"] in RESULT_ROLES
        mended += [{"role": "user", "content": _as_text(message)}] if stray else [message, *results]
    return mended


def results_from_user(history: list[Message]) -> list[Message]:
    """Many templates insist that user and assistant take turns, so what follows a result joins its turn."""
    joined: list[Message] = []
    for _, group in groupby(history, lambda message: message["role"] in (*RESULT_ROLES, "user")):
        run = list(group)
        if any(message["role"] in RESULT_ROLES for message in run):
            run = [{"role": "user", "content": "\n".join(map(_as_text, run))}]
        joined += run
    return joined


def holds_results(message: Message) -> bool:
    """Whether it is a user message that only passes on results. Qwen's templates do not count that as the user's."""
    text: str = message["content"].strip()
    return message["role"] == "user" and text.startswith(RESULT_START) and text.endswith(RESULT_END)


def _as_text(message: Message) -> str:
    text: str = message["content"]
    return text if message["role"] == "user" else f"{RESULT_START}\n{text}\n{RESULT_END}"


def _with_results(history: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message and, if it has calls, the results that directly follow it. Those do not come up themselves."""
    start = 0
    while start < len(history):
        end = start + 1
        while "tool_calls" in history[start] and end < len(history) and history[end]["role"] in RESULT_ROLES:
            end += 1
        yield history[start], history[start + 1 : end]
        start = end
