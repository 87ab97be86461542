"""An engine that recites a script, for the cases that no real model produces on demand."""

import queue
import threading

from pyllama.engine.config import EngineConfig
from pyllama.engine.request import Done, Failed, Progress, Timings, Token
from pyllama.engine.startup.model_info import ModelInfo
from pyllama.text import TextStream

PATIENCE = 30  # seconds that a test waits for something that should happen at once


class ScriptedEngine(ModelInfo):
    """Has the vocabulary and template of a real file. Each request is answered by `text`, and then by `ending`."""

    def __init__(self, path, chat_template=None):
        super().__init__(path, chat_template)
        self.config = EngineConfig()
        self.context = self.spec.trained_context
        self.error = None
        self.text = "Hello"
        self.script = []  # texts for the next requests, one each, which come before `text`
        self.ending = "eos"  # a reason, an error, or None to run until cancelled
        self.refusal = None  # raised by `submit`
        self.queued = False  # requests get no event at all
        self.tickets = queue.SimpleQueue()
        self._issued = []

    def submit(self, request, sink):
        if self.refusal:
            raise self.refusal
        ticket = Ticket(self, request, sink)
        self._issued.append(ticket)
        self.tickets.put(ticket)
        return ticket

    def next_ticket(self):
        return self.tickets.get(timeout=PATIENCE)

    def next_prompt(self):
        return self.tokenizer.decode(self.next_ticket().request.prompt, special=True)

    def close(self):
        for ticket in self._issued:
            ticket.cancel()


class Ticket:
    def __init__(self, engine, request, sink):
        self.request = request
        self.cancelled = threading.Event()
        self.send = sink
        self._stream = TextStream(engine.tokenizer, request.stop, request.special)
        self._count = 0
        self._ended = False
        if engine.queued:
            return
        sink(Progress(len(request.prompt), 1, 1, 0.0))
        text, ending = engine.script.pop(0) if engine.script else engine.text, engine.ending
        for token in engine.tokenizer.encode(text) + ([engine.tokenizer.eos] if ending == "eos" else []):
            self._count += 1
            top = [(3 + ord("a") + rank % 26, -1.0 - rank) for rank in range(request.top_logprobs or 0)]
            piece = "" if token in engine.tokenizer.end_ids else self._stream.push(token)
            sink(Token(token, piece, None if request.top_logprobs is None else -0.5, top))
            if self._stream.stop_string:
                ending = "stop"
                break
        if ending:
            self.end(ending)

    def say(self, text):
        """More of a reply that has not ended, as one token."""
        self._count += 1
        self.send(Token(0, text, None, []))

    def cancel(self):
        if not self._ended:
            self.end("cancelled")
            self.cancelled.set()

    def end(self, ending):
        self._ended = True
        timings = Timings(1, len(self.request.prompt), 0.5, self._count, 2.0, 0.0)
        done = Done(ending, self._stream.flush(), self._stream.stop_string, timings)
        self.send(Failed(ending) if isinstance(ending, Exception) else done)
