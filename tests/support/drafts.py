"""Speculation without a clock."""

from pyllama.engine.drafts.cost import DraftCost


def check_all_guesses(monkeypatch, most):
    """Each step checks up to that many for each reply, whatever they cost."""
    monkeypatch.setattr(DraftCost, "record", lambda *_: None)
    monkeypatch.setattr(DraftCost, "choose", lambda _, guesses, __: [[t for t, _ in own[:most]] for own in guesses])
