"""`pyllama perplexity`, by llama-perplexity's method, so that the two figures can be compared."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyllama.cli.divergence import figures
from pyllama.cli.divergence.base_file import BaseReader, BaseWriter, LogProbs, check_writable, scored_in
from pyllama.cli.flags.engine import HUB, MODEL, ModelSource, engine, engine_config
from pyllama.cli.flags.measuring import MEASURED_ENGINE, perplexity_command
from pyllama.cli.flags.overrides import OVERRIDES
from pyllama.cli.flags.readers import boolean, integer
from pyllama.cli.flags.table import Flag, fields_of
from pyllama.cli.process.logs import LOG, parse_and_log
from pyllama.cli.terminal.progress import load_progress
from pyllama.engine.config import EngineConfig
from pyllama.engine.single_sequence import SingleSequence
from pyllama.engine.startup.loaded_model import LoadedModel
from pyllama.errors import ConfigError, EngineError
from pyllama.modelfile import ModelFile, open_model
from pyllama.models import describe
from pyllama.text import Tokenizer

logger = logging.getLogger(__name__)

_CHUNK_SIZE = 512


@dataclass(frozen=True)
class _Scoring:
    file: Path | None = None
    context: int | None = None
    chunks: int | None = None
    base: Path | None = None
    divergence: bool = False


def _path(text: str) -> Path:
    return Path(text).expanduser()


_text = fields_of(_Scoring)

# fmt: off
COMMAND = perplexity_command(
    "pyllama perplexity",
    "Cuts a text into chunks, computes each alone, and scores the second half of each, with llama-perplexity's flags.",
    {
        "Model": [*MODEL, *HUB],
        "Overrides": OVERRIDES,
        "Text": [
            Flag("-f --file PATH", _text.file, "a UTF-8 text", _path),
            Flag("-c --ctx-size N", _text.context, f"tokens in a chunk (default: {_CHUNK_SIZE})", integer(4)),
            Flag("--chunks N", _text.chunks, "score only so many (default: all)",
                 lambda text: max(0, integer(-1)(text)) or None),
        ],
        "KL divergence": [
            Flag("--kl-divergence-base --save-all-logits FILE", _text.base,
                 "write the tokens and all their log-probabilities to this file", _path),
            Flag("--kl-divergence", _text.divergence, "read that file in place of -f, and compare this model with it"),
        ],
        "Engine": [
            *(flag for flag in MEASURED_ENGINE if flag.sets != engine.context),
            Flag("-mmp 0|1", engine.mmap, "--no-mmap or --mmap", lambda text: None if boolean(text) else False),
        ],
        "General": LOG,
    },
)
# fmt: on


class _Scorer:
    def __init__(self, file: ModelFile, config: EngineConfig) -> None:
        self._file, self._config = file, config
        self.spec, self.tokenizer = describe(file), Tokenizer(file.metadata)

    def load(self, chunk_size: int) -> None:
        config = replace(self._config, context=chunk_size)
        with load_progress(self._file.path.name) as on_load:
            self._sequence = SingleSequence(LoadedModel(self._file, self.spec, config, on_load))

    def predictions(self, chunk: NDArray[np.int32]) -> Iterator[tuple[LogProbs, int]]:
        """For each token that is scored: the log-probabilities of all that could have stood there, and the token."""
        tokens, count = chunk.tolist(), scored_in(len(chunk))
        if self.tokenizer.add_bos and self.tokenizer.bos is not None:
            tokens[0] = self.tokenizer.bos
        self._sequence.rewind(0)
        rows = (row for logits in self._sequence.logits(tokens[:-1], count) for row in logits)
        return zip(map(_log_probs, rows), tokens[-count:], strict=True)


def main(argv: list[str]) -> int:
    flags = parse_and_log(COMMAND, argv)
    scoring = flags.settings(_Scoring)
    config = replace(engine_config(flags), context=scoring.context or _CHUNK_SIZE, parallel=1)

    def scorer() -> _Scorer:
        return _Scorer(config.overrides.apply(open_model(flags.settings(ModelSource).path(config))), config)

    # Either file is opened first, since the model may take hours to download.
    if not scoring.divergence:
        text = _read_text(scoring.file)
        _print_perplexity(scorer(), text, scoring)
    elif scoring.base:
        with scoring.base.open("rb") as file:
            model = scorer()
            _print_divergence(model, BaseReader(file, model.spec.vocabulary, scoring.chunks), scoring)
    else:
        raise ConfigError("--kl-divergence needs the file to compare with; name it with --kl-divergence-base")
    return 0


def _print_perplexity(scorer: _Scorer, text: str, scoring: _Scoring) -> None:
    tokens, size = scorer.tokenizer.encode(text, add_special=True, parse_special=False), scoring.context or _CHUNK_SIZE
    if len(tokens) < size:
        raise ConfigError(f"{scoring.file} has {len(tokens)} tokens, fewer than one chunk of {size}; lower -c")
    chunks = np.array(tokens[: len(tokens) // size * size], np.int32).reshape(-1, size)[: scoring.chunks]
    if scoring.base:
        check_writable(scoring.base, chunks, scorer.spec.vocabulary)
    scorer.load(size)

    losses: list[float] = []
    with ExitStack() as files:
        base = scoring.base and BaseWriter(files.enter_context(scoring.base.open("wb")), chunks, scorer.spec.vocabulary)
        for number, chunk in enumerate(chunks, 1):
            for log_probs, token in scorer.predictions(chunk):
                losses.append(-float(log_probs[token]))
                if base:
                    base.write(log_probs)
            print(f"[{number}]{math.exp(np.mean(losses)):.4f},", end="", flush=True)
    perplexity = math.exp(np.mean(losses))
    error = perplexity * np.std(losses) / math.sqrt(max(1, len(losses) - 1))
    print(f"\nFinal estimate: PPL = {perplexity:.4f} +/- {error:.5f}")


def _print_divergence(scorer: _Scorer, base: BaseReader, scoring: _Scoring) -> None:
    count, size = base.chunks.shape
    if scoring.context not in (None, size):
        logger.warning("ignoring -c %d: the chunks of %s have %d tokens", scoring.context, scoring.base, size)
    scorer.load(size)
    comparisons = np.empty((count, scored_in(size), len(figures.Comparison._fields)))
    print(figures.HEADING)
    for index, chunk in enumerate(base.chunks):
        comparisons[index] = [figures.compare(row, base.read(), token) for row, token in scorer.predictions(chunk)]
        so_far = figures.Figures(comparisons[: index + 1].reshape(-1, comparisons.shape[-1]))
        print(so_far.line(index + 1), flush=True)
    print(*so_far.summary(), sep="\n")


def _read_text(path: Path | None) -> str:
    if path is None:
        raise ConfigError("name the text to score with -f")
    try:
        return path.read_text(encoding="utf-8-sig").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def _log_probs(logits: NDArray[np.float32]) -> LogProbs:
    peak = logits.max()
    if not np.isfinite(peak):
        raise EngineError("the model computed logits that are not finite; its file may be damaged")
    below = logits - peak
    return np.asarray(below - math.log(np.exp(below).sum(dtype=np.float64)), np.float32)
