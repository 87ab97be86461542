"""Any mix of admit, cancel, evict, rewind, erase, restore and embed, with an audit of every page after each."""

import random
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

from pyllama.engine.drafts.cost import DraftCost
from pyllama.engine.embedding import POOLINGS, Embedding
from pyllama.engine.kv.slots import Conversation
from pyllama.engine.request import Done, Failed, Request
from tests.support.fake_model import END, PAGE_BYTES, TOKENIZER, FakeEngine, cells_of, hidden_row, reply_to

SEEDS = range(20)


class Trial:
    def __init__(self, seed, recurrent, **more):
        self.random = rng = random.Random(seed)
        parallel = rng.choice([1, 2, 3, 5])
        window = 0 if recurrent else rng.choice([0, 1, 3, 4, 9, 16, 200])
        fixed = rng.choice([0, 0, 3])
        self.settings = dict(  # noqa: C408 - they are keywords
            recurrent=recurrent,
            snapshot_interval=rng.choice([5, 16, 100]),
            heads=rng.choice([0, 1, 3]) if window != 1 else 0,
            draft_min=fixed,
            draft_max=fixed or None,
            page_tokens=rng.choice([1, 2, 3, 4, 8]),
            window=window,
            context=rng.choice([12, 40, 64]),
            parallel=parallel,
            step_tokens=max(parallel, rng.choice([1, 5, 16, 64])),
            cache_bytes=PAGE_BYTES[0] * rng.choice([0, 1, 7, 30, 100, 400]),
            nodes=rng.choice([1, 1, 2, 3]),
            chunk_pages=rng.choice([1, 4]),
            speculate=rng.random() < 0.5,
        )
        self.engine = FakeEngine(**self.settings, **more)
        self.calls, self.cancelled, self.saved, self.restoring = [], set(), [], []
        self.embeddings = []
        self.seen = Counter()

    def actions(self):
        """With their weights."""
        actions = {self.submit: 5, self.step: 12, self.cancel: 1, self.interrupt: 1, self.erase: 0.3}
        return actions | {self.save: 2, self.restore: 3, self.embed: 1}

    def audit(self):
        self.engine.audit()

    def run(self):
        actions = self.actions()
        for action in self.random.choices(list(actions), list(actions.values()), k=120):
            action()
            self.audit()
        self.finish()
        for call in self.calls:
            self.check(call)
        for embedding, expected in self.embeddings:
            assert np.array_equal(embedding.answer.result(0), np.float32(expected))
        assert self.engine.cache.held == [0, 0, 0]
        self.count()
        assert self.seen["generated"] == sum(len(call.reply) for call in self.calls)
        return self.seen

    def finish(self):
        self.engine.finish()

    def count(self):
        """What the present engine has done."""
        status = self.engine.loop.status()
        totals = status.totals
        self.seen.update(generated=totals.generated_tokens, disk=totals.disk_tokens, ahead=totals.read_ahead_tokens)
        self.seen.update(preempted=status.preemptions, accepted=totals.accepted_tokens, hit=totals.cached_tokens)
        self.seen.update(head_rows=self.engine.decoder.head_rows)
        self.seen.update(rejected=totals.drafted_tokens - totals.accepted_tokens)

    def check(self, call):
        request = call.generation.request
        assert [event for event in call.events if isinstance(event, Done | Failed)] == [call.end]
        expected = reply_to(call.prompt, min(request.max_tokens, self.engine.shape.context - len(call.prompt)))
        if call.end.reason == "cancelled":
            assert call in self.cancelled and call.reply == expected[: len(call.reply)]
        else:
            assert call.reply == expected and request.slot in (None, call.end.slot)
        assert request.cache_prompt or call.cached == 0

    def submit(self):
        """A new text, or an earlier one: repeated, continued, or rewound and edited."""
        rng, shape = self.random, self.engine.shape
        earlier = rng.choice(self.calls) if self.calls and rng.random() < 0.8 else None
        text = earlier.prompt + earlier.reply * rng.randrange(2) if earlier else []
        text = text[: rng.choice([len(text), rng.randint(0, len(text))])]
        text += rng.choices([0, 1, 2, END], k=rng.choice([0, 1, rng.randrange(shape.context)]))
        slot = rng.randrange(shape.parallel) if rng.random() < 0.2 else None
        length = rng.choice([0, 1, 5, 20, 100])
        prompt = text[: shape.context - 1] or [1]
        fields = {"cache_prompt": rng.random() < 0.9, "slot": slot, "cache_salt": rng.choice(["", "", "", "salt"])}
        if rng.random() < 0.5:
            fields["resume_points"] = sorted({rng.randint(1, len(prompt)) for _ in range(3)} - {len(prompt)})
        self.calls.append(self.engine.submit(prompt, length, **fields, **self.more_fields(prompt)))

    def more_fields(self, prompt):
        return {}

    def embed(self):
        rng, shape = self.random, self.engine.shape
        prompt = rng.choice(self.calls).prompt if self.calls else [1]
        pooling, rows = rng.choice(POOLINGS), np.array([hidden_row(cell) for cell in cells_of(prompt)])
        expected = {"mean": [rows.mean(0)], "last": rows[-1:], "cls": rows[:1], "none": rows}[pooling]
        self.embeddings.append((Embedding(Request(prompt=prompt), pooling, False, 1, TOKENIZER, shape), expected))
        self.engine.loop.submit(self.embeddings[-1][0])

    def step(self):
        self.engine.run_once(self.random.randint(1, 4))

    def cancel(self):
        if calls := [call for call in self.calls if not call.end]:
            call = self.random.choice(calls)
            self.cancelled.add(call)
            self.engine.loop.cancel(call.generation)

    def interrupt(self):
        """A cancellation in the middle of a step, or one that was meant for the step before."""
        decoder = self.engine.decoder
        decoder.during_step = self.random.choice([self.cancel, lambda: decoder.cancel.set(True)])
        self.engine.run_once()
        self.seen["abandoned"] += decoder.cancelled
        decoder.during_step = lambda: None

    def erase(self):
        if self.calls:
            call = self.random.choice(self.calls)
            self.engine.cache.forget(Conversation(call.prompt + call.reply), self.random.choice([0, 5]))

    def save(self):
        conversation = self.random.choice(self.engine.scheduler.slots.conversations)
        self.engine.cache.refresh(conversation)
        indices = range(self.engine.shape.pages_for(len(conversation.tokens)))
        if pages := self.engine.cache.copy_out(conversation, indices):
            self.saved.append((conversation, 0, pages))

    def restore(self):
        """One piece, so that anything may happen before the next."""
        if self.saved:
            conversation, first, pages = self.restoring.pop() if self.restoring else self.random.choice(self.saved)
            if first == 0 and self.random.random() < 0.7:
                self.engine.cache.forget(conversation)
            count = self.random.randint(1, len(pages))
            before = self.engine.cache.allocator.used.copy()
            self.engine.cache.copy_in(conversation, first, pages[:count])
            self.seen["restored"] += self.engine.cache.allocator.used != before
            if pages[count:]:
                self.restoring.append((conversation, first + count, pages[count:]))


def run_trials(trial, seeds):
    """Gives what they have seen."""
    seen = Counter()
    for seed in seeds:
        try:
            with patch.object(DraftCost, "record", lambda *_: None):  # so that drafts do not depend on the time
                seen += trial(seed).run()
        except Exception as error:
            error.add_note(f"with seed {seed}")
            raise
    return seen


@pytest.mark.parametrize("recurrent", [False, True])
def test_every_page_and_state_is_accounted_for_and_every_request_ends_rightly(recurrent):
    seen = run_trials(lambda seed: Trial(seed, recurrent), SEEDS)
    for kind in ("preempted", "accepted", "rejected", "hit", "abandoned", "restored", "head_rows"):
        assert seen[kind] >= 10, seen
