"""Rewrites an order of roles that a template would refuse, drop or move into one that it takes.

A repair joins neighbours or adds an empty message, and never moves a text. So when a conversation grows, its new prompt
still starts as the old one did, and the prefix cache covers that part.
"""

from collections.abc import Callable, Iterator
from itertools import takewhile

from pyllama.text.chat.messages import Message
from pyllama.text.chat.past_calls import RESULT_END, RESULT_START, holds_results

_CALL = {"id": "call00000", "function": {"name": "sample_tool", "arguments": {"key": "VALUE"}}}
_SAMPLES: dict[str, Message] = {
    "s": {"role": "system"},
    "u": {"role": "user"},
    "a": {"role": "assistant"},
    "c": {"role": "assistant", "tool_calls": [_CALL]},
    "t": {"role": "tool", "tool_call_id": _CALL["id"]},
}
_GAP = "\n\n"


class RoleRules:
    """Which orders a template takes. `render` gives its prompt for a history, or "" if it refuses that."""

    def __init__(self, render: Callable[[list[Message]], str]) -> None:
        def takes(order: str, reasoning: bool = False) -> bool:
            """Whether every text comes out, each after the one before. `order` is in the letters of _SAMPLES."""
            history = [_SAMPLES[letter] | {"content": f"TEXT{index}"} for index, letter in enumerate(order)]
            prompt = render(_with_reasoning(history) if reasoning or self._needs_reasoning else history)
            places = [prompt.find(message["content"]) for message in history if "tool_calls" not in message]
            return -1 not in places and places == sorted(places)

        self._needs_reasoning = False
        self._needs_reasoning = not takes("uau") and takes("uau", reasoning=True)
        self.system_role = takes("su")
        self._later_system = all(map(takes, ("ssu", "suasu", "suaus")))
        self._repeated_roles = takes("uuaau")
        self._needs_reply_to_result = not takes("uctu") and takes("uctau")
        self._needs_user_first = not (takes("au") and render([{"role": "system", "content": "TEXT"}]))
        self._needs_question = not render([{"role": "user", "content": f"{RESULT_START}TEXT{RESULT_END}"}])

    def repair(self, history: list[Message]) -> list[Message]:
        leading = list(takewhile(lambda message: message["role"] == "system", history))
        rest = history[len(leading) :]
        if not self._later_system:
            leading, rest = _joined(leading), list(_system_as_notes(rest))
        user_first = rest and rest[0]["role"] == "user" and not (self._needs_question and holds_results(rest[0]))
        if (self._needs_user_first or (leading and not self.system_role)) and not user_first:
            rest.insert(0, {"role": "user", "content": ""})
        if leading and not self.system_role:
            rest[0] = _join({"content": leading.pop()["content"], "role": "user"}, rest[0])
        if self._needs_reply_to_result:
            rest = list(_replies_after_results(rest))
        if not self._repeated_roles:
            rest = _joined(rest)
        return leading + (_with_reasoning(rest) if self._needs_reasoning else rest)


def _system_as_notes(history: list[Message]) -> Iterator[Message]:
    """A system message joins the user message or tool result before it, or else the one after it.

    It gets a user turn of its own only between two of the assistant's, or after the last: many templates drop all
    reasoning before the last user turn, and that would change the prompt far back.
    """
    held: Message | None = None  # the message before, while a note may still join it
    waiting = False  # `held` is only notes
    for message in history:
        if message["role"] == "system":
            note = {"role": "user", "content": f"<system>\n{message['content']}\n</system>"}
            waiting = waiting or held is None
            held = note if held is None else {**held, "content": _join(held, note)["content"]}
            continue
        if held is not None and waiting and message["role"] != "assistant":
            message = _join(held, message)
        elif held is not None:
            yield held
        held, waiting = None, False
        if message["role"] == "assistant":
            yield message
        else:
            held = message
    if held is not None:
        yield held


def _replies_after_results(history: list[Message]) -> Iterator[Message]:
    """After calls too, if the user has broken in before their results."""
    owes_reply = False
    for message in history:
        if owes_reply and message["role"] == "user":
            yield {"role": "assistant", "content": ""}
        yield message
        owes_reply = message["role"] == "tool" or bool(message.get("tool_calls"))


def _joined(history: list[Message]) -> list[Message]:
    """Neighbours of one role become one message. Calls and results stay apart, since each result answers one call."""
    joined: list[Message] = []
    for message in history:
        same_role = joined and joined[-1]["role"] == message["role"]
        if same_role and message["role"] not in ("tool", "function") and not joined[-1].get("tool_calls"):
            joined[-1] = _join(joined[-1], message)
        else:
            joined.append(message)
    return joined


def _join(first: Message, second: Message) -> Message:
    """With the role of the second."""
    texts = {
        field: _GAP.join(filter(None, (first.get(field), second.get(field))))
        for field in ("content", "reasoning_content")
        if field in first or field in second
    }
    return first | second | texts


def _with_reasoning(history: list[Message]) -> list[Message]:
    return [{"reasoning_content": "", **message} if message["role"] == "assistant" else message for message in history]
