"""Runs chat templates in child processes, under limits of time, memory and output.

Jinja's sandbox keeps a template from reaching Python's insides, but not from looping or from building huge values, and
a thread cannot be stopped. A child can, and its work does not hold this process's GIL.
"""

import json
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyllama.errors import EngineError, RequestError
from pyllama.text.chat.control_token_escape import Escaper
from pyllama.text.child_processes import ChildProcesses

MAX_PROCESSES = 4
# What a template may use: this much, and more in step with what it is given.
SECONDS, SECONDS_PER_CHARACTER = 2.0, 1e-5
BYTES, BYTES_PER_CHARACTER = 2**27, 64
CHARACTERS, CHARACTERS_PER_CHARACTER = 2**20, 8
_COMPILE_SECONDS_PER_CHARACTER = 1e-4
MAX_SECONDS = 60.0
MAX_SOURCE_CHARACTERS = 2**18

_TRIAL = {"messages": [{"role": "user", "content": "Hello"}], "add_generation_prompt": True}


class RenderError(RequestError):
    """The template failed on what it was given, within its limits."""


class RefusalError(RenderError):
    """The template called raise_exception."""


class CompiledTemplate:
    """A template. One that does not compile keeps its `fault`, and fails only when it is run."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.fault: str | None = None
        if len(source) > MAX_SOURCE_CHARACTERS:
            self.fault = f"it has {len(source)} characters, and the limit is {MAX_SOURCE_CHARACTERS}"
            return
        outcome, text = self._ask(None, {})
        if outcome == "text":  # one that runs away on any input is found now, so that no request has to wait for it
            outcome, text = self._ask(_TRIAL, {})
            self.fault = text if outcome == "over_limit" else None
        else:
            self.fault = text

    def run(self, variables: Mapping[str, Any], escaper: Escaper) -> str:
        if self.fault is not None:
            raise RequestError(f"the chat template is broken ({self.fault}); supply another, or send a plain prompt")
        outcome, text = self._ask(variables, escaper.json_escapes())
        if outcome == "refusal":
            raise RefusalError(f"the chat template refuses these messages: {escaper.unescape(text)}")
        if outcome != "text":
            error = RenderError if outcome == "failure" else RequestError
            raise error(f"the chat template failed on these messages: {escaper.unescape(text)}")
        return text

    def _ask(self, variables: Mapping[str, Any] | None, escapes: Mapping[str, str]) -> tuple[str, str]:
        try:
            given = json.dumps(variables)
        except ValueError as error:  # a number of thousands of digits
            raise RequestError(
                f"the messages, tools or template variables cannot be written as JSON: {error}"
            ) from None
        seconds = SECONDS + SECONDS_PER_CHARACTER * len(given) + _COMPILE_SECONDS_PER_CHARACTER * len(self._source)
        seconds = min(seconds, MAX_SECONDS)
        job = {
            "source": self._source,
            "escapes": escapes,
            "seconds": seconds,
            "bytes": BYTES + BYTES_PER_CHARACTER * len(given),
            "characters": CHARACTERS + CHARACTERS_PER_CHARACTER * len(given),
        }
        answer = _processes.ask(f'{{"variables": {given}, {json.dumps(job)[1:]}\n'.encode())
        if answer == -signal.SIGPROF:
            return "over_limit", f"it is still running after {seconds:.1f} seconds"
        if answer == -signal.SIGKILL:  # from outside, so neither the template nor the messages are at fault
            raise EngineError("the process that ran the chat template was killed; try again")
        if isinstance(answer, int):
            return "failure", f"the process that ran it ended with status {answer}"
        outcome, text = json.loads(answer)
        return outcome, text


_processes = ChildProcesses(Path(__file__).with_name("jinja_process.py"), MAX_PROCESSES, "runs the chat template")
pulse, end_busy_processes = _processes.pulse, _processes.end_busy
