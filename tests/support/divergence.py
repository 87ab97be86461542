"""A run of llama-perplexity on a tiny model, which tools/record_divergence.py records."""

from pathlib import Path

from tests.support.tiny_models import random_integers

FOLDER = Path(__file__).parents[1] / "fixtures" / "divergence"
BASE, REPORT = FOLDER / "base.kld", FOLDER / "report.txt"
CASE = "llama"
TEXT = "".join("abcde \n"[number % 7] for number in random_integers("text", 400)) + "."
CHUNKS = ("-c", "32", "--chunks", "7")  # it sums up only from 100 scored tokens on
CHANGE = ("--rope-freq-base", "5000")  # makes the model that is compared with the base
