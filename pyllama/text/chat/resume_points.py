"""The places in a chat's prompt at which later requests are likely to part from it. docs/chat.md lists them.

Only the template knows where a message goes, so it is run once more, with marks in some of the texts. A point always
follows a special token, since no later text can change the tokens up to there.
"""

import re
import secrets
from collections.abc import Callable, Sequence

from pyllama.errors import RequestError
from pyllama.text.chat.messages import Message
from pyllama.text.chat.past_calls import RESULT_END, RESULT_START, holds_results
from pyllama.text.tokenizer.tokenizer import Special, Tokenizer

_STEM = secrets.token_hex(16)
_MARK = re.compile(rf"{_STEM}(\d+)(start|end)")

_Places = dict[tuple[int, str], int]  # where in the prompt the text of a message, by its index, starts or ends


def find_cuts(history: list[Message], has_tools: bool) -> set[int]:
    """For each point, how many messages come before it."""
    count = len(history)
    cuts = {next((index for index, message in enumerate(history) if message["role"] != "system"), count)}
    cuts |= {max(count - 1, 0), count}
    if asked := [index for index, one in enumerate(history) if one["role"] == "user" and not holds_results(one)]:
        cuts |= {asked[-1], asked[-1] + 1}
    return cuts if has_tools else cuts - {0}


def resume_points(
    history: list[Message],
    cuts: set[int],
    render: Callable[[list[Message]], str],
    prompt: str,
    specials: Sequence[Special],
    tokenizer: Tokenizer,
) -> set[int]:
    """Counts of tokens. `render(history)` is what `prompt` starts with, and `specials` are its special tokens."""
    # A reply gets no marks: its text may be anywhere among its reasoning and its calls.
    markable = [index for index, message in enumerate(history) if message["role"] != "assistant"]
    before = {cut: max((index for index in markable if index < cut), default=-1) for cut in cuts}
    marked = {*cuts, *before.values()}.intersection(markable)
    try:
        text = render([_marked(one, index) if index in marked else one for index, one in enumerate(history)])
    except RequestError:
        return set()
    places = _places(text, prompt)

    def point(cut: int) -> Special | None:
        earlier, later = places.get((before[cut], "end")), places.get((cut, "start"))
        if later is None and earlier is not None and before[cut] == cut - 1:
            # A reply follows. Its first tokens may differ when it comes back, so the first mark of a turn has to do.
            return next((one for one in specials if one.end > earlier and _marks_turn(one, tokenizer)), None)
        if later is None and cut < len(history):
            return None
        # The token that ends the message before, or else the last one in front of the next text.
        passed = [one for one in specials if later is None or one.end <= later]
        ends = [one for one in passed if one.end > (earlier or 0) and one.token in tokenizer.end_ids]
        return (ends or passed)[-1] if passed else None

    return {special.position for special in map(point, cuts) if special}


def _marked(message: Message, index: int) -> Message:
    """The marks go inside what templates trim or look for, so that they change nothing else."""
    text: str = message["content"]
    core = text.strip()
    if message["role"] == "system" and not core:  # templates leave it out, and would not if it had marks
        return message
    start = len(text) - len(text.lstrip())
    end = start + len(core)
    if holds_results(message):
        start, end = start + len(RESULT_START), end - len(RESULT_END)
    return {**message, "content": f"{text[:start]}{_STEM}{index}start{text[start:end]}{_STEM}{index}end{text[end:]}"}


def _places(marked: str, prompt: str) -> _Places:
    """Up to the first difference that the marks have made."""
    places: _Places = {}
    read = offset = 0
    for mark in _MARK.finditer(marked):
        if not prompt.startswith(marked[read : mark.start()], offset):
            break
        read, offset = mark.end(), offset + mark.start() - read
        places.setdefault((int(mark[1]), mark[2]), offset)
    return places


def _marks_turn(special: Special, tokenizer: Tokenizer) -> bool:
    spelling = tokenizer.decode([special.token], special=True)
    return spelling in tokenizer.markers and spelling not in tokenizer.reply_tags
