"""What drafts cost, as measured, and so how many of them pay."""

import math

Guess = tuple[int, float]  # a token, and the chance that it and all guesses before it are right

WORTHWHILE = 1.03  # the least expected gain in speed that is worth a gamble

_LEARNING_RATE = 0.15
_FIRST_RATE = 0.7  # of a measurement that follows none, or only old ones
_PRIOR_SHARE = 0.25
_STEPS_BETWEEN_PLAIN = 64
_STEPS_BETWEEN_TRIES = 128
_DEPTH_TOLERANCE = 0.15  # a plain step's time is measured anew once the contexts have changed by about this much


class DraftCost:
    """For steps of one number of replies. Costs are shares of a plain step, which has no drafts."""

    def __init__(self, replies: int = 1) -> None:
        self.share = _PRIOR_SHARE / replies  # of one more token, which may bring its own experts
        self.plain_seconds = 0.0
        self._replies = replies
        self._prior = self.share
        self._depth = 0  # of the steps that `plain_seconds` is for
        self._steps_since_plain = 0
        self._steps_since_drafts = _STEPS_BETWEEN_TRIES

    @property
    def wants_plain_step(self) -> bool:
        """All costs are relative to it, so it is measured now and then even while drafts pay."""
        return self._steps_since_plain >= _STEPS_BETWEEN_PLAIN

    def record(self, drafts: int, depth: int, seconds: float) -> None:
        if abs(math.log((depth + 2048) / (self._depth + 2048))) > _DEPTH_TOLERANCE:
            self._depth, self.plain_seconds = depth, 0.0
        if not drafts:
            plain = self.plain_seconds or seconds
            # Noise only ever adds time, so a faster step counts for more than a slower one.
            self.plain_seconds = plain + (0.5 if seconds < plain else _LEARNING_RATE) * (
                min(seconds, 2 * plain) - plain
            )
            self._steps_since_plain = 0
            self._steps_since_drafts += 1
            if self._steps_since_drafts >= _STEPS_BETWEEN_TRIES:  # a high cost would else never be measured again
                self.share = min(self.share, self._prior)
        elif self.plain_seconds:
            share = min(1.0, max(0.0, (seconds / self.plain_seconds - 1) / drafts))
            is_stale = self._steps_since_drafts >= _STEPS_BETWEEN_TRIES
            self.share += (_FIRST_RATE if is_stale else _LEARNING_RATE) * (share - self.share)
            self._steps_since_drafts = 0
            self._steps_since_plain += 1
        else:
            self._steps_since_plain = _STEPS_BETWEEN_PLAIN

    def gain(self, expected: float, drafts: int, other_cost: float = 0.0) -> float:
        """In speed, over plain steps, if that many of the drafts are right."""
        return (1 + expected / self._replies) / (1 + self.share * drafts + other_cost)

    def choose(self, guesses: list[list[Guess]], most: int) -> list[list[int]]:
        """For each reply its first guesses, at most `most` in all, so as to give the most tokens in a second."""
        # A reply's chances only fall, so the likeliest of all are the first ones of each.
        ranked = sorted((-chance, reply) for reply, own in enumerate(guesses) for _, chance in own)[:most]
        best, best_gain, expected = 0, WORTHWHILE, 0.0
        for count, (negated, _) in enumerate(ranked, 1):
            expected -= negated
            if (gain := self.gain(expected, count)) > best_gain:
                best, best_gain = count, gain
        replies = [reply for _, reply in ranked[:best]]
        return [[token for token, _ in own[: replies.count(reply)]] for reply, own in enumerate(guesses)]
